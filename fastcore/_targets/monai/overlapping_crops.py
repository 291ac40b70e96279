"""MONAI's crops of one image share memory, so a later transform that writes in place changes an overlap repeatedly.

Fused crops do not. Under the patch, results must stay what they were, and the report names the fault.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from monai import transforms as T

from fastcore._compat.transforms import Compose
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


def check_crops_are_not_overwritten(reporter: Reporter, transforms: Sequence[Any]) -> None:
    """Raise Unsupported if one of MONAI's transforms may write into overlapping crops."""
    crop = None
    for transform in _flattened(transforms):
        if crop and _writes_in_place(transform):
            name, crop_name = type(transform).__name__, type(crop).__name__
            reporter.warn(
                f"{name} writes in place, and the crops of {crop_name} share memory, so MONAI may apply it to their "
                "overlap several times. That is kept, at MONAI's speed. Move it before the crop, or use "
                "fastcore.transforms.Compose, whose crops share nothing"
            )
            raise UnsupportedThroughout(f"{name} writes into the crops of {crop_name}")
        crop = transform if makes_several_crops(transform) else crop


def makes_several_crops(transform: Any) -> bool:
    cropper = getattr(transform, "cropper", transform) if isinstance(transform, T.MultiSampleTrait) else None
    return cropper is not None and getattr(cropper, "num_samples", 1) > 1


def _flattened(transforms: Sequence[Any]) -> Iterator[Any]:
    for transform in transforms:
        yield from _flattened(transform.transforms) if isinstance(transform, Compose) else [transform]


def _writes_in_place(transform: Any) -> bool:
    if attribute := next((name for kind, name in _HOLDERS.items() if isinstance(transform, kind)), None):
        transform = getattr(transform, attribute, None)
    return any(
        isinstance(transform, kind) and (options is None or any(getattr(transform, name) for name in options))
        for kind, options in _WRITERS.items()
    )
