"""The warp's compiled code against its reference. tests/torchio compares it with SimpleITK."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcore._ops.warp import DTYPES, Grid, reference_sample, warp
from tests.faults.case import FaultCase


def along_last_axis(volume, coordinates, is_linear):
    rows = torch.zeros(2, 1, 3, 1, dtype=torch.float64, device=volume.device)
    rows[..., 2, 0] = 1
    grid = Grid(rows, torch.as_tensor(coordinates, dtype=torch.float64, device=volume.device)[None], 1e-12)
    return warp(volume, grid, is_linear, rows.new_full((len(volume),), -1), torch.float32)


def resampled(volume):
    return [along_last_axis(volume, np.arange(volume.shape[3]) * 0.7, True)]


FAULT_CASE = FaultCase(lambda length: [torch.randn(2, 1, 3, length)], resampled, large=5000)


@pytest.mark.parametrize(
    ("is_linear", "coordinates", "expected"),
    [
        (True, [-0.6, -0.4, 0.25, 0.5, 1.4, 1.6], [-1, 2, 3, 4, 6, -1]),
        (False, [-0.6, -0.4, 0.5 - 1e-9, 0.5 + 1e-9, 1.4, 1.6], [-1, 2, 2, 6, 6, -1]),
        (False, [0.5], None),
        (True, [-0.5], None),
        (True, [1.5], None),
    ],
)
def test_the_edge_and_ties(backend, is_linear, coordinates, expected):
    found = along_last_axis(torch.tensor([[[[2.0, 6.0]]]], device=backend.device), coordinates, is_linear)
    assert (found if found is None else found[0, 1, 0].tolist()) == expected
    assert backend.ran() == ["sample"]


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from(DTYPES), st.booleans(), st.permutations(range(4)))
def test_it_gives_the_references_values(seed, dtype, is_linear, order):
    torch.manual_seed(seed)
    source = (torch.rand(2, 1, 5, 7) * 99).to(dtype).permute(order)
    grid = Grid(torch.randn(9, 4, 3, 3, dtype=torch.float64), torch.rand(3, 150, dtype=torch.float64), 1e-12)
    fill, out_dtype = torch.arange(len(source), dtype=torch.float64), torch.float32 if is_linear else dtype
    expected = torch.empty(len(source), 9, 4, 150, dtype=out_dtype)
    assert reference_sample(source, grid, is_linear, fill, expected)
    torch.testing.assert_close(warp(source, grid, is_linear, fill, out_dtype), expected)
