"""Elastic deformations: an affine grid with a displacement for each voxel."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from monai import transforms as T
from torch import Tensor

from fastcore._lazy.executor import read_values
from fastcore._lazy.filters import gaussian_taps
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.metadata import Metadata
from fastcore._targets.monai.rules.forms import array_form, common_shape, draw_both, first_image
from fastcore._targets.monai.rules.registry import SMOOTHER, Images, UnsupportedSample, rule
from fastcore._targets.monai.rules.regrid import index_steps
from fastcore._targets.monai.rules.warp import draw_matrix, output_size, sample_grid, unsupported_grid, with_modes
from fastcore._targets.monai.sample import Sample
from fastcore._tree import as_plain_tensor

Grid = tuple[list[np.ndarray], Tensor | None]  # steps, and a displacement


@rule(
    T.Rand2DElastic,
    T.Rand2DElasticd,
    T.Rand3DElastic,
    T.Rand3DElasticd,
    unsupported_options=unsupported_grid,
    relies_on=SMOOTHER,
)
def rand_elastic(transform: Any, images: Images, sample: Sample) -> None:
    inner, shape, first = array_form(transform), common_shape(images), first_image(images)
    rank, make_grid = (2, _control_point_grid) if type(inner) is T.Rand2DElastic else (3, _smoothed_noise_grid)
    if len(shape) != rank or any(image.device != first.device for image in images.values()):
        raise UnsupportedSample(f"its keys are not {rank}-D images on one device")
    if rank == 3 and min(inner.sigma_range) <= 0:
        raise UnsupportedSample("its sigma may be 0")
    size = output_size(transform, inner, shape)
    fires = draw_both(transform, size, always=True)
    if not fires and size == shape:  # MONAI samples each voxel at its own place
        for image in images.values():
            image.cast(torch.float32)
            image.is_borrowed = True
        return
    steps, displacement = make_grid(inner, size, first) if fires else (index_steps(np.eye(rank + 1), size, True), None)
    for image, mode, padding in with_modes(transform, images):
        sample_grid(image, steps, mode, padding, displacement)


def _control_point_grid(drawn: Any, size: tuple[int, ...], image: LazyImage) -> Grid:
    """The control points are few, so MONAI's own code moves them."""
    points = as_plain_tensor(drawn.rand_affine_grid(grid=drawn.deform_grid(spatial_size=size)))[None, :2]
    factors = list(drawn.deform_grid.spacing)
    grid = torch.nn.functional.interpolate(points, None, factors, "bicubic", False, recompute_scale_factor=True)[0]
    grid = grid[(slice(None), *T.CenterSpatialCrop(size).compute_slices(grid.shape[1:]))]
    return [np.zeros((2, length)) for length in grid.shape[1:]], grid.to(image.device, torch.float32).contiguous()


def _smoothed_noise_grid(drawn: Any, size: tuple[int, ...], image: LazyImage) -> Grid:
    noise = torch.from_numpy(drawn.rand_offset).to(image.device)
    smoothed = LazyImage(noise, noise.dtype, Metadata.default(False, 4), image.backend, True)
    smoothed.resample_separably([gaussian_taps(length, drawn.sigma, 3.0) for length in size])
    matrix = draw_matrix(drawn.rand_affine_grid, 3)
    offsets = read_values(smoothed)
    # Three sums, and not a matrix product, which a GPU may be set to round to TF32.
    displacement = torch.empty_like(offsets)
    for along, weights in zip(displacement, (matrix[:3, :3] * drawn.magnitude).tolist(), strict=True):
        torch.mul(offsets[0], weights[0], out=along)
        along.add_(offsets[1], alpha=weights[1]).add_(offsets[2], alpha=weights[2])
    return index_steps(matrix, size, is_centered=True), displacement
