"""Residual sums inside norms, dense blocks that share one buffer, and batch norm on small images."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.networks.blocks import ResBlock, ResidualUnit, UnetResBlock
from monai.networks.nets.densenet import _DenseBlock
from monai.networks.nets.resnet import ResNetBlock, ResNetBottleneck
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastcore._ops import norm, select
from fastcore.nn import explain
from tests.faults.memory import on_each_isa
from tests.nn.networks import accelerated_copy, assert_same, norms_run, results, saved_bytes
from tests.nn.test_networks import errors
from tests.ops.test_convolution import needs_avx2
from tests.patch.comparing import patched

SHAPE = 3, 4, 5, 7


def dense(layers=4, **options):
    return _DenseBlock(2, layers, 4, 2, 3, **{"dropout_prob": 0.0} | options)


def torchvision_dense(**options):
    block = pytest.importorskip("torchvision.models.densenet")._DenseBlock
    return block(4, 4, 2, 3, **{"drop_rate": 0.0} | options)


def encoder_block(name, *channels, **options):
    blocks = pytest.importorskip("dynamic_network_architectures.building_blocks.residual")
    layers = {"norm_op": nn.InstanceNorm2d, "nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": True}}
    return getattr(blocks, name)(nn.Conv2d, *channels, 3, 1, **layers, **options)


# Each block, and how many sums the norm's loops make in the forward and in the backward pass.
BLOCKS = {
    "unit": (lambda: ResidualUnit(2, 4, 6), 1, 0),
    "unit with dropout": (lambda: ResidualUnit(2, 4, 4, dropout=0.3), 0, 0),
    "unit that ends in a convolution": (lambda: ResidualUnit(2, 4, 4, last_conv_only=True), 0, 0),
    "ResNet": (lambda: ResNetBlock(4, 4, 2), 1, 0),
    "ResNet with ELU": (lambda: ResNetBlock(4, 4, 2, act="elu"), 1, 0),
    "DynUNet": (lambda: UnetResBlock(2, 4, 6, 3, 2, "instance"), 1, 0),
    "DynUNet with PReLU": (lambda: UnetResBlock(2, 4, 4, 3, 1, "batch", "prelu"), 1, 0),
    "nnU-Net": (lambda: encoder_block("BasicBlockD", 4, 6), 1, 0),
    "nnU-Net bottleneck": (lambda: encoder_block("BottleneckD", 4, 2, 4), 1, 0),
    "nnU-Net with drop path": (lambda: encoder_block("BasicBlockD", 4, 4, stochastic_depth_p=0.5), 0, 0),
    "SegResNet": (lambda: ResBlock(2, 4, ("group", {"num_groups": 2})), 0, 1),
    "dense": (dense, 0, 4),
    "dense with dropout": (lambda: dense(2, dropout_prob=0.3, norm="instance"), 0, 1),
    "torchvision's dense": (torchvision_dense, 0, 4),
    "torchvision's dense with dropout": (lambda: torchvision_dense(drop_rate=0.3), 0, 0),
    "torchvision's dense with checkpoints": (lambda: torchvision_dense(memory_efficient=True), 0, 0),
}


@pytest.fixture
def sums(monkeypatch):
    """The names of the norm's functions that were given a shortcut."""
    names = []
    for name, place in (("norm_normalize", 4), ("norm_backward", 5)):

        def spy(*args, real=getattr(select.extension(), name), name=name, place=place):  # noqa: B008
            names.extend([name] * (args[place] is not None))
            return real(*args)

        monkeypatch.setattr(select.extension(), name, spy)
    return names


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_gives_stocks_results(sums, name):
    make, forward, backward = BLOCKS[name]
    stock, input = make(), torch.randn(SHAPE)
    ours, before = accelerated_copy(stock), input.clone()
    assert_same(results(ours, input), results(stock, input))
    assert sums == ["norm_normalize"] * forward + ["norm_backward"] * backward
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            found, expected = (model.eval().requires_grad_(False)(input) for model in (ours, stock))
        torch.testing.assert_close(found, expected, check_stride=True)
    assert torch.equal(input, before)


