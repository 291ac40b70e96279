"""batchgeneratorsv2's `SpatialTransform`: its labels wherever it runs, and all of it for nnU-Net's loader."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._lazy.executor import write_batch
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather.spec import LINEAR, ZEROS
from fastcore._ops.vote import Ballot, vote
from fastcore._targets.backends import compiled_backend
from fastcore._targets.nnunet.augmentation import Step
from fastcore._targets.target import Reporter, Unsupported

SPATIAL = "batchgeneratorsv2.transforms.spatial.spatial:SpatialTransform"


def label_outside(transform: Any) -> int:
    """The label beyond the image. Raises Unsupported unless a vote gives the transform's labels."""
    if transform.mode_seg != "bilinear":
        raise Unsupported(f"mode_seg={transform.mode_seg!r}")
    if transform.border_mode_seg not in ("zeros", "constant"):
        raise Unsupported(f"border_mode_seg={transform.border_mode_seg!r}")
    if transform.align_corners:
        raise Unsupported("align_corners=True")
    label = transform.padding_value_seg if transform.border_mode_seg == "constant" else 0
    if not -(2**15) <= label < 2**15 or label != int(label):
        raise Unsupported(f"padding_value_seg={label!r}")
    compiled_backend("vote")
    return int(label)


class WarpLabels(Step):
    """For any grid, elastic ones included."""

    dtypes = (torch.int16,)

    def name(self, transform: Any, /, *args: Any, **params: Any) -> str | None:
        return None if params.get("grid") is None else self.title  # a crop

    def run(self, reporter: Reporter, transform: Any, /, segmentation: Tensor, **params: Any) -> Tensor:
        self.check(segmentation)
        grid, whole, outside = params["grid"], segmentation.shape[1:], label_outside(transform)
        ballot = Ballot(whole, [0] * len(whole), transform.patch_size, grid, None, outside, transform.seg_tiebreak)
        return vote(segmentation, ballot)


WARP_LABELS = WarpLabels(f"{SPATIAL}._apply_to_segmentation")


def check_needs_no_voxels(transform: Any, shape: Sequence[int]) -> None:
    """Raise Unsupported unless a `Draw` can stand for the transform on an image of that spatial shape."""
    label_outside(transform)
    if transform.p_elastic_deform > 0:
        raise Unsupported("elastic deformation")
    if callable(transform.rotation) or callable(transform.scaling):
        raise Unsupported("a function draws the rotation or the scale, and may read the image")
    if transform.mode_image != "bilinear":
        raise Unsupported(f"mode_image={transform.mode_image!r}")
    mode = transform.padding_mode_image
    if mode != "zeros" and (mode != "constant" or transform.padding_value_image != 0):
        raise Unsupported(f"padding_mode_image={mode!r}")
    if len(shape) != len(transform.patch_size):
        raise Unsupported(f"a patch size of {len(transform.patch_size)} axes for an image of {len(shape)}")


class Draw:
    """One draw of the transform for an image of the spatial shape `whole`. It reads from `start` up to `stop`."""

    def __init__(self, transform: Any, whole: Sequence[int]) -> None:
        # The stock code draws, but for a patch of one voxel, so that it builds no grid to speak of.
        probe = copy.copy(transform)
        probe.patch_size = (1,) * len(whole)
        params = probe.get_parameters(image=torch.empty((1, *whole), device="meta"))
        self.whole, self.size = [int(each) for each in whole], [int(each) for each in transform.patch_size]
        self.outside, self.ties = label_outside(transform), transform.seg_tiebreak
        self.matrix, self.centre = params["affine"], np.array(params["center_location_in_pixels"])
        size = np.array(self.size)
        if self.matrix is None:
            self.start = np.floor(self.centre).astype(int) - size // 2
            self.stop = self.start + size
        else:
            reach = np.abs(self.matrix) @ (size - 1) / 2 + 1.5  # with the neighbours, and some room for rounding
            self.start, self.stop = np.floor(self.centre - reach).astype(int), np.ceil(self.centre + reach).astype(int)

    def warp(self, image: Tensor, labels: Tensor, origin: np.ndarray) -> tuple[Tensor, Tensor]:
        """Resample the box of the image that starts at `origin`. All else is 0, and has the label `outside`."""
        steps = [
            np.outer(column, np.arange(n) - (n - 1) / 2) for column, n in zip(self.matrix.T, self.size, strict=True)
        ]
        steps[0] += (self.centre - 0.5 - origin)[:, None]
        lazy = LazyImage(image, image.dtype, None, compiled_backend("gather"), False)
        lazy.warp(steps, LINEAR, ZEROS)
        write_batch([lazy], [warped := image.new_empty(lazy.shape)])
        affine = torch.from_numpy(np.column_stack([self.matrix, self.centre - np.array(self.whole) / 2])).float()
        return warped, vote(
            labels, Ballot(self.whole, origin.tolist(), self.size, None, affine, self.outside, self.ties)
        )
