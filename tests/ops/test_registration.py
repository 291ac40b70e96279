"""Registration's losses equal their definitions in float64."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcore._ops import registration, select
from fastcore._targets.monai.registration import _stencils
from tests.faults.case import FaultCase
from tests.faults.memory import layouts, on_each_isa, on_the_best_isa
from tests.ops import exact

pytestmark = pytest.mark.skipif(not select.extension(), reason="it tests the C++ backend")
shapes = st.lists(st.sampled_from([5, 8, 19]), min_size=2, max_size=3)


def correlations(taps, axes=3):
    window = registration.Window(taps, float(taps.sum() ** axes), 1e-3, 1e-2, 0.5)
    return [functools.partial(f, window=window) for f in (registration.correlation, registration.reference_correlation)]


def roughnesses(sizes, bends=True, margin=1):
    given = _stencils(bends, tuple(sizes), margin, True, 7)
    return [functools.partial(f, stencils=given) for f in (registration.roughness, registration.reference_roughness)]


def both_losses(a, b):
    return correlations(torch.ones(3))[0](a, b) + roughnesses(a.shape[2:])[0](a)


FAULT_CASE = FaultCase(
    lambda n: [torch.randn(1, 3, n + 3, 4, 5) for _ in range(2)],
    lambda *t: exact.with_gradients(both_losses, *t),
    large=400,
)


@on_each_isa
@settings(max_examples=12)
@given(sizes=shapes, length=st.sampled_from([3, 5, 13]), lay=layouts, seed=st.integers(0, 99))
def test_any_correlation_equals_float64(backend, sizes, length, lay, seed):
    torch.manual_seed(seed)
    images = lay(torch.rand(2, 1, *sizes) * (torch.arange(sizes[-1]) > 2)), torch.rand(2, 1, *sizes)
    exact.assert_exact(*correlations(torch.rand(length) + 0.2, len(sizes)), *images)


@on_each_isa
@settings(max_examples=12)
@given(sizes=shapes, kind=st.sampled_from([(False, 1), (True, 1), (True, 2)]), lay=layouts)
def test_any_roughness_equals_float64(backend, sizes, kind, lay):
    torch.manual_seed(0)
    exact.assert_exact(*roughnesses(sizes, *kind), lay(torch.randn(2, len(sizes), *sizes)))


@on_the_best_isa
def test_odd_values_odd_gradients_and_any_threads(backend):
    images, large = torch.randn(2, 1, 3, 4, 5, 6), torch.randn(2, 1, 3, 18, 64, 66)
    exact.assert_differentiates_twice(*correlations(torch.ones(3)), *images[:, :, :1, :2, :2])
    exact.assert_differentiates_twice(*roughnesses((4, 5, 6)), images[0] / 10)
    exact.assert_exact(*roughnesses(large.shape[3:], True, 2), large[0])
    exact.assert_same_on_any_threads(both_losses, *large)
    spoiled = images[1].index_fill(2, torch.tensor(1), torch.nan)
    assert both_losses(images[0], spoiled).isnan()
    assert roughnesses((4, 5, 6))[0](spoiled).isnan()
