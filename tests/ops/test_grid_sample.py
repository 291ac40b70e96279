"""Grid sampling equals torch's."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcore._ops import select
from fastcore._ops.grid_sample import Sampling, cpu_sample, grid_sample, reference_sample
from tests.faults.case import FaultCase
from tests.faults.memory import layouts, on_each_isa, on_the_best_isa
from tests.ops import exact

pytestmark = pytest.mark.skipif(not select.extension(), reason="it tests the C++ backend")
WARP = Sampling(True, False)


def both(how):
    return (functools.partial(each, how=how) for each in (cpu_sample, reference_sample))


def or_torch(image, field):
    warped = grid_sample(image, field, WARP)
    return reference_sample(image, field, WARP) if warped is None else warped


FAULT_CASE = FaultCase(
    lambda n: [torch.randn(1, 2, n + 2, 3, 5), torch.randn(1, 3, n + 2, 3, 5)],
    lambda *t: exact.with_gradients(or_torch, *t),
    large=400,
)


@on_each_isa
@settings(max_examples=60)
@given(
    sizes=st.lists(st.sampled_from([2, 3, 8, 21]), min_size=2, max_size=3),
    batch=st.tuples(st.integers(1, 2), st.integers(1, 3)),
    how=st.sampled_from(
        [Sampling(d, c, a) for d, a in [(True, True), (False, True), (False, False)] for c in (False, True)]
    ),
    spread=st.sampled_from([0.3, 1, 5]),
    lay=layouts,
    seed=st.integers(0, 99),
)
def test_any_shape_equals_float64(backend, sizes, batch, how, spread, lay, seed):
    torch.manual_seed(seed)
    shape = (len(sizes), *sizes) if how.is_displacement else (*(size + 1 for size in sizes[::-1]), len(sizes))
    exact.assert_exact(*both(how), lay(torch.randn(*batch, *sizes)), lay(spread * torch.randn(batch[0], *shape)))


@on_each_isa
@pytest.mark.parametrize("clamps", [False, True])
@pytest.mark.parametrize("sizes", [(13, 22), (7, 12, 23)])
@pytest.mark.parametrize("spread", [0, 1e-7, 1e30])
def test_a_point_on_a_voxel_or_far_away_has_torchs_gradient(backend, clamps, sizes, spread):
    tensors = torch.randn(1, 2, *sizes), spread * torch.randn(1, len(sizes), *sizes)
    found, expected = (exact.with_gradients(each, *tensors) for each in both(Sampling(True, clamps)))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@on_the_best_isa
def test_a_field_that_warps_itself(backend):
    exact.assert_exact(*(lambda x, each=each: each(x, x) for each in both(WARP)), torch.randn(2, 3, 5, 6, 7))
    exact.assert_same_on_any_threads(lambda x: cpu_sample(x, x, WARP), 3 * torch.randn(1, 3, 17, 20, 21))


@on_the_best_isa
def test_odd_values_odd_gradients_and_any_threads(backend):
    ours, stock = both(WARP)
    tensors = torch.randn(1, 2, 4, 5, 6), torch.randn(1, 3, 4, 5, 6)
    exact.assert_spreads_alike(or_torch, stock, *tensors)
    exact.assert_same_on_any_threads(ours, torch.randn(1, 2, 17, 20, 21), 3 * torch.randn(1, 3, 17, 20, 21))
    try:
        exact.assert_differentiates_twice(stock, stock, *tensors)
    except RuntimeError:  # an older torch has no second derivative
        with pytest.raises(RuntimeError, match="not implemented"):
            exact.assert_differentiates_twice(ours, ours, *tensors)
    else:
        exact.assert_differentiates_twice(ours, stock, *tensors)


@on_the_best_isa
def test_it_saves_what_torch_does(backend):
    tensors = torch.randn(1, 2, 4, 5, 6).requires_grad_(), torch.randn(1, 2, 2, 2, 3)
    found, expected = (exact.saved_shapes(each, *tensors) for each in both(Sampling(False, False)))
    assert found == expected
