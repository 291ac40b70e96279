"""MONAI's `Invertd`."""

from __future__ import annotations

from typing import Any

from fastcore import transforms
from fastcore._compat import inverting
from fastcore._targets.monai.rules import RULES
from fastcore._targets.subclasses import DropInMethod
from fastcore._targets.target import Reporter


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


_Invert(inverting.Invertd, transforms.Invertd, "__call__")