USES = {
    "penalty": lambda model, x: torch.autograd.grad(model(x).square().mean(), x, create_graph=True)[0].square(),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "channels-last": lambda model, x: model(x.contiguous(memory_format=torch.channels_last)),
    "one sample": lambda model, x: model(x[:1]),
}


@pytest.mark.parametrize("name", ["unit", "ResNet", "DynUNet", "SegResNet", "dense", "torchvision's dense"])
@pytest.mark.parametrize("use", USES)
def test_other_uses(name, use):
    stock, input = BLOCKS[name][0](), torch.randn(SHAPE)
    assert_same(*(results(m, input, lambda x, m=m: USES[use](m, x)) for m in (accelerated_copy(stock), stock)))


@pytest.mark.parametrize("name", ["unit", "ResNet with ELU", "SegResNet", "dense"])
def test_a_result_may_be_changed_in_place_where_stocks_may(name):
    stock, input = BLOCKS[name][0](), torch.randn(SHAPE)
    assert_same(*(results(m, input, lambda x, m=m: m(x).mul_(3)) for m in (accelerated_copy(stock), stock)))


@pytest.mark.parametrize("name", ["unit", "ResNet", "SegResNet", "dense"])
def test_a_check_raises_no_alarm(name):
    report = patched(lambda: results(BLOCKS[name][0](), torch.randn(SHAPE)), check=True)[1]
    assert report.differences
    assert not report.beyond_rounding


@on_each_isa
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "act", ["relu", ("leakyrelu", {"inplace": True, "negative_slope": 0.2})], ids=["relu", "leaky"]
)
def test_the_norms_loop_gates_a_sums_gradient(backend, monkeypatch, act, frozen):
    monkeypatch.setattr(norm, "_gated", None)
    stock, input = ResNetBlock(4, 4, 2, act=act).train(not frozen).requires_grad_(not frozen), torch.randn(3, 4, 9, 13)
    found, exact = results(accelerated_copy(stock), input), results(stock.double(), input.double())
    assert backend.ran().count("measure") == 2
    assert max(errors(found, exact)) < 5e-6


def test_a_gated_norm_whose_weight_is_edited_before_the_backward_pass():
    def edited(model, input):
        output = model(input)
        model.bn2.weight.data.mul_(2)
        return output

    stock, input = ResNetBlock(4, 4, 2), torch.randn(SHAPE)
    assert_same(*(results(m, input, lambda x, m=m: edited(m, x)) for m in (accelerated_copy(stock), stock)))


@pytest.fixture
def addends(monkeypatch):
    """The shortcuts' gradients that a matrix product has added."""
    given, real = [], select.extension().multiply

    def spy(*args, addend=None):
        given.extend([addend] * (addend is not None))
        return real(*args, addend=addend)

    monkeypatch.setattr(select.extension(), "multiply", spy)
    return given


def bottleneck(stride=1, width=16):
    downsample = nn.Sequential(nn.Conv2d(4 * width, 4 * width, 1, stride), nn.BatchNorm2d(4 * width))
    return ResNetBottleneck(4 * width, width, 2, stride, downsample if stride > 1 else None)


@needs_avx2
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("width", "shape"), [(16, (3, 5, 7)), (17, (2, 16, 24)), (1100, (2, 3, 3))])
def test_a_pointwise_layer_adds_the_shortcuts_gradient(addends, stride, width, shape):
    """The widest has so few outputs that their sums are split among tasks."""
    stock = bottleneck(stride, min(width, 17)).eval()
    stock.conv1, stock.bn1 = nn.Conv2d(stock.conv1.in_channels, width, 1), nn.BatchNorm2d(width)
    stock.conv2 = nn.Conv2d(width, stock.conv3.in_channels, 3, stride, 1)
    input = torch.randn(shape[0], stock.conv1.in_channels, *shape[1:])
    found, exact = results(accelerated_copy(stock), input), results(stock.double(), input.double())
    assert len(addends) == 1
    assert max(errors(found, exact)) < 5e-6


@needs_avx2
@pytest.mark.parametrize("use", USES)
def test_other_uses_of_a_bottleneck(use):
    stock, input = bottleneck(), torch.randn(3, 64, 5, 7)
    assert_same(*(results(m, input, lambda x, m=m: USES[use](m, x)) for m in (accelerated_copy(stock), stock)))


