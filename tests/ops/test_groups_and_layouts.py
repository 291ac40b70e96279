"""Grouped and channels-last convolutions equal torch in float64, in each kernel that takes them."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fastcore._ops import select
from fastcore._ops.convolution import convolve, cpu, depthwise, products, reference, table, winograd
from fastcore._ops.convolution.spec import Geometry
from tests.faults.memory import on_each_isa, on_the_best_isa
from tests.ops import test_convolution, test_depthwise, test_product, test_winograd
from tests.ops.test_convolution import DOWN, SAME, in_float64, needs_avx2, with_gradients
from tests.ops.test_winograd import BOUND, PICTURE, by_winograd, errors, trusted  # noqa: F401
from tests.support import using_threads

pytestmark = pytest.mark.skipif(not select.extension(), reason="it has only the C++ backend")


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def among_others(tensor, lay):
    """The last channels of a wider tensor, whose others must not be read."""
    return lay(torch.cat([torch.full_like(tensor[:, :1], torch.nan), tensor], 1))[:, 1:]


LAYOUTS = st.sampled_from(
    [
        torch.Tensor.contiguous,
        channels_last,
        lambda tensor: among_others(tensor, torch.Tensor.contiguous),
        lambda tensor: among_others(tensor, channels_last),
    ]
)
EACH_LAID_OUT = st.tuples(LAYOUTS, LAYOUTS, LAYOUTS)


def sample(shape, outputs, kernel, geometry):
    """The input's and the output's channels are those of one group."""
    groups, (samples, inputs, *size) = geometry.groups, shape
    first, second = (inputs, outputs) if geometry.transposed else (outputs, inputs)
    input, weight = torch.randn(samples, inputs * groups, *size), torch.randn(first * groups, second, *kernel)
    return input, weight, torch.randn(outputs * groups), torch.randn(geometry.output_shape(input.shape, weight.shape))


def laid_out(tensors, layouts):
    input, weight, bias, upstream = tensors
    return layouts[0](input), layouts[1](weight), bias, layouts[2](upstream)


def by(*kernels):
    return lambda *arguments: convolve(*arguments, kernels)


def assert_equals_float64(function, tensors, layouts, geometry):
    found = with_gradients(function, laid_out(tensors, layouts), geometry)
    assert max(errors(found, in_float64(tensors, geometry))[:3]) < BOUND
    assert_close(found[3], tensors[3].transpose(0, 1).flatten(1).sum(1), rtol=1e-4, atol=1e-3)
    assert (found[0].movedim(1, -1) if geometry.is_channels_last else found[0]).is_contiguous()


@on_each_isa
@settings(max_examples=50)
@given(
    layer=test_winograd.layers().map(lambda layer: layer[:4]) | test_winograd.strided_layers(),
    groups=st.sampled_from([1, 1, 2, 3, 8]),
    is_channels_last=st.booleans(),
    layouts=EACH_LAID_OUT,
    seed=st.integers(0, 2**31),
)
def test_winograd(backend, monkeypatch, trusted, layer, groups, is_channels_last, layouts, seed):  # noqa: F811
    torch.manual_seed(seed)
    assume(groups == 1 or layer[0][1] * layer[1] < 400)
    # A few values may not seem so.
    monkeypatch.setattr(select.extension(), "is_dense_and_centred", lambda *_: (True, True))
    monkeypatch.setattr(select.extension(), "looks_learned", lambda weight: True)
    geometry = layer[3]._replace(groups=groups, is_channels_last=is_channels_last)
    trusted.clear()
    assert_equals_float64(by(winograd, winograd, winograd, cpu), sample(*layer[:3], geometry), layouts, geometry)
    assert trusted == [True] * 3


@on_each_isa
@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("lay", [torch.Tensor.contiguous, channels_last], ids=["planar", "channels-last"])
def test_winograd_takes_out_each_channels_mean(backend, trusted, groups, lay):  # noqa: F811
    geometry = SAME._replace(groups=groups)
    input, *others = sample((2, 19, 12, 13, 14), 10, (3, 3, 3), geometry)
    tensors = input + 100 * torch.randn(19 * groups, 1, 1, 1), *others
    assert_equals_float64(by(winograd, winograd, winograd, cpu), tensors, [lay] * 3, geometry)
    assert trusted == [True] * 3


@on_each_isa
@settings(max_examples=40)
@given(
    layer=test_convolution.layers() | test_convolution.winograd_layers(),
    groups=st.sampled_from([2, 3, 8]),
    layouts=EACH_LAID_OUT,
    seed=st.integers(0, 2**31),
)
def test_the_direct_kernel(backend, layer, groups, layouts, seed):
    torch.manual_seed(seed)
    assume(layer[0][1] * layer[1] < 300)
    geometry = layer[3]._replace(groups=groups)
    tensors = sample(*layer[:3], geometry)
    found = with_gradients(by(*[cpu] * 4), laid_out(tensors, layouts), geometry)
    test_convolution.assert_near(found, in_float64(tensors, geometry))


@on_each_isa
@settings(max_examples=30)
@given(layer=test_depthwise.layers(), is_channels_last=st.booleans(), layouts=EACH_LAID_OUT, seed=st.integers(0, 99))
def test_the_depthwise_kernel(backend, layer, is_channels_last, layouts, seed):
    torch.manual_seed(seed)
    geometry = layer[2]._replace(is_channels_last=is_channels_last)
    assert_equals_float64(by(*[depthwise] * 4), test_depthwise.sample(*layer), layouts, geometry)


@on_each_isa
@settings(max_examples=30)
@given(layer=test_product.layers(), layouts=EACH_LAID_OUT, seed=st.integers(0, 99))
def test_products(backend, layer, layouts, seed):
    torch.manual_seed(seed)
    tensors = sample(*layer)
    found = with_gradients(by(*[products] * 4), laid_out(tensors, layouts), layer[3])
    test_convolution.assert_near(found, in_float64(tensors, layer[3]))


@on_the_best_isa
@pytest.mark.parametrize("kernel", [winograd, cpu])
@pytest.mark.parametrize("groups", [3, 8])
def test_groups_have_the_same_bits_on_any_threads_and_keep_a_nan_to_themselves(backend, kernel, groups):
    geometry = SAME._replace(groups=groups, padding=(0, 0, 0))
    tensors, function, results = sample((2, 8, 9, 10, 11), 12, (3, 3, 3), geometry), by(*[kernel] * 3, cpu), []
    for count in (1, 3, 5):
        with using_threads(count):
            results.append(with_gradients(function, tensors, geometry))
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    tensors[0][1, 9, 4, 4, 4] = torch.nan
    found, exact = with_gradients(function, tensors, geometry), in_float64(tensors, geometry)
    assert_close([each.isnan() for each in found], [each.isnan() for each in exact])


@on_the_best_isa
@pytest.mark.parametrize("groups", [1, 4])
def test_an_infinite_gradient_meets_the_padding_as_in_torch(backend, groups):
    geometry = PICTURE._replace(groups=groups)
    tensors = sample((2, 16, 24, 24), 16, (3, 3), geometry)
    tensors[3][0, 0, 0, 0] = torch.inf
    found, expected = (with_gradients(each, tensors, geometry)[2] for each in (by(*[cpu] * 4), reference.forward))
    assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-3)


@needs_avx2
@pytest.mark.parametrize(
    ("shape", "outputs", "taps", "geometry", "lay", "kernels"),
    [
        ((4, 4, 40, 40), 4, 3, PICTURE._replace(groups=32), torch.clone, [cpu] * 4),
        ((1, 8, 12, 12, 12), 8, 3, DOWN._replace(groups=32), torch.clone, [cpu] * 4),
        ((4, 64, 28, 28), 64, 3, PICTURE._replace(groups=2), torch.clone, [*[winograd] * 3, cpu]),
        ((4, 64, 28, 28), 64, 3, PICTURE._replace(dilation=(2,)), torch.clone, [*[winograd] * 3, cpu]),
        ((4, 64, 28, 28), 64, 3, PICTURE, channels_last, [*[winograd] * 3, cpu]),
        (
            (4, 64, 28, 28),
            64,
            1,
            Geometry((1, 1), (0, 0), False, (0, 0)),
            channels_last,
            [reference] * 2 + [products, cpu],
        ),
        ((4, 1, 28, 28), 1, 7, PICTURE._replace(groups=64), channels_last, [reference] * 2 + [depthwise] * 2),
        ((4, 3, 128, 128), 16, 3, PICTURE, channels_last, []),
    ],
)
def test_the_table(shape, outputs, taps, geometry, lay, kernels):
    input, weight, bias, _ = sample(shape, outputs, (taps,) * (len(shape) - 2), geometry)
    assert list(table.choose(lay(input), weight, bias, geometry).kernels) == kernels
