import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastcore._ops.blend import add_half_window, add_windows
from tests.faults.case import FaultCase
from tests.faults.memory import FLOATS, layouts, on_the_best_isa


def two_windows(predictions, weights):
    length = predictions.shape[-1]
    sums = predictions.new_empty(3, 4, length + 5, dtype=torch.float32)
    add_windows(sums, (0, 0), predictions, weights, [[0], [0, 5]], [(0, 0), (0, 1)])
    return [sums]


FAULT_CASE = FaultCase(lambda n: [torch.randn(2, 3, 4, n), torch.rand(4, n) + 0.1], two_windows, large=4000)


@st.composite
def grids(draw):
    """A window's size and each axis's starts, at uneven steps that may be 0."""
    size = [*draw(st.lists(st.integers(1, 4), max_size=2)), draw(st.sampled_from([1, 3, 8, 21, 40, 1030]))]
    steps = [draw(st.lists(st.integers(0, length), max_size=2)) for length in size]
    return size, [list(itertools.accumulate(each, initial=0)) for each in steps]


@given(grids(), layouts, st.sampled_from(FLOATS), st.integers(1, 5))
def test_the_weighted_mean_has_the_bits_of_a_plain_sum_and_division(backend, grid, layout, dtype, batch):
    size, starts = grid
    indices = list(itertools.product(*(range(len(each)) for each in starts)))
    predictions, weights = torch.randn(len(indices), 2, *size).to(dtype), torch.rand(size) + 0.01
    whole = [each[-1] + length for each, length in zip(starts, size, strict=True)]
    expected, totals = torch.zeros(2, *whole), torch.zeros(whole)
    for prediction, index in zip(predictions, indices, strict=True):
        box = (..., *(slice(each[i], each[i] + n) for each, i, n in zip(starts, index, size, strict=True)))
        expected[box] += prediction.clone().mul_(weights)
        totals[box] += weights

    sums = torch.full_like(expected, torch.nan, device=backend.device)
    for first in range(0, len(indices), batch):
        part = layout(predictions[first : first + batch]).to(backend.device)
        add_windows(sums, [0] * len(size), part, weights.to(backend.device), starts, indices[first : first + batch])
    assert torch.equal(sums.cpu(), expected / totals)
    assert set(backend.ran()) == {"add_windows"}


@on_the_best_isa
@pytest.mark.parametrize(("origin", "index"), [(0, 1), (1, 0), (0, 2), (0, -1)])
def test_a_window_outside_the_sums_is_refused(backend, origin, index):
    with pytest.raises(ValueError, match="a window lies outside"):
        add_windows(torch.empty(1, 4), [origin], torch.ones(1, 1, 4), torch.ones(4), [[0, 2]], [[index]])


@pytest.mark.parametrize("size", [(3, 4, 16), (5, 21), (2, 1100), (2, 3, 1)])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_a_float16_window_is_rounded_as_in_nnunet(backend, size, is_channels_last):
    torch.manual_seed(0)
    sums = torch.randn(3, *(length + 2 for length in size), device=backend.device).half()
    prediction, weights = torch.randn(*size, 3).movedim(-1, 0).to(backend.device), torch.rand(size).pow(20).half()
    prediction = prediction if is_channels_last else prediction.contiguous()
    window, expected = (slice(None), *[slice(1, -1)] * len(size)), sums.clone()
    expected[window] += prediction.clone().mul_(weights.to(backend.device))
    add_half_window(sums[window], prediction, weights.float().to(backend.device))
    assert torch.equal(sums, expected)
    assert backend.ran() == ["add_half_window"]
