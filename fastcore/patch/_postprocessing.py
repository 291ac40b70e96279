"""MONAI's post-processing transforms. Their dictionary forms call the array forms, and so need no patch."""

from __future__ import annotations

from fastcore import transforms
from fastcore._compat import inverting, post_transforms
from fastcore._lazy.rules import RULES
from fastcore.patch._drop_ins import DropInMethod
from fastcore.patch._session import Session

_ARRAY_FORMS = ("Activations", "AsDiscrete", "FillHoles", "KeepLargestConnectedComponent", "RemoveSmallObjects")


def apply(session: Session) -> None:
    if not session.is_enabled("postprocessing"):
        # Or a Compose would still fuse them.
        rules = {kind: RULES.pop(kind) for kind in list(RULES) if kind.__module__.startswith("monai.transforms.post.")}
        session.undo.callback(RULES.update, rules)
        return
    for name in _ARRAY_FORMS:
        _Call(session, getattr(post_transforms, name), getattr(transforms, name), "__call__").start()
    _Call(session, inverting.Invertd, transforms.Invertd, "__call__").start()


class _Call(DropInMethod):
    part = "postprocessing"
