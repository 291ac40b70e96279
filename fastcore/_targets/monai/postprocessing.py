"""MONAI's `Invertd`."""

from __future__ import annotations

from fastcore import transforms
from fastcore._compat import inverting
from fastcore._targets.subclasses import DropInMethod


class _Call(DropInMethod):
    part = "postprocessing"


_Call(inverting.Invertd, transforms.Invertd, "__call__")
