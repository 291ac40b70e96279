"""The random transforms that turn a cached case into a training patch."""

from __future__ import annotations

import math
from typing import Any

from monai import transforms

from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.plan import Plan

KEYS = ("image", "label")
CENTRES_KEY = "label_cls_indices"

_ANGLE, _ZOOM = math.radians(15), 0.15
_ROUND_ENOUGH = 1.5  # a plane is rotated only if its voxels' sides differ by less than this, or shapes would shear


def random_crop(labels: Labels, patch: tuple[int, ...]) -> transforms.RandCropByLabelClassesd:
    """Centring patches on each class in turn keeps a small structure in a large scan from being missed."""
    foreground = len(labels.values) - (labels.ignored is not None)
    background = max(1.0, foreground / 2)  # a third of the patches, however many classes
    # An ignored voxel is a patch's centre only in a case that has no other.
    ratios = [background] + [1.0] * foreground + [1e-9] * (labels.ignored is not None)
    return transforms.RandCropByLabelClassesd(KEYS, "label", patch, list(ratios), indices_key=CENTRES_KEY, warn=False)


def augmentation(level: str, plan: Plan) -> list[Any]:
    """The transforms for --augment, which follow the crop."""
    light = [
        transforms.RandScaleIntensityd("image", factors=0.1, prob=0.5),
        transforms.RandShiftIntensityd("image", offsets=0.1, prob=0.5),
    ]
    if level != "full":
        return light if level == "light" else []
    affine = transforms.RandAffined(
        KEYS,
        prob=0.25,
        rotate_range=_angles(plan),
        scale_range=(_ZOOM,) * plan.spatial_dims,
        mode=("bilinear", "nearest"),
        padding_mode="border",
    )
    return [
        *(transforms.RandFlipd(KEYS, prob=0.5, spatial_axis=axis) for axis in plan.mirror_axes),
        affine,
        *light,
        transforms.RandAdjustContrastd("image", prob=0.15, gamma=(0.7, 1.5)),
        transforms.RandGaussianNoised("image", prob=0.1, std=0.1),
    ]


def _angles(plan: Plan) -> tuple[float, ...]:
    """The largest rotation about each axis, or in 2D the only one."""
    spacing = plan.spacing or (1.0,) * plan.spatial_dims
    planes = [spacing] if plan.spatial_dims == 2 else [spacing[:axis] + spacing[axis + 1 :] for axis in range(3)]
    return tuple(_ANGLE if max(plane) < _ROUND_ENOUGH * min(plane) else 0.0 for plane in planes)
