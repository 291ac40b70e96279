"""The matrix product, and the convolutions that are one, equal torch's in float64."""

import itertools

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fastcore._ops import select
from fastcore._ops.convolution import convolve, products, reference, table
from fastcore._ops.convolution.spec import Geometry, Layer
from fastcore._ops.product import Axis, cpu_multiply, multiply, reference_multiply
from tests.faults.case import FaultCase
from tests.faults.memory import layouts, on_each_isa, on_the_best_isa
from tests.ops import exact

pytestmark = pytest.mark.skipif(not select.extension(), reason="it tests the C++ backend")


def sample(rows, terms, columns):
    return torch.randn(rows, terms), torch.randn(terms, columns), torch.randn(columns)


FAULT_CASE = FaultCase(lambda n: list(sample(n, 30, 40)), lambda *t: exact.with_gradients(multiply, *t), large=2000)
SIDES = st.sampled_from([1, 3, 8, 17, 50, 200, 401])


@on_each_isa
@settings(max_examples=30)
@given(
    sizes=st.tuples(SIDES, SIDES, SIDES), lay=st.tuples(layouts, layouts), bias=st.booleans(), seed=st.integers(0, 99)
)
def test_any_product_equals_float64(backend, sizes, lay, bias, seed):
    torch.manual_seed(seed)
    left, right, shift = sample(*sizes)
    exact.assert_exact(cpu_multiply, reference_multiply, lay[0](left), lay[1](right), shift if bias else None)


@on_the_best_isa
@pytest.mark.parametrize("sizes", [(5, 200_003, 7), (70, 2000, 90), (500, 30, 600)])
def test_long_sums_and_many_tiles_are_exact_on_any_threads(backend, sizes):
    tensors = [tensor + 10 for tensor in sample(*sizes)]
    exact.assert_exact(cpu_multiply, reference_multiply, *tensors)
    exact.assert_same_on_any_threads(cpu_multiply, *tensors)


@on_the_best_isa
def test_odd_values_and_odd_gradients(backend):
    exact.assert_spreads_alike(cpu_multiply, reference_multiply, *sample(13, 21, 19))
    exact.assert_differentiates_twice(cpu_multiply, reference_multiply, *sample(3, 4, 5))


@on_the_best_isa
@pytest.mark.parametrize("has_bias", [False, True])
def test_it_saves_what_torch_does(backend, has_bias):
    for needed in itertools.product([False, True], repeat=3):
        left, right, bias = map(torch.Tensor.requires_grad_, sample(3, 4, 5), needed)
        tensors = left, right, bias if has_bias else None
        assert exact.saved_shapes(cpu_multiply, *tensors) == exact.saved_shapes(reference_multiply, *tensors)


@on_the_best_isa
def test_axes_beyond_a_tensor_are_refused(backend):
    axes = [Axis(4, 4, 0, 4)], [Axis(4, 0, 1, 1)], [Axis(5, 1, 4)]
    with pytest.raises(ValueError, match="beyond a tensor"):
        select.extension().multiply(*torch.zeros(3, 4, 4), None, axes, 1)


def layer(shape, channels, kernel, geometry):
    """Ours and torch's, and their tensors."""
    weight = torch.randn(*(shape[1], channels)[:: 1 if geometry.transposed else -1], *kernel)
    return (
        lambda *tensors: convolve(*tensors, geometry, [products] * 4),
        lambda *tensors: reference.forward(*tensors, geometry),
        *(torch.randn(shape), weight, torch.randn(channels)),
    )


@st.composite
def layers(draw):
    """Those that the table may give it: pointwise with any stride, or with windows that tile the image."""
    axes = draw(st.integers(2, 3))
    stride, padding = draw(st.tuples(*[st.sampled_from([1, 2, 4])] * axes)), (0,) * axes
    kernel = draw(st.sampled_from([stride, (1,) * axes]))
    transposed = draw(st.booleans())
    extra = tuple(draw(st.integers(0, step - 1)) * transposed for step in stride)
    geometry, channels = Geometry(stride, padding, transposed, extra), st.sampled_from([1, 5, 16, 35])
    shape = draw(st.integers(1, 3)), draw(channels), *(draw(st.sampled_from([1, 4, 5, 8])) for _ in kernel)
    assume(min(geometry.output_shape(shape, (1, 1, *kernel))) > 0)
    return shape, draw(channels), kernel, geometry


@on_each_isa
@settings(max_examples=50)
@given(options=layers(), lay=layouts, seed=st.integers(0, 99))
def test_any_convolution_equals_float64(backend, options, lay, seed):
    torch.manual_seed(seed)
    ours, stock, input, weight, bias = layer(*options)
    exact.assert_exact(ours, lambda input, *rest: stock(input.contiguous(), *rest), lay(input), weight, bias)


@on_the_best_isa
@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_convolution_on_odd_values_and_any_threads(backend, taps, stride, transposed):
    geometry = Geometry((stride,) * 2, (0, 0), transposed, (0, 0))
    exact.assert_spreads_alike(*layer((2, 5, 6, 8), 7, (taps,) * 2, geometry))
    ours, _, *tensors = layer((2, 40, 30, 32), 50, (taps,) * 2, geometry)
    exact.assert_same_on_any_threads(ours, *tensors)


@pytest.mark.parametrize(
    ("input", "weight", "stride", "is_product"),
    [
        ((8, 256, 40, 40), (64, 256, 1, 1), 1, True),
        ((8, 256, 40, 40), (512, 256, 1, 1), 2, True),
        ((1, 1, 96, 96, 96), (768, 1, 16, 16, 16), 16, True),
        ((1, 128, 16, 16, 16), (256, 128, 2, 2, 2), 2, True),
        ((1, 128, 16, 16, 16), (256, 128, 3, 3, 3), 2, False),
        ((1, 32, 64, 64, 64), (64, 32, 3, 3, 3), 2, False),
        ((1, 32, 64, 64, 64), (3, 32, 1, 1, 1), 1, False),
    ],
)
def test_which_layers_are_products(input, weight, stride, is_product):
    axes, strides = len(input) - 2, [torch.empty(shape, device="meta").stride() for shape in (input, weight)]
    geometry = Geometry((stride,) * axes, (0,) * axes, False, (0,) * axes)
    kernels = table.choose_by_shape(Layer(input, weight, geometry, "avx512", True), None, *strides).kernels
    assert (kernels == (products,) * 4) == is_product
