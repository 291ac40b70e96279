"""In prediction, a pointwise or depthwise convolution applies the batch norm after it as it writes."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor
from torch import nn
from torch.testing import assert_close

from fastcore._ops import select
from fastcore._ops.norm.spec import FoldedNorm
from fastcore.nn import explain
from tests.faults.memory import on_each_isa
from tests.nn.networks import accelerated_copy, assert_same, mobile_blocks, norms_run, results
from tests.nn.test_activations import HARD, SMOOTH
from tests.ops.test_convolution import needs_avx2
from tests.support import using_threads

pytestmark = needs_avx2

CHANNELS = 19
SHAPE = 2, CHANNELS, 10, 13
LAYERS = {
    "pointwise": {"kernel_size": 1},
    "strided pointwise": {"kernel_size": 1, "stride": 2},
    "patches": {"kernel_size": 3, "stride": 3},
    "depthwise": {"kernel_size": 3, "padding": 1, "groups": CHANNELS},
    "strided depthwise": {"kernel_size": 5, "stride": 2, "groups": CHANNELS},
}
ACTIVATIONS = [nn.Identity(), nn.ReLU(True), nn.LeakyReLU(0.2), nn.PReLU(), nn.PReLU(CHANNELS), *SMOOTH, *HARD]


@pytest.fixture
def folded(monkeypatch):
    """The norms that a kernel was given."""
    norms = []
    for name in ("multiply", "depthwise_convolve"):

        def spy(*args, real=getattr(select.extension(), name), **kwargs):  # noqa: B008
            norms.extend(each for each in args if isinstance(each, FoldedNorm))
            return real(*args, **kwargs)

        monkeypatch.setattr(select.extension(), name, spy)
    return norms


def trained(model):
    for tensor in (each for each in model.state_dict().values() if each.dim() == 1):
        nn.init.uniform_(tensor, 0.2, 2)
    return model.eval()


def block(layer="pointwise", activation=None, axes=2, bias=True, **options):
    convolution = getattr(nn, f"Conv{axes}d")(CHANNELS, CHANNELS, bias=bias, **LAYERS[layer])
    norm = getattr(nn, f"BatchNorm{axes}d")(CHANNELS, **options)
    return trained(nn.Sequential(convolution, norm, copy.deepcopy(activation or nn.ReLU())))


@torch.no_grad()
def predictions(stock, input):
    return accelerated_copy(stock)(input), stock(input)


@torch.no_grad()
def error(model, stock, input):
    exact = copy.deepcopy(stock).double()(input.double())
    return (model(input) - exact).norm() / exact.norm()


@on_each_isa
@settings(max_examples=60)
@given(
    layer=st.sampled_from(list(LAYERS)),
    activation=st.sampled_from(ACTIVATIONS),
    size=st.sampled_from([(5, 5), (10, 13), (32, 24), (6, 5, 9)]),
    options=st.fixed_dictionaries({"bias": st.booleans(), "affine": st.booleans(), "eps": st.sampled_from([1e-5, 1])}),
    seed=st.integers(0, 2**31),
)
def test_it_equals_stock_in_float64(backend, folded, layer, activation, size, options, seed):
    torch.manual_seed(seed)
    stock, input = block(layer, activation, len(size), **options), torch.randn(3, CHANNELS, *size) * 5
    folded.clear()
    assert error(accelerated_copy(stock), stock, input) < 5e-6
    assert len(folded) == ("depthwise" in layer or select.extension().isa() in ("avx2", "avx512"))


@pytest.mark.parametrize(("inputs", "outputs", "size"), [(2100, 20, 3), (16, 900, 20)], ids=["split sums", "tall"])
def test_a_large_product_has_the_same_bits_on_any_threads(folded, inputs, outputs, size):
    stock = trained(nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs), nn.PReLU(outputs)))
    input, found = torch.randn(2, inputs, size, size), []
    for count in (1, 5):
        with using_threads(count):
            found.append(predictions(stock, input)[0])
    assert len(folded) == 2
    assert torch.equal(*found)
    assert error(accelerated_copy(stock), stock, input) < 5e-6


@pytest.mark.parametrize("layer", ["pointwise", "strided depthwise"])
def test_a_mean_far_from_zero(folded, layer):
    stock, input = block(layer, momentum=1.0), torch.randn(SHAPE) + 1000
    stock.train()(input)
    assert error(accelerated_copy(stock.eval()), stock, input) < 3 * error(stock, stock, input)
    assert len(folded) == 1


@pytest.mark.parametrize("layer", ["pointwise", "depthwise"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_edit_is_missed(folded, layer, mode):
    stock, input = block(layer, nn.PReLU(CHANNELS)), torch.randn(SHAPE)
    ours = accelerated_copy(stock)
    for pair in zip(ours.state_dict().values(), stock.state_dict().values(), strict=True):
        for tensor in pair:
            tensor.data.mul_(3)
        with mode():
            assert_close(ours(input), stock(input), rtol=1e-4, atol=1e-4, check_stride=True)
    assert len(folded) == len(stock.state_dict())


@pytest.mark.parametrize("layer", ["pointwise", "depthwise"])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU6(), nn.Hardswish(), nn.SiLU()], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("place", ["input", "weight"])
def test_what_is_not_finite_reaches_the_voxels_that_it_reaches_in_torch(folded, layer, activation, value, place):
    stock, input = block(layer, activation), torch.randn(SHAPE)
    (input if place == "input" else stock[0].weight.data)[1, 0, 0, 0] = value
    assert_close(*predictions(stock, input), equal_nan=True)
    assert len(folded) == 1


CHANGES = {
    "training": lambda model: model[1].train(),
    "no running statistics": lambda model: model.__setitem__(1, nn.BatchNorm2d(CHANNELS, track_running_stats=False)),
    "a hook on the convolution": lambda model: model[0].register_forward_hook(lambda *args: args[-1] + 1),
    "a hook on the norm": lambda model: model[1].register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
    "channels-last": lambda model: model.to(memory_format=torch.channels_last),
    "transposed": lambda model: model.__setitem__(0, nn.ConvTranspose2d(CHANNELS, CHANNELS, 3, groups=CHANNELS)),
    "a strided mean": lambda model: setattr(model[1], "running_mean", torch.randn(CHANNELS, 2)[:, 0]),
    "instance norm": lambda model: model.__setitem__(1, nn.InstanceNorm2d(CHANNELS).eval()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_layers_run_one_by_one(folded, change):
    stock, input = block("patches"), torch.randn(SHAPE)
    CHANGES[change](stock)
    ours = accelerated_copy(stock)
    with torch.no_grad():
        assert_close([ours(input), *ours.buffers()], [stock(input), *stock.buffers()], rtol=1e-4, atol=1e-4)
    assert folded == []


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(5), nn.BatchNorm3d(CHANNELS)], ids=str)
def test_a_norm_that_does_not_fit_gives_torchs_error(norm):
    stock, input = block(), torch.randn(SHAPE)
    stock[1] = norm.eval()
    with torch.no_grad(), pytest.raises((RuntimeError, ValueError)) as expected:
        stock(input)
    with torch.no_grad(), pytest.raises(expected.type) as found:
        accelerated_copy(stock)(input)
    assert str(found.value) == str(expected.value)


def test_with_gradients_nothing_is_folded(folded):
    stock, input = block(), torch.randn(SHAPE)
    assert_same(results(accelerated_copy(stock), input), results(stock, input))
    assert folded == []


def test_a_layer_takes_the_norms_on_both_sides(calls, folded):
    stock, input = trained(nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.ReLU(), *block())), torch.randn(SHAPE)
    before = input.clone()
    assert_close(*predictions(stock, input))
    assert (norms_run(calls), len(folded)) == (1, 1)
    assert torch.equal(input, before)


def test_efficientnets_blocks_on_a_metatensor(folded):
    found, expected = predictions(trained(mobile_blocks()), MetaTensor(torch.randn(4, 4, 18, 20), meta={"name": "a"}))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert (found.meta["name"], len(folded)) == ("a", 3)


def test_explain_says_so():
    with torch.no_grad():
        rows = explain(accelerated_copy(block()), torch.randn(SHAPE)).layers
    assert [row.reason for row in rows] == [
        "matrix product kernel",
        "fused with 2, folded into the convolution",
        "fused with 1",
    ]
