"""Activations other than the ReLUs after a norm, ELU alone, concatenation, and the blocks of other libraries."""

import contextlib
import copy

import pytest
import torch
from monai.networks.blocks import MemoryEfficientSwish, Swish
from torch import nn
from torch.testing import assert_close

from fastcore._targets.torch.networks import elementwise
from fastcore.nn import explain
from tests.faults.memory import on_each_isa
from tests.nn.networks import NETWORKS, accelerated_copy, assert_same, norms_run, results
from tests.ops.test_pooling import Calling, accelerated, with_gradient

SMOOTH = [nn.ELU(0.7), nn.ELU(inplace=True), nn.SiLU(), nn.GELU(), nn.GELU("tanh"), Swish(), MemoryEfficientSwish()]
HARD = [nn.ReLU6(), nn.ReLU6(inplace=True), nn.Hardswish(), nn.Hardswish(inplace=True)]


@on_each_isa
@pytest.mark.parametrize("scale", [1e-3, 1, 30])
@pytest.mark.parametrize("activation", SMOOTH + HARD, ids=str)
def test_a_fused_activation_equals_torchs_in_float64(backend, activation, scale):
    stock, input = nn.Sequential(nn.GroupNorm(2, 6), activation), torch.randn(2, 6, 9, 11) + 20
    nn.init.constant_(stock[0].weight, scale)
    ours = accelerated_copy(stock)
    assert explain(ours).layers[1].reason == "fused with 0"
    found = results(ours, input)
    assert backend.ran() == ["measure", "normalize", "backward"]
    for name, exact in results(copy.deepcopy(stock).double(), input.double()).items():
        assert (found[name] - exact).norm() <= 5e-6 * exact.norm(), name


@pytest.mark.parametrize("activation", SMOOTH + HARD, ids=str)
def test_nan_infinity_and_double_backward(calls, activation):
    def second_gradient(model):
        leaf = input.clone().requires_grad_()
        (first,) = torch.autograd.grad(model(leaf).square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf)

    stock, input = nn.Sequential(nn.BatchNorm1d(2), activation).eval(), torch.randn(1, 2, 32)
    assert_same(second_gradient(accelerated_copy(stock)), second_gradient(stock))
    input[0, 0, :5] = torch.tensor([torch.nan, torch.inf, -torch.inf, 200, -200])
    found, expected = with_gradient(accelerated_copy(stock), input), with_gradient(stock.double(), input.double())
    assert norms_run(calls) == 2
    assert_close(found, expected, equal_nan=True, check_dtype=False, rtol=1e-5, atol=1e-5)


@on_each_isa
@pytest.mark.parametrize("gradient", [2.0, torch.inf])
@pytest.mark.parametrize("activation", HARD, ids=str)
def test_on_and_beyond_the_kinks(backend, activation, gradient):
    stock = nn.Sequential(nn.BatchNorm1d(1, eps=2**-10), activation).eval()
    stock[0].running_var -= stock[0].eps
    input = torch.tensor([-7, -3, -1, 0, 1, 3, 6, 7.0]).repeat(1, 1, 8).requires_grad_()
    outputs = [model(input) for model in (accelerated_copy(stock), stock)]
    assert_close(*([y, *torch.autograd.grad(y, input, torch.full_like(y, gradient))] for y in outputs))
    assert backend.ran() == ["measure", "normalize", "backward"]


def test_a_relu6_with_other_limits_runs_as_written(calls):
    stock, input = nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU6()), torch.randn(2, 4, 5, 6)
    stock[1].max_val = 0.5
    assert_same(results(accelerated_copy(stock), input), results(stock, input))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_an_activation_that_the_kernels_lack_runs_after_the_norm(backend):
    stock = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(inplace=True), nn.GroupNorm(1, 4), Swish(2.0)).to(backend.device)
    input = torch.randn(2, 4, 5, 6, device=backend.device)
    assert_same(results(accelerated_copy(stock), input), results(stock, input))
    assert backend.ran().count("measure") == 2


@pytest.mark.parametrize("name", ["ResNet", "ResNet bottleneck", "DiffusionModelUNet", "EfficientNet blocks"])
def test_the_first_norm_of_each_block_is_fused(calls, name):
    rows = explain(accelerated_copy(NETWORKS[name][0]())).layers
    assert {row.reason[:10] for row in rows if row.name.endswith(("bn1", "norm1"))} == {"fused with"}


def test_a_sequential_whose_layers_are_also_its_parents_is_fused(calls):
    """As in nnU-Net's `ConvDropoutNormReLU`."""
    stock = Calling(nn.Sequential(nn.Conv2d(2, 4, 3), nn.InstanceNorm2d(4), nn.LeakyReLU(inplace=True)))
    stock.conv, stock.norm, stock.nonlin = stock.function
    assert explain(accelerated_copy(stock), torch.randn(1, 2, 8, 8)).layers[1].reason.startswith("fused with")


@pytest.mark.parametrize("name", ["BasicBlock", "Bottleneck"])
def test_torchvisions_blocks(calls, name):
    kind = getattr(pytest.importorskip("torchvision.models.resnet"), name)
    width = 4 * kind.expansion
    stock = nn.Sequential(kind(4, 4, 2, nn.Conv2d(4, width, 1, 2)), kind(width, 4))
    ours, input = accelerated_copy(stock), torch.randn(2, 4, 10, 12)
    assert explain(ours).layers[1].reason == "fused with 0.relu"
    assert_same(results(ours, input), results(stock, input))


def test_torchvisions_resnet(calls):
    resnet = pytest.importorskip("torchvision.models.resnet")
    stock, input = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], 3).eval(), torch.randn(2, 3, 40, 44)
    ours = accelerated_copy(stock)
    assert explain(ours).layers[1].reason == "fused with relu"
    assert_same(results(ours, input), results(stock, input))
    ours._forward_impl = ours.conv1.forward
    assert_close(ours(input), stock.conv1(input))


@pytest.mark.parametrize("in_place", [False, True])
def test_elu_alone(calls, in_place):
    def function(input):
        shifted = input + 1
        return torch.stack([nn.functional.elu(shifted[1:], 0.5, in_place), shifted[1:]])

    input = torch.randn(2, 3, elementwise.MIN_ELU_ELEMENTS // 2)
    assert_close(with_gradient(accelerated(function), input), with_gradient(function, input))
    assert explain(accelerated(function), input).layers[0].reason == "ELU op"
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(accelerated(function)(input), function(input))


def test_elu_in_place_keeps_autograds_guards(calls):
    model, leaf = accelerated_copy(Calling(nn.ELU(inplace=True))), torch.full([1 << 16], -1.0, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        model(leaf)
    assert (leaf == -1).all()
    for mode in (torch.no_grad, contextlib.nullcontext):
        saved = leaf.exp()
        with mode():
            assert model(saved) is saved
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            saved.sum().backward()
