"""MONAI's crops of one image share memory, so a later transform that writes in place changes an overlap repeatedly.

Fused crops do not. Under the patch, a pipeline in which one of MONAI's transforms may do so is left to MONAI. That the
user's code does so shows only when it runs, and the report then warns of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from monai import transforms as T
from monai.apps.detection.transforms.dictionary import RandCropBoxByPosNegLabeld
from torch import Tensor

from fastcore._compat.storage import write_counts
from fastcore._compat.transforms import Compose, stock_class
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.sample import ARRAY, Sample, samples_in
from fastcore._targets.target import Reporter, UnsupportedThroughout

# MONAI's transforms that write into their input, each with the options that make it do so. None: it always does.
_WRITERS: dict[type, tuple[str, ...] | None] = {
    T.NormalizeIntensity: ("nonzero", "channel_wise"),
    T.StdShiftIntensity: None,
    T.RandStdShiftIntensity: None,
    T.RandRicianNoise: ("channel_wise",),
    T.KeepLargestConnectedComponent: None,
}
# The dictionary forms of those, and the attribute that holds the array form.
_HOLDERS = {
    T.NormalizeIntensityd: "normalizer",
    T.StdShiftIntensityd: "shifter",
    T.RandStdShiftIntensityd: "shifter",
    T.RandRicianNoised: "rand_rician_noise",
    T.KeepLargestConnectedComponentd: "converter",
}
_SEVERAL = (T.MultiSampleTrait, RandCropBoxByPosNegLabeld)
# These always return new arrays, as do their dictionary forms.
_COPIERS = ("AdjustContrast", "Flip", "GaussianSmooth", "ScaleIntensityRange", "ShiftIntensity", "ThresholdIntensity")


def check_crops_are_not_overwritten(reporter: Reporter, transforms: Sequence[Any]) -> None:
    """Raise Unsupported if one of MONAI's transforms may write into overlapping crops."""
    crops: dict[Any, Any] = {}  # the transform whose crops each key may still hold
    for transform, always_runs in _flattened(transforms, True):
        if _makes_several_crops(transform):
            crops |= dict.fromkeys(_keys(transform), transform)
        elif crops and _writes_in_place(transform) and (key := next((k for k in _keys(transform) if k in crops), None)):
            name, crop_name = type(transform).__name__, type(crops[key]).__name__
            reporter.warn(
                f"{name} writes in place, and the crops of {crop_name} share memory, so MONAI may apply it to their "
                "overlap several times. That is kept, at MONAI's speed. Move it before the crop, or use "
                "fastcore.transforms.Compose, whose crops share nothing"
            )
            raise UnsupportedThroughout(f"{name} writes into the crops of {crop_name}")
        elif crops and always_runs and type(transform).__name__.removesuffix("d") in _COPIERS:
            crops = {key: crop for key, crop in crops.items() if key not in _keys(transform)}


class CropWatcher:
    """Follows the images that would share memory under MONAI: the crops of one image, until a transform copies them."""

    def __init__(self) -> None:
        self._lazy: list[tuple[Sample, Any, tuple[Any, ...]]] = []  # each with its key, and its form after the crop
        self._computed: list[Tensor] = []

    def watch(self, crop: Any, pieces: list[Any]) -> None:
        samples = samples_in(pieces) if len(pieces) > 1 else []
        self._lazy = [(sample, key, _form(sample.values.get(key))) for sample in samples for key in _keys(crop)]
        self._computed = []

    def forget_copied(self) -> None:
        """Call this at the end of a stretch, before the images are computed."""
        self._lazy = [(s, key, form) for s, key, form in self._lazy if form and _form(s.values.get(key)) == form]

    @contextmanager
    def warning_of_writes(self, reporter: Reporter, name: str) -> Iterator[None]:
        self._computed += [value for s, key, _ in self._lazy if isinstance(value := s.values.get(key), Tensor)]
        self._lazy = [(s, key, form) for s, key, form in self._lazy if type(s.values.get(key)) is LazyImage]
        before = write_counts(self._computed)
        yield
        if write_counts(self._computed) != before:
            reporter.warn(
                f"{name} writes in place after a crop with several samples. Each crop now has its own memory, "
                "where MONAI would apply it to an overlap several times. --no-transforms does as MONAI"
            )


def _form(image: Any) -> tuple[Any, ...]:
    """What a further crop leaves as it is, and a transform that copies under MONAI changes."""
    if type(image) is not LazyImage:
        return ()
    resample = image.resample
    flips = tuple(sorted(image.orientation))  # transposing copies nothing
    return id(image.source), len(image.program), image.dtype, flips, resample.mode, resample.is_window


def _makes_several_crops(transform: Any) -> bool:
    cropper = getattr(transform, "cropper", transform) if isinstance(transform, _SEVERAL) else None
    return cropper is not None and getattr(cropper, "num_samples", 1) > 1


def _keys(transform: Any) -> Sequence[Any]:
    return getattr(transform, "keys", (ARRAY,))


def _flattened(transforms: Sequence[Any], always_run: bool) -> Iterator[tuple[Any, bool]]:
    """Each transform, and whether it is sure to run in this place."""
    for transform in transforms:
        if isinstance(transform, Compose):
            yield from _flattened(transform.transforms, always_run and stock_class(transform) is Compose)
        else:
            yield transform, always_run


def _writes_in_place(transform: Any) -> bool:
    if attribute := next((name for kind, name in _HOLDERS.items() if isinstance(transform, kind)), None):
        transform = getattr(transform, attribute, None)
    return any(
        isinstance(transform, kind) and (options is None or any(getattr(transform, name) for name in options))
        for kind, options in _WRITERS.items()
    )
