"""Copies a subject once for a whole pipeline.

Each transform begins with a deep copy of its subject, and a random one makes two. After the first, nobody else holds
the subject for as long as only the transforms listed here touch it.
"""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fastcore._targets.target import Reporter, copied_function
from fastcore._targets.torchio.voxels import AUGMENTATION, PREPROCESSING, Step

# None of these keeps a subject, or puts an array of its own into one.
_AUGMENTATIONS = {
    "spatial.random_affine": "Affine",
    "spatial.random_elastic_deformation": "ElasticDeformation",
    "spatial.random_flip": "Flip",
    "intensity.random_bias_field": "BiasField",
    "intensity.random_blur": "Blur",
    "intensity.random_gamma": "Gamma",
    "intensity.random_ghosting": "Ghosting",
    "intensity.random_motion": "Motion",
    "intensity.random_noise": "Noise",
    "intensity.random_spike": "Spike",
}
_PREPROCESSING = (
    "intensity.clamp:Clamp",
    "intensity.histogram_standardization:HistogramStandardization",
    "intensity.rescale:RescaleIntensity",
    "intensity.z_normalization:ZNormalization",
    "label.one_hot:OneHot",
    "label.remap_labels:RemapLabels",
    "spatial.crop:Crop",
    "spatial.crop_or_pad:CropOrPad",
    "spatial.ensure_shape_multiple:EnsureShapeMultiple",
    "spatial.pad:Pad",
    "spatial.resample:Resample",
    "spatial.resize:Resize",
    "spatial.to_canonical:ToCanonical",
)
_COMPOSE, _ONE_OF = f"{AUGMENTATION}.composition:Compose", f"{AUGMENTATION}.composition:OneOf"
_KNOWN = {
    _COMPOSE,
    _ONE_OF,
    f"{AUGMENTATION}.spatial.random_anisotropy:RandomAnisotropy",
    *(f"{AUGMENTATION}.{module}:{kind}{name}" for module, name in _AUGMENTATIONS.items() for kind in ("", "Random")),
    *(f"{PREPROCESSING}.{path}" for path in _PREPROCESSING),
}


class _Thread(threading.local):
    private: Any = None  # the subject that only the running pipeline holds
    adopts = False  # whether the next copy becomes that


_thread = _Thread()


def _is_known(transform: Any) -> bool:
    path = f"{type(transform).__module__}:{type(transform).__qualname__}"
    members = transform.transforms if path == _COMPOSE else transform.transforms_dict if path == _ONE_OF else ()
    return path in _KNOWN and all(map(_is_known, members))


def _deepcopy(value: Any) -> Any:
    from torchio import Subject

    if value is _thread.private:
        return value
    twin = copy.deepcopy(value)
    if _thread.adopts and isinstance(value, Subject):
        _thread.private, _thread.adopts = twin, False
    return twin


class Call(Step):
    @functools.cached_property
    def sparing(self) -> Callable[..., Any]:
        return copied_function(self.original, copy=SimpleNamespace(deepcopy=_deepcopy))

    def intercept(self, reporter: Reporter, transform: Any, /, data: Any) -> Any:
        if data is not None and data is _thread.private:
            reporter.count()
            _thread.private = self.sparing(transform, data)  # a crop returns a new subject
            return _thread.private
        if not (_is_known(transform) and transform.copy and reporter.is_enabled(self.part)):
            return self.original(transform, data)
        before, _thread.adopts = _thread.private, True
        try:
            return self.sparing(transform, data)
        finally:
            _thread.private, _thread.adopts = before, False


CALL = Call("torchio.transforms.transform:Transform.__call__", *sorted(_KNOWN), title="Subject, not copied")
