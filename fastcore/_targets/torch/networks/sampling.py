"""Takes the grid sampling of volumes in the dispatcher. In 2D, torch's own kernel has vector code."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fastcore._ops import grid_sample
from fastcore._ops.convolution.table import SMALL
from fastcore._targets.torch.networks.check import checked, largest
from fastcore._targets.torch.networks.state import current, takes
from fastcore._targets.torch.networks.tokens import why_not_compiled
from fastcore._tree import as_plain_tensor

MIN_OUTPUTS = 1 << 13
_LINEAR, _ZEROS, _BORDER = 0, 0, 1  # torch's numbers for an interpolation and for two paddings


@takes("grid_sampler_3d")
def _sample(image: Tensor, grid: Tensor, interpolation: int, padding: int, aligns_corners: bool) -> Tensor | None:
    call = current.call
    if reason := why_not_compiled("grid_sample", (image, grid)):
        return call.note("grid sampling", False, reason)
    if (image.dim(), grid.dim()) != (5, 5) or (len(image), 3) != (len(grid), grid.shape[4]):
        return None  # torch explains what is wrong
    if grid.numel() // 3 * image.shape[1] < MIN_OUTPUTS or not grid_sample.fits_kernel(image.shape):
        return call.note("grid sampling", False, SMALL)
    if interpolation != _LINEAR or padding not in (_ZEROS, _BORDER):
        return call.note("grid sampling", False, "it is not linear, or it reflects at the border")
    how, tensors = grid_sample.Sampling(False, padding == _BORDER, aligns_corners), (image, grid)
    output = grid_sample.grid_sample(as_plain_tensor(image), as_plain_tensor(grid), how)
    call.note("grid sampling", output is not None, "its input is not finite" if output is None else "grid_sample op")
    if output is None or not call.checker:
        return output
    stock = functools.partial(grid_sample.reference_sample, how=how)
    return checked(
        call, lambda: output, stock, tensors, torch.float32, largest(image)
    )  # float64 would pick other cells
