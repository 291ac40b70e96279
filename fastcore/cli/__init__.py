"""The command line, ``python -m fastcore train | predict | evaluate | info``. It is built on fastcore's public API."""

from fastcore.cli._main import main

__all__ = ["main"]
