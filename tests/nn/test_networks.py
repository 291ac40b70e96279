"""Whole networks, against stock in float64."""

import copy

import pytest
import torch
from monai.data import MetaTensor

from fastcore._targets.torch.networks import known, plan
from fastcore._targets.torch.networks.known import NORMS
from fastcore.nn import explain
from tests.nn.networks import NETWORKS, accelerated_copy, assert_same, dynunet, norms_run, results, saved_bytes


def built(name):
    make, shape = NETWORKS[name]
    return make(), torch.randn(shape)


def errors(found, exact):
    """Relative errors. The gradients count together, since that of a bias before a norm is nothing but rounding."""
    groups = {"output": ["output"], "running": [key for key in exact if "running" in key or "tracked" in key]}
    groups["gradients"] = [key for key in exact if key not in ("output", *groups["running"])]
    for keys in filter(None, groups.values()):
        ours, right = (torch.cat([each[key].flatten().double() for key in keys]) for each in (found, exact))
        yield (ours - right).norm() / right.norm()


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", NETWORKS)
def test_as_close_to_float64_as_stock(calls, name, training):
    stock, image = built(name)
    image += 0 if training else 30
    ours, wide = accelerated_copy(stock.train(training)), copy.deepcopy(stock).double()
    found = results(ours, image)
    assert norms_run(calls) > 0
    expected, exact = results(stock, image), results(wide, image.double())
    assert found.keys() == expected.keys()
    assert found["output"].stride() == expected["output"].stride()
    for our_error, stock_error in zip(errors(found, exact), errors(expected, exact), strict=True):
        assert our_error <= 2 * stock_error + 1e-6


@pytest.mark.parametrize("name", ["UNet", "BasicUNet", "DynUNet", "SegResNet", "SegResNetDS", "AttentionUnet", "VNet"])
def test_every_norm_of_monais_networks_is_replaced(calls, name):
    model, image = built(name)
    kinds = {kind.__name__ for kind in NORMS}
    rows = [row for row in explain(accelerated_copy(model), image).layers if row.kind in kinds]
    assert [row for row in rows if not row.replaced] == []
    assert norms_run(calls) == len(rows)


def chains_in(model):
    return [plan.read(module, set())[0].chains[0] for module in model.modules() if known.known(type(module))]


def test_the_rewritten_blocks_are_those_of_this_monai():
    chains = [chain for make, _ in NETWORKS.values() for chain in chains_in(make())]
    rewritten = {entry for path, entry in known._KNOWN.items() if entry.forward and path.startswith("monai.")}
    assert {chain.block for chain in chains if chain and chain.block} == rewritten


@pytest.mark.parametrize("name", ["UNet", "DynUNet", "SegResNet"])
def test_a_quarter_less_is_kept_for_the_backward_pass(calls, name):
    stock, image = built(name)
    assert saved_bytes(accelerated_copy(stock), image) <= 0.75 * saved_bytes(stock, image)


@pytest.mark.parametrize("name", ["BasicUNet", "DynUNet residual", "VNet", "DenseNet121", "ResNet bottleneck"])
def test_no_more_is_kept_than_stock_keeps(calls, name):
    stock, image = built(name)
    assert saved_bytes(accelerated_copy(stock), image) <= saved_bytes(stock, image)


@pytest.mark.parametrize("name", ["UNet", "DynUNet", "UNETR", "hand-written"])
def test_a_meta_tensor_keeps_its_metadata(calls, name):
    stock, image = built(name)
    affines = torch.rand(len(image), 4, 4, dtype=torch.float64)
    batch = MetaTensor(image, meta={"affine": affines, "name": ["a", "b"][: len(image)]}, applied_operations=[[{}]])
    batch.is_batch = True
    found, expected = accelerated_copy(stock)(batch), stock(batch)
    assert norms_run(calls) > 0
    assert type(found) is MetaTensor
    assert_same(found.as_tensor(), expected.as_tensor())
    assert repr(vars(found)) == repr(vars(expected))
    assert (found.meta is batch.meta) == (expected.meta is batch.meta)


@pytest.mark.parametrize("name", ["UNet", "SegResNet", "hand-written"])
def test_channels_last(calls, name):
    stock, image = built(name)
    stock, image = (each.to(memory_format=torch.channels_last_3d) for each in (stock, image))
    if name == "hand-written":
        stock.tail[0] = torch.nn.InstanceNorm3d(6)  # whose output is contiguous, so that `view` works
    found, expected = results(accelerated_copy(stock), image), results(stock, image)
    assert norms_run(calls) > 0
    assert max(errors(found, expected)) < 1e-4
    assert found["output"].is_contiguous() or not expected["output"].is_contiguous()


@pytest.mark.parametrize("name", ["UNet 2D", "DynUNet residual", "SegResNet", "hand-written"])
def test_autocast(calls, name):
    stock, image = built(name)
    ours, exact = accelerated_copy(stock), results(copy.deepcopy(stock).double(), image.double())
    found, expected = (results(m, image, torch.autocast("cpu")(m.__call__)) for m in (ours, stock))
    assert norms_run(calls) > 0
    assert {key: value.dtype for key, value in found.items()} == {key: value.dtype for key, value in expected.items()}
    for our_error, stock_error in zip(errors(found, exact), errors(expected, exact), strict=True):
        assert our_error <= 1.5 * stock_error


def test_a_gradient_that_is_a_meta_tensor_stays_on_the_fast_path(calls):
    output = accelerated_copy(torch.nn.InstanceNorm2d(2))(MetaTensor(torch.randn(1, 2, 4, 4)).requires_grad_())
    output.backward(output.detach())
    assert calls[-1] == ("cpp", "backward")


@pytest.mark.parametrize("hooked", [False, True])
def test_a_list_of_outputs(calls, hooked):
    stock = dynunet(2, deep_supervision=True).to(memory_format=torch.channels_last)
    stock.deep_supr_output = "list"
    if hooked:
        stock.register_forward_pre_hook(lambda *_: None)
    image = MetaTensor(torch.randn(2, 1, 16, 16), meta={"name": "a"})
    found, expected = accelerated_copy(stock)(image), stock(image)
    assert norms_run(calls) > 0
    assert [(type(each), each.meta["name"]) for each in found] == [(MetaTensor, "a")] * len(expected)
    assert_same(found, expected)