@needs_avx2
def test_a_hook_on_the_shortcut_sees_the_input_itself(addends):
    model, input, seen = accelerated_copy(bottleneck(2)), torch.randn(3, 64, 5, 7, requires_grad=True), []
    model.downsample.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0] is input))
    model(input).sum().backward()
    assert (seen, addends) == ([True], [])


def test_a_shortcut_may_work_in_place_where_no_backward_pass_follows():
    stock, input = ResNetBottleneck(64, 16, 2, downsample=nn.ReLU(True)), torch.randn(3, 64, 5, 7, requires_grad=True)
    assert_same(accelerated_copy(stock)(input * 1), stock(input * 1))


def test_nan_passes_the_sum_as_in_torch():
    stock, input = ResNetBlock(4, 4, 2).eval(), torch.randn(SHAPE)
    input[1, 2, 0, 0] = torch.nan
    assert torch.equal(accelerated_copy(stock)(input).isnan(), stock(input).isnan())


@pytest.mark.parametrize("change", ["hook", "wider", "narrower"])
def test_a_dense_block_whose_layers_differ(change):
    stock, input = dense(3), torch.randn(SHAPE)
    if change == "hook":
        stock.denselayer2.register_forward_hook(lambda _, inputs, output: output.mul_(2))
    else:
        stock.denselayer3.layers.conv2 = nn.Conv2d(6, 5 if change == "wider" else 1, 1)
    ours = accelerated_copy(stock)
    assert_same(results(ours, input), results(stock, input))
    with torch.no_grad():
        torch.testing.assert_close(ours(input), stock(input), check_stride=True)


@pytest.mark.parametrize("change", ["hook", "method", "module"])
def test_torchvisions_dense_layers_run_as_written_if_one_is_customized(change):
    stock, input = torchvision_dense(), torch.randn(SHAPE)
    if change == "hook":
        stock.denselayer2.register_forward_hook(lambda _, inputs, output: output * len(inputs[0]))
    elif change == "method":
        stock.denselayer2.bn_function = lambda inputs: torch.cat([inputs[1]] * 2, 1)
    else:
        stock.denselayer2.relu2 = nn.Tanh()
    assert_same(results(accelerated_copy(stock), input), results(stock, input))


def test_explain_knows_of_torchvisions_dense_layers():
    rows = explain(accelerated_copy(torchvision_dense())).layers
    assert [row.reason for row in rows[:2]] == ["fused with denselayer1.relu1", "fused with denselayer1.norm1"]


def test_a_dense_block_saves_each_channel_once():
    stock, input = dense(12), torch.randn(2, 4, 16, 16)
    assert saved_bytes(accelerated_copy(stock), input) < saved_bytes(stock, input) / 4


@settings(max_examples=30)
@given(
    batch=st.sampled_from([2, 5, 33, 70, 300]),
    channels=st.sampled_from([1, 3, 57, 130]),
    size=st.sampled_from([(1, 2), (2, 2), (3, 3), (4, 4), (8, 8)]),
    spare=st.integers(0, 2),
    training=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_batch_norm_on_small_images_whose_samples_may_lie_apart(calls, batch, channels, size, spare, training, seed):
    torch.manual_seed(seed)
    stock = nn.Sequential(nn.BatchNorm2d(channels), nn.SiLU()).train(training)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    input = torch.randn(batch, channels + spare, *size) + 100 * training
    models = (accelerated_copy(stock), input), (copy.deepcopy(stock).double(), input.double()), (stock, input)
    found, exact, expected = (results(m, x, lambda x, m=m: m(x[:, :channels])) for m, x in models)
    assert norms_run(calls) == 1
    for key, right in exact.items():
        error, stocks = ((each[key] - right).double().norm() for each in (found, expected))
        assert error <= max(5e-6 * right.double().norm(), 3 * stocks), key


@pytest.mark.parametrize(
    ("shape", "is_ours"), [((128, 128, 2, 2), True), ((8, 512, 4, 4), True), ((4, 1024, 4, 4), False)]
)
def test_small_images_need_a_large_batch(calls, default_sizes, shape, is_ours):
    accelerated_copy(nn.BatchNorm2d(shape[1]))(torch.randn(shape))
    assert norms_run(calls) == is_ours
