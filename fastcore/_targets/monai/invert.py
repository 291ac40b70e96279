"""MONAI's `Invertd`, called on its own. Within a Compose, its rule runs with those of its neighbours."""

from __future__ import annotations

from typing import Any

from monai.config import USE_META_DICT
from monai.transforms.post.dictionary import Invertd

from fastcore._lazy.backends import Backends
from fastcore._targets.monai.rules.invert import invertd, unsupported_inversion
from fastcore._targets.monai.rules.registry import UnsupportedSample
from fastcore._targets.monai.sample import Sample, materialize
from fastcore._targets.subclasses import check_unchanged
from fastcore._targets.target import Reporter, Target, Unsupported


class _Invert(Target):
    part = "postprocessing"

    def name(self, transform: Any, /, *args: Any, **kwargs: Any) -> str:
        return type(transform).__name__

    def run(self, reporter: Reporter, transform: Any, /, data: Any) -> Any:
        check_unchanged(transform, Invertd, "__call__")
        if reason := "MONAI's USE_META_DICT is set" if USE_META_DICT else unsupported_inversion(transform):
            raise Unsupported(reason)
        sample = Sample(dict(data), (), Backends())
        try:
            invertd(transform, {}, sample)
        except UnsupportedSample as unsupported:
            raise Unsupported(str(unsupported)) from None
        return materialize(sample)


INVERTD = _Invert("monai.transforms.post.dictionary:Invertd.__call__")
