"""A convolution that applies the norm before it as it reads, so that the norm's output is never stored."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastcore._ops.convolution import products, winograd
from fastcore._targets.torch.networks import convolution
from tests.nn.networks import accelerated_copy, assert_same, results, saved_bytes
from tests.nn.test_networks import errors
from tests.ops.test_convolution import needs_avx2

pytestmark = needs_avx2

CHANNELS = 64
SHAPE = 2, CHANNELS, 12, 13
NORMS = {
    "batch": lambda: nn.BatchNorm2d(CHANNELS),
    "instance": lambda: nn.InstanceNorm2d(CHANNELS, affine=True),
    "group": lambda: nn.GroupNorm(4, CHANNELS),
}
ACTIVATIONS = [nn.Identity, nn.ReLU, nn.LeakyReLU, lambda: nn.PReLU(CHANNELS)]
# The options of each layer, and the kernel that takes the norm.
LAYERS = {
    "3x3": ({"kernel_size": 3, "padding": 1}, winograd),
    "unpadded": ({"kernel_size": 3}, winograd),
    "halving": ({"kernel_size": 3, "stride": 2, "padding": 1}, winograd),
    "pointwise": ({"kernel_size": 1}, products),
    "depthwise": ({"kernel_size": 3, "groups": CHANNELS}, None),
    "reflecting": ({"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}, None),
}


def block(layer="3x3", norm="batch", activation=nn.ReLU):
    model = nn.Sequential(NORMS[norm](), activation(), nn.Conv2d(CHANNELS, CHANNELS, **LAYERS[layer][0]))
    nn.init.uniform_(model[0].weight, 0.5, 2), nn.init.uniform_(model[0].bias, -0.5, 0.5)
    return model


@pytest.fixture
def takers(monkeypatch):
    """The kernels that were given a norm."""
    kernels, real = [], convolution.convolve_normalized
    monkeypatch.setattr(convolution, "convolve_normalized", lambda *args: kernels.append(args[-1][0]) or real(*args))
    return kernels


@pytest.mark.parametrize("layer", LAYERS)
@settings(max_examples=8)
@given(
    norm=st.sampled_from(list(NORMS)),
    activation=st.sampled_from(ACTIVATIONS),
    training=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_it_equals_stock_in_float64(takers, layer, norm, activation, training, seed):
    torch.manual_seed(seed)
    stock, input = block(layer, norm, activation).train(training), torch.randn(SHAPE)
    takers.clear()
    ours, wide = accelerated_copy(stock), copy.deepcopy(stock).double()
    found, exact = results(ours, input), results(wide, input.double())
    with torch.no_grad():
        predicted, right = ours(input), wide(input.double())
    kernel = LAYERS[layer][1]
    assert takers == [kernel] * 2 * (kernel is winograd or (kernel is products and norm == "batch"))
    assert max(errors(found, exact)) < 5e-6
    assert (predicted - right).norm() < 5e-6 * right.norm()


def twice(model, input):
    output = model(input)
    output.mean().backward(retain_graph=True)
    return output


USES = {
    "penalty": lambda model, x: torch.autograd.grad(model(x).square().mean(), x, create_graph=True)[0].square(),
    "two backward passes": twice,
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "frozen convolution": lambda model, x: model[2].requires_grad_(False) and model(x),
    "frozen norm": lambda model, x: model[0].requires_grad_(False) and model(x.detach()) + x.mean(),
    "a gradient at one voxel": lambda model, x: model(x)[0, :, 5, 5],
    "channels-last": lambda model, x: model(x.contiguous(memory_format=torch.channels_last)),
    "the first channels": lambda model, x: model(torch.cat([x, x], 1)[:, :CHANNELS]),
}


@pytest.mark.parametrize("layer", ["3x3", "pointwise"])
@pytest.mark.parametrize("use", USES)
def test_other_uses(layer, use):
    stock, input = block(layer), torch.randn(SHAPE)
    assert_same(*(results(m, input, lambda x, m=m: USES[use](m, x)) for m in (accelerated_copy(stock), stock)))


@pytest.mark.parametrize("hooked", [1, 2])
def test_a_hook_sees_the_norms_output(takers, hooked):
    stock, input, seen = block(), torch.randn(SHAPE), []
    stock[hooked].register_forward_hook(lambda _, inputs, output: seen.append(inputs[0].clone()))
    assert_same(results(accelerated_copy(stock), input), results(stock, input))
    assert_same(*seen)
    assert takers == []


@pytest.mark.parametrize("layer", ["3x3", "halving", "pointwise"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_reaches_the_voxels_that_it_reaches_in_torch(takers, layer, value):
    stock, input = block(layer).eval(), torch.randn(SHAPE)
    input[1, 3, 5, 6] = value
    torch.testing.assert_close(accelerated_copy(stock)(input), stock(input), equal_nan=True)
    assert takers == [LAYERS[layer][1]]


@pytest.mark.parametrize("layer", ["3x3", "depthwise"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.PReLU])
def test_offloading_hooks_get_real_tensors_and_unpack_each_once(layer, activation):
    stock, input = block(layer, activation=activation), torch.randn(SHAPE)

    def offloaded(model, input):
        pack = lambda tensor: [tensor.detach().flatten().view(torch.uint8).view(tensor.dtype).view(tensor.shape)]  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(pack, list.pop):
            return model(input)

    assert_same(*(results(m, input, lambda x, m=m: offloaded(m, x)) for m in (accelerated_copy(stock), stock)))


def test_a_slope_that_is_edited_before_the_backward_pass(takers):
    stock, input = block(activation=nn.PReLU), torch.randn(SHAPE)
    ours = accelerated_copy(stock)
    for model in (ours, stock):
        output = model(input)
        model[1].weight.data.mul_(2)
        output.mean().backward()  # whose gradient is not centred, so the norm's output is computed again
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in (ours, stock)))
    assert takers == [winograd]


def test_a_padding_of_floats_gives_torchs_error():
    model = accelerated_copy(block())
    model(input := torch.randn(SHAPE))
    model[2].padding = 1.0, 1.0
    with pytest.raises(TypeError, match="conv2d"):
        model(input)


def test_the_norms_output_is_not_saved(takers):
    input = torch.randn(SHAPE, requires_grad=True)
    assert saved_bytes(accelerated_copy(block(activation=nn.PReLU)), input) < 1.1 * input.nbytes
    assert takers == [winograd]
