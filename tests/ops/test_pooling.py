"""Pooling and upsampling inside a network equal torch's."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fastcore._ops import pooling
from fastcore._targets.torch.networks import pooling as target
from fastcore.nn import accelerate, explain
from tests.faults.case import FaultCase
from tests.faults.memory import on_each_isa, on_the_best_isa
from tests.ops.test_groups_and_layouts import channels_last
from tests.support import using_threads

HALVE = pooling.Window((2, 2), (2, 2), (0, 0), (1, 1), False)


def both_ops(input):
    averaged = pooling.resample(input, pooling.averaging_axes(input.shape[2:], HALVE, True, None))
    return [averaged, pooling.max_pool(input, HALVE, False)[0]]


FAULT_CASE = FaultCase(lambda n: [torch.randn(2, 5, 6, n + 2)], both_ops, large=2000)


@pytest.fixture(autouse=True)
def small_inputs_are_taken():
    with mock.patch.object(target, "MIN_ELEMENTS", 1):
        yield


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, input):
        return self.function(input)


def accelerated(function):
    return accelerate(Calling(function))


def with_gradient(function, input):
    leaf = input.detach().requires_grad_()
    result = function(leaf)
    output, *indices = result if isinstance(result, tuple) else [result]
    upstream = torch.arange(output.numel()).view(output.shape).cos().to(output)
    return [output.detach(), *torch.autograd.grad(output, leaf, upstream), *indices]


def assert_accurate(function, input):
    for ours, exact in zip(
        *map(with_gradient, [accelerated(function), function], [input, input.double()]), strict=True
    ):
        assert ours.shape == exact.shape
        assert ours.is_contiguous()
        assert (ours - exact).norm() <= 5e-6 * exact.norm()


@st.composite
def images(draw):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    size = [draw(st.integers(4, 9)) for _ in range(draw(st.integers(1, 2)))]
    return torch.randn(draw(st.integers(1, 2)), draw(st.sampled_from([4, 7, 17])), *size, draw(st.integers(4, 35)))


def draw_window(data, axes):
    kernel = [data.draw(st.integers(1, 4)) for _ in range(axes)]
    stride = data.draw(st.sampled_from([None, [data.draw(st.integers(1, size)) for size in kernel]]))
    padding = [data.draw(st.integers(0, size // 2)) for size in kernel]
    return {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": data.draw(st.booleans())}


@on_each_isa
@settings(max_examples=50)
@given(input=images(), data=st.data())
def test_max_pooling_has_torchs_ties_nans_and_indices(backend, input, data):
    axes, indices = input.dim() - 2, data.draw(st.booleans())
    values = torch.tensor([-torch.inf] * 9 + [-1, -0.0, 0, 2, 2, torch.inf, torch.nan])
    input = values[torch.randint(len(values), input.shape)]
    pool = functools.partial(getattr(F, f"max_pool{axes}d"), **draw_window(data, axes), return_indices=indices)
    found = with_gradient(accelerated(pool), input), accelerated(pool)(input)
    assert backend.ran() == ["max_pool"] * 2
    assert_close(found, (with_gradient(pool, input), pool(input)), rtol=0, atol=0, equal_nan=True)


@on_each_isa
@settings(max_examples=50)
@given(input=images(), data=st.data(), counts=st.booleans(), divisor=st.sampled_from([None, None, 3, -2]))
def test_average_pooling_equals_torchs_in_float64(backend, input, data, counts, divisor):
    options = draw_window(data, input.dim() - 2) | {"count_include_pad": counts, "divisor_override": divisor}
    assert_accurate(functools.partial(getattr(F, f"avg_pool{input.dim() - 2}d"), **options), input + 50)
    assert backend.ran() == ["resample"] * 2


@on_each_isa
@settings(max_examples=60)
@given(input=images(), data=st.data(), mode=st.sampled_from(["nearest", "nearest-exact", "linear", "linear"]))
def test_upsampling_equals_torchs_in_float64(backend, input, data, mode):
    choices, options = [2, 3, 7, 1], {"mode": mode}
    if mode == "linear":
        choices = [2, 1.5, 2.3, 1.01, 1]
        options = {"mode": "bilinear" if input.dim() == 4 else "trilinear", "align_corners": data.draw(st.booleans())}
    factors = [*(data.draw(st.sampled_from(choices)) for _ in input.shape[3:]), data.draw(st.sampled_from(choices[:3]))]
    size = [int(n * factor) for n, factor in zip(input.shape[2:], factors, strict=True)]
    options |= data.draw(st.sampled_from([{"size": size}, {"scale_factor": factors}]))
    assert_accurate(functools.partial(F.interpolate, **options), input)
    assert backend.ran() == ["resample"] * 2


LAYERS = [
    nn.MaxPool3d(3, 2, 1),
    nn.AvgPool3d(2),
    nn.Upsample(scale_factor=2),
    nn.Upsample(scale_factor=(1, 2, 2), mode="trilinear"),
    nn.Upsample(scale_factor=2, mode="trilinear", align_corners=True),
]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=str)


@on_the_best_isa
@each_layer
def test_many_tiles_on_any_number_of_threads(backend, layer):
    input = torch.randn(1, 5, 13, 30, 41)
    assert_accurate(layer, input)
    input[0, 1, 3, 0, 7], input[0, 2, 6, 9, 40] = torch.nan, torch.inf
    with using_threads(1):
        found = with_gradient(accelerated(layer), input)
    with using_threads(5):
        assert_close(with_gradient(accelerated(layer), input), found, rtol=0, atol=0, equal_nan=True)
    assert_close(found, with_gradient(layer, input), rtol=1e-4, atol=1e-4, equal_nan=True)


@each_layer
def test_double_backward_batched_gradients_and_checkpoints(calls, layer):
    def gradients(function):
        leaf = input.clone().requires_grad_()
        output = function(leaf)
        batched = torch.autograd.grad(output, leaf, torch.stack([output, -output]), True, is_grads_batched=True)
        (first,) = torch.autograd.grad(output.square().sum(), leaf, create_graph=True)
        return batched, torch.autograd.grad(first.square().sum(), leaf)

    input = torch.randn(1, 4, 4, 6, 6)
    assert_close(gradients(accelerated(layer)), gradients(layer), rtol=1e-4, atol=1e-4)
    assert calls
    # The backward pass recomputes it by torch's op.
    saving = functools.partial(checkpoint, lambda x: layer(x.sin()).square(), use_reentrant=False)
    assert_close(with_gradient(accelerated(saving), input), with_gradient(saving, input))


@on_each_isa
@pytest.mark.parametrize("shape", [(1, 5, 6, 7), (2, 19, 4, 9), (2, 8, 3, 4, 5)])
@pytest.mark.parametrize("is_linear", [False, True])
def test_a_channels_last_upsampling_whose_gradient_is_some_channels_of_another(backend, shape, is_linear):
    def function(input):
        mode = {4: "bilinear", 5: "trilinear"}[len(shape)] if is_linear else "nearest"
        larger = F.interpolate(input, scale_factor=2, mode=mode)
        strides.append(larger.stride())
        return torch.cat([larger.detach(), larger], 1).movedim(1, -1)

    input, strides = torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1), []
    assert_close(with_gradient(accelerated(function), input), with_gradient(function, input), check_stride=True)
    assert backend.ran() == ["resample"] * 2 * (is_linear or len(shape) == 4)
    assert strides[0] == strides[1]


GRADIENTS = {
    "contiguous": torch.Tensor.contiguous,
    "channels-last": channels_last,
    "some channels": lambda gradient: channels_last(torch.cat([gradient] * 2, 1))[:, : gradient.shape[1]],
    "every other channel": lambda gradient: channels_last(torch.cat([gradient] * 2, 1))[:, ::2],
    "one for all channels": lambda gradient: channels_last(gradient)[:, :1].expand_as(gradient),
    "one for all samples": lambda gradient: channels_last(gradient)[:1].expand_as(gradient),
    "turned": lambda gradient: channels_last(gradient).mT,
}


@pytest.mark.parametrize("gradient", GRADIENTS)
@pytest.mark.parametrize("lay", [torch.clone, channels_last])
@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "average"])
def test_a_gradient_has_torchs_layout(calls, mode, axes, lay, gradient):
    mode = {2: "bilinear", 3: "trilinear"}[axes] if mode == "linear" else mode
    layer = getattr(nn, f"AvgPool{axes}d")(2) if mode == "average" else nn.Upsample(scale_factor=2, mode=mode)
    input = lay(torch.randn(2, 5, *[4] * axes)).requires_grad_()
    upstream = GRADIENTS[gradient](torch.randn(layer(input).shape))
    found, expected = (torch.autograd.grad(each(input), input, upstream) for each in (accelerated(layer), layer))
    assert_close(found, expected, check_stride=True)
    assert calls or lay is channels_last


@pytest.mark.parametrize(
    ("layer", "lay", "reason"),
    [
        (nn.MaxPool2d(2), torch.Tensor.double, "float32"),
        (nn.MaxPool2d(2), lambda x: x.contiguous(memory_format=torch.channels_last), "contiguous"),
        (nn.Upsample(scale_factor=2), lambda x: x.contiguous(memory_format=torch.channels_last), "contiguous"),
        (nn.MaxPool2d(2), lambda x: x[0], "batch"),
        (nn.MaxPool2d(2, dilation=2), torch.clone, "unusual"),
        (nn.AvgPool2d(2), lambda x: x[:1, :2], "few channels"),
        (nn.Upsample(scale_factor=1.5), torch.clone, "unusual"),
        (nn.Upsample(scale_factor=0.5, mode="bilinear"), torch.clone, "unusual"),
    ],
)
def test_what_is_left_to_torch(calls, layer, lay, reason):
    model, input = accelerate(nn.Sequential(layer)), lay(torch.randn(2, 4, 10, 12))
    assert_close(model(input), layer(input), rtol=0, atol=0, check_stride=True)
    assert not calls
    assert reason in explain(model, input).layers[0].reason


@pytest.mark.parametrize("layer", [nn.MaxPool2d(2, padding=2), nn.MaxPool2d(11), nn.AvgPool2d(2, divisor_override=0)])
def test_wrong_options_raise_torchs_error(layer):
    with pytest.raises(RuntimeError, match=r"pad should be|too small|divisor must"):
        accelerated(layer)(torch.randn(2, 4, 10, 12))
