"""`zipfile` has no public way to choose the library that compresses."""

from typing import Any


def set_compressor(member: Any, compressor: Any) -> None:
    """Give a member that was just opened for writing an object like `zlib.compressobj`'s."""
    member._compressor = compressor
