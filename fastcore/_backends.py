"""Stored pickles name modules of this former package. `_moved` finds them."""

from fastcore import _moved  # noqa: F401

__path__: list[str] = []
