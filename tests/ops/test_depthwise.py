"""Depthwise convolutions and their gradients equal torch's in float64."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fastcore._ops.convolution import convolve, depthwise, reference, table
from fastcore._ops.convolution.spec import Geometry
from tests.faults.memory import layouts, on_each_isa, on_the_best_isa
from tests.ops.test_convolution import in_float64, with_gradients
from tests.support import using_threads


def by_kernel(input, weight, bias, geometry):
    return convolve(input, weight, bias, geometry, [depthwise] * 4)


def sample(shape, kernel, geometry, mean=0):
    weight = torch.randn(shape[1], 1, *kernel)
    upstream = torch.randn(geometry.output_shape(shape, weight.shape))
    return torch.randn(shape) + mean, weight, torch.randn(shape[1]), upstream


def layer(shape, taps, stride=1, transposed=False):
    axes = len(shape) - 2
    options = (stride,) * axes, (taps // 2,) * axes, transposed, (0,) * axes
    return shape, (taps,) * axes, Geometry(*options, groups=shape[1])


def assert_accurate(found, expected):
    for ours, exact in zip(found, expected, strict=True):
        assert ours.shape == exact.shape
        assert (ours - exact).norm() <= 5e-6 * exact.norm()


@st.composite
def layers(draw):
    kernel = [draw(st.integers(1, 7)) for _ in range(draw(st.integers(2, 3)))]
    stride, transposed = tuple(draw(st.integers(1, 2)) for _ in kernel), draw(st.booleans())
    padding = tuple(draw(st.integers(0, size - 1)) for size in kernel)
    extra = tuple(draw(st.integers(0, step - 1)) if transposed else 0 for step in stride)
    size = [*(draw(st.integers(1, 9)) for _ in kernel[1:]), draw(st.sampled_from([1, 3, 5, 8, 13, 16, 33]))]
    shape = draw(st.integers(1, 2)), draw(st.sampled_from([4, 7, 8, 19])), *size
    geometry = Geometry(stride, padding, transposed, extra, groups=shape[1])
    assume(min(geometry.output_shape(shape, (1, 1, *kernel))) > 0)
    return shape, kernel, geometry


@on_each_isa
@settings(max_examples=80)
@given(layer=layers(), lay=st.tuples(layouts, layouts, layouts, layouts), seed=st.integers(0, 2**31))
def test_any_layer_equals_torch_in_float64(backend, layer, lay, seed):
    torch.manual_seed(seed)
    tensors, geometry = sample(*layer), layer[2]
    found = with_gradients(by_kernel, [layout(tensor) for layout, tensor in zip(lay, tensors, strict=True)], geometry)
    assert_accurate(found, in_float64(tensors, geometry))


LARGE = [
    layer((1, 9, 13, 18, 21), 7),
    layer((2, 5, 21, 30, 37), 3, 2),
    layer((1, 6, 9, 14, 20), 5, 2, True),
    layer((1, 4, 150, 700), 5),
]


@on_the_best_isa
@pytest.mark.parametrize(("shape", "kernel", "geometry"), LARGE)
def test_many_tiles_far_from_zero_on_any_number_of_threads(backend, shape, kernel, geometry):
    tensors = sample(shape, kernel, geometry, mean=100)
    assert table.choose(*tensors[:3], geometry).text == "depthwise kernel"
    with using_threads(1):
        found = with_gradients(by_kernel, tensors, geometry)
    assert_accurate(found, in_float64(tensors, geometry))
    with using_threads(5):
        assert all(map(torch.equal, found, with_gradients(by_kernel, tensors, geometry)))


@on_each_isa
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("stride", "transposed"), [(1, False), (2, False), (2, True)])
def test_nan_and_infinity_reach_the_voxels_that_they_do_in_torch(backend, value, stride, transposed):
    shape, kernel, geometry = layer((1, 5, 6, 7, 10), 3, stride, transposed)
    tensors = sample(shape, kernel, geometry)
    tensors[0][0, 1, 2, 3, 0] = tensors[0][0, 2, 2, 3, -1] = tensors[3][0, 3, 1, 1, 1] = value
    for ours, exact in zip(with_gradients(by_kernel, tensors, geometry), in_float64(tensors, geometry), strict=True):
        torch.testing.assert_close(ours, exact.float(), equal_nan=True, rtol=1e-4, atol=1e-4)


@on_the_best_isa
@pytest.mark.parametrize("spoilt", [0, 1, 3], ids=["input", "weight", "upstream"])
@pytest.mark.parametrize("shape", [(2, 8, 9, 10), (2, 8, 5, 9, 10)])
@pytest.mark.parametrize(("stride", "transposed"), [(1, False), (2, False), (2, True)])
def test_an_infinity_that_meets_the_padding_reaches_what_it_does_in_torch(backend, spoilt, shape, stride, transposed):
    shape, kernel, geometry = layer(shape, 3, stride, transposed)
    tensors = sample(shape, kernel, geometry)
    tensors[spoilt].view(-1)[0] = torch.inf
    expected = with_gradients(reference.forward, tensors, geometry)
    torch.testing.assert_close(
        with_gradients(by_kernel, tensors, geometry), expected, equal_nan=True, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("channels", "weight", "options", "reason"),
    [
        (8, (16, 1, 3, 3), {}, "single channel"),
        (8, (8, 1, 9, 9), {}, "unusually large"),
        (8, (8, 1, 3, 3), {"dilation": (2, 2)}, "dilated"),
        (3, (3, 1, 3, 3), {}, "few channels"),
        (8, (8, 2, 3, 3), {}, "fits it"),
    ],
)
def test_other_grouped_layers_are_left_to_torch(calls, channels, weight, options, reason):
    shape, _, geometry = layer((1, channels, 200, 200), 3)
    kernels, text, _ = table.choose(torch.empty(shape), torch.empty(weight), None, geometry._replace(**options))
    assert not kernels
    assert reason in text
