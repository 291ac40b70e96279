"""Shortens a list of names for a message of one line."""

from collections.abc import Sequence


def list_names(names: Sequence[str], shown: int = 3) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
