"""``python -m fastcore train | info``: a thin program over the public API."""

from fastcore.cli._main import main

__all__ = ["main"]
