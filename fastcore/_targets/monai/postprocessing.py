"""MONAI's post-processing transforms. Their dictionary forms call the array forms, and so need no patch."""

from __future__ import annotations

from typing import Any

from fastcore import transforms
from fastcore._compat import inverting, post_transforms
from fastcore._targets.monai.rules import RULES
from fastcore._targets.subclasses import DropInMethod
from fastcore._targets.target import Reporter

_ARRAY_FORMS = ("Activations", "AsDiscrete", "FillHoles", "KeepLargestConnectedComponent", "RemoveSmallObjects")


class _Call(DropInMethod):
    part = "postprocessing"


class _Invert(_Call):
    part = None  # type: ignore[assignment]

    def start(self, reporter: Reporter) -> None:
        self.part = "postprocessing"
        reporter.at_uninstall(lambda: delattr(self, "part"))
        if not reporter.is_enabled("postprocessing"):
            # Or a Compose would still fuse them.
            rules = {
                kind: RULES.pop(kind) for kind in list(RULES) if kind.__module__.startswith("monai.transforms.post.")
            }
            reporter.at_uninstall(lambda: RULES.update(rules))

    def intercept(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        if not reporter.is_enabled("postprocessing"):
            return self.original(*args, **kwargs)
        return super().intercept(reporter, *args, **kwargs)


for name in _ARRAY_FORMS:
    _Call(getattr(post_transforms, name), getattr(transforms, name), "__call__")
_Invert(inverting.Invertd, transforms.Invertd, "__call__")
