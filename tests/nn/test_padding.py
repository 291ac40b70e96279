"""A depthwise convolution takes the zeros of a padding layer before it as its own."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastcore._ops.convolution import depthwise
from tests.nn.networks import accelerated_copy, assert_same, mobile_blocks, results
from tests.nn.test_networks import errors
from tests.nn.test_prologue import USES

CHANNELS = 9
SHAPE = 2, CHANNELS, 10, 13


@pytest.fixture
def padded(calls, monkeypatch):
    """For each output that the kernel has computed, whether it took another layer's padding."""
    answers, real = [], depthwise.forward
    monkeypatch.setattr(
        depthwise, "forward", lambda *args, **norm: answers.append(bool(args[-1].end_padding)) or real(*args, **norm)
    )
    return answers


def block(padding=None, **options):
    layer = nn.Conv2d(CHANNELS, CHANNELS, 3, **{"groups": CHANNELS} | options)
    return nn.Sequential(nn.BatchNorm2d(CHANNELS), padding or nn.ZeroPad2d((0, 1, 2, 1)), layer)


@settings(max_examples=30)
@given(axes=st.integers(2, 3), taps=st.sampled_from([2, 3, 5]), stride=st.integers(1, 2), data=st.data())
def test_it_equals_stock_in_float64(padded, axes, taps, stride, data):
    widths = data.draw(st.tuples(*[st.integers(0, taps - 1)] * 2 * axes))
    stock = nn.Sequential(
        getattr(nn, f"Conv{axes}d")(CHANNELS, CHANNELS, 1),
        getattr(nn, f"ConstantPad{axes}d")(widths, 0.0),
        getattr(nn, f"Conv{axes}d")(CHANNELS, CHANNELS, taps, stride, groups=CHANNELS),
    )
    input = torch.randn(2, CHANNELS, *(6, 9, 11)[-axes:])
    padded.clear()
    found, exact = results(accelerated_copy(stock), input), results(copy.deepcopy(stock).double(), input.double())
    assert padded == [True]
    assert max(errors(found, exact)) < 5e-6


@pytest.mark.parametrize(
    "make",
    [
        lambda: block(nn.ConstantPad2d(1, 0.5)),
        lambda: block(nn.ZeroPad2d((-1, 1, 1, 1))),
        lambda: block(nn.ZeroPad2d(3)),
        lambda: block(nn.ZeroPad2d([1, 1])),
        lambda: block(nn.ReflectionPad2d(1)),
        lambda: block(padding=None, groups=3),
        lambda: block(dilation=2),
        lambda: block().append(nn.ZeroPad2d(1)),
        lambda: nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS)),
        lambda: nn.Sequential(nn.ZeroPad2d(1), nn.ConvTranspose2d(CHANNELS, CHANNELS, 3, groups=CHANNELS)),
        lambda: block().to(memory_format=torch.channels_last),
    ],
)
def test_other_paddings_and_layers(padded, make):
    stock, input = make(), torch.randn(SHAPE)
    found, expected = results(accelerated_copy(stock), input), results(stock, input)
    assert_same(found, expected)
    assert found["output"].stride() == expected["output"].stride()
    assert any(padded) == (len(stock) == 4)


@pytest.mark.parametrize("use", USES)
def test_other_uses(use):
    stock, input = block(stride=2 - ("voxel" in use)), torch.randn(SHAPE)
    uses = USES | {"the first channels": lambda model, x: model(torch.cat([x, x], 1)[:, :CHANNELS])}
    assert_same(*(results(m, input, lambda x, m=m: uses[use](m, x)) for m in (accelerated_copy(stock), stock)))


def test_an_infinite_weight_meets_the_zeros(padded):
    stock, input = block(), torch.randn(SHAPE)
    stock[2].weight.data[1, 0, 0, 0] = math.inf
    torch.testing.assert_close(accelerated_copy(stock)(input), stock(input), equal_nan=True)
    assert padded == [True]


def test_efficientnets_blocks_take_their_padding(padded):
    model, input = accelerated_copy(mobile_blocks()), torch.randn(4, 4, 18, 20)
    model(input)
    with torch.no_grad():
        model(input)
    assert padded == [False, True, True] + [True] * 3


def test_a_hook_sees_the_padded_input(padded):
    model, seen = accelerated_copy(block()), []
    model[2].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    model(torch.randn(SHAPE))
    assert (seen, padded) == ([(2, CHANNELS, 13, 14)], [False])
