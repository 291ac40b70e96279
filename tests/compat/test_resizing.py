"""What the rules for resampling assume of MONAI's private state, and of how torch rounds."""

import pytest
import torch
from monai import transforms as T

from fastcore._compat.transforms import drawn_zoom
from fastcore._targets.monai.rules.regrid import Sampling, _base_grid


def test_rand_zoom_draws_a_factor_for_each_axis():
    zoom = T.RandZoom(1.0, (0.5, 2.0), (0.5, 2.0))
    zoom.randomize(torch.zeros(1, 2, 2, 2))
    assert list(drawn_zoom(zoom)) == [0.5, 0.5, 2.0]


@pytest.mark.parametrize("size", [(3, 2, 5), (41, 37, 50), (1, 33, 300)])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
def test_affine_grid_rounds_an_axis_aligned_grid_as_a_product_and_a_sum(size, align_corners, dtype):
    scale, shift = torch.rand(2, 3, dtype=dtype, generator=torch.Generator().manual_seed(0))
    theta = torch.cat([torch.diag(scale), shift[:, None]], 1)
    grid = torch.nn.functional.affine_grid(theta[None], (1, 1, *size), align_corners)[0]
    how = Sampling("nearest", "border", align_corners, dtype)
    along = [_base_grid(length, how) * scale[2 - axis] + shift[2 - axis] for axis, length in enumerate(size)]
    assert torch.equal(grid, torch.stack(torch.meshgrid(*along, indexing="ij")[::-1], -1))
