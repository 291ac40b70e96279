"""Layer norm equals torch's in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcore._ops import select
from fastcore._ops.layer_norm import cpu_normalize, layer_norm, reference_normalize
from tests.faults.case import FaultCase
from tests.faults.memory import layouts, on_each_isa, on_the_best_isa
from tests.ops import exact

pytestmark = pytest.mark.skipif(not select.extension(), reason="it tests the C++ backend")


def sample(*shape):
    return torch.randn(shape), torch.randn(shape[-1]), torch.randn(shape[-1])


def ours(*tensors):
    return cpu_normalize(*tensors, 1e-5)[0]


def stock(*tensors):
    return reference_normalize(*tensors, 1e-5)[0]


FAULT_CASE = FaultCase(
    lambda n: list(sample(n, 24)), lambda *t: exact.with_gradients(lambda *t: layer_norm(*t, 1e-5)[0], *t), large=4000
)


@on_each_isa
@settings(max_examples=30)
@given(
    shape=st.tuples(*map(st.sampled_from, ([1, 3], [1, 7, 150], [5, 16, 24, 97, 256]))),
    mean=st.sampled_from([0, 1000]),
    affine=st.integers(0, 2),
    lay=layouts,
    seed=st.integers(0, 99),
)
def test_any_shape_equals_float64(backend, shape, mean, affine, lay, seed):
    torch.manual_seed(seed)
    input, *parameters = sample(*shape)
    exact.assert_exact(ours, stock, lay(input + mean), *[*parameters[:affine], None, None][:2])
    torch.testing.assert_close(*(each(input, None, None, 0.1) for each in (cpu_normalize, reference_normalize)))


@on_the_best_isa
def test_odd_values_odd_gradients_and_any_threads(backend):
    exact.assert_spreads_alike(ours, stock, *sample(9, 21))
    exact.assert_differentiates_twice(ours, stock, *sample(3, 9))
    exact.assert_same_on_any_threads(ours, *sample(3000, 24))


@on_the_best_isa
def test_it_saves_what_torch_does(backend):
    input, weight, bias = (tensor.requires_grad_() for tensor in sample(3, 9))
    for parameters in [(weight, bias), (weight, None), (None, bias), (None, None)]:
        assert exact.saved_shapes(ours, input, *parameters) == exact.saved_shapes(stock, input, *parameters)
