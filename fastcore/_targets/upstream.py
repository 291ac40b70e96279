"""Says whether the installed code of another library is code that fastcore was compared with."""

from __future__ import annotations

import functools
from typing import Any

DECLARED: list[Upstream] = []


class Upstream:
    """The classes and functions that a replacement stands for. Declare it when its module is imported.

    What they name in their own library counts too: base classes, helpers and constants, to any depth.

    Args:
        roots: Classes and functions at the top level of their modules, or paths such as "monai.losses.dice:DiceLoss".
    """

    def __init__(self, *roots: Any) -> None:
        self.roots = [root if isinstance(root, str) else f"{root.__module__}:{root.__qualname__}" for root in roots]
        DECLARED.append(self)

    @functools.cached_property
    def reason(self) -> str | None:
        """Why the stock code must run, in words that can follow "as". None if the code is known."""
        return None
