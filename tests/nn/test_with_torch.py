"""An accelerated model under torch's checkpointing, higher derivatives, compilers and distributed wrapper."""

import copy

import pytest
import torch
from monai.networks.blocks import ResidualUnit
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastcore.nn import accelerate
from tests.nn.networks import accelerated_copy, assert_same, chain, image, norms_run, results
from tests.support import LOOPBACK


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(calls, reentrant):
    stock, input = chain(nn.BatchNorm3d), image()
    found, expected = (
        results(model, input, lambda x, model=model: checkpoint(model, x, use_reentrant=reentrant))
        for model in (accelerated_copy(stock), stock)
    )
    assert_same(found, expected)
    assert norms_run(calls) == 2


def test_saved_tensors_may_be_offloaded(calls):
    stock, input = chain(), image()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.detach().transpose(0, -1).contiguous(), lambda t: t.transpose(0, -1)
    ):
        found = results(accelerated_copy(stock), input)
    assert_same(found, results(stock, input))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.PReLU])
def test_two_backward_passes_and_a_gradient_penalty(calls, activation):
    def penalized(model):
        def call(input):
            output = model(input)
            output.sin().sum().backward(retain_graph=True)
            return torch.autograd.grad(output.square().mean(), input, create_graph=True)[0].square()

        return call

    stock, input = chain(activation=activation), image()
    ours = accelerated_copy(stock)
    assert_same(results(ours, input, penalized(ours)), results(stock, input, penalized(stock)))
    assert ("cpp", "measure") in calls


@pytest.mark.parametrize("index", [1, 3])
def test_a_weight_that_changed_before_the_backward_pass_is_an_error(calls, index):
    model = accelerate(chain(nn.BatchNorm3d))
    output = model(image())
    with torch.no_grad():
        model[index].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, input: torch.jit.script(model),
        lambda model, input: torch.jit.trace(model, input, check_trace=False),
        lambda model, input: torch.export.export(model, (input,)).module(),
        lambda model, input: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model, input: model.compile(backend="eager", fullgraph=True) or model,
        lambda model, input: lambda x: torch.vmap(model)(x[None])[0],
    ],
    ids=["script", "trace", "export", "compile", "compile in place", "vmap"],
)
def test_compilers_and_transforms_see_torchs_ops(calls, convert):
    stock, input = nn.Sequential(chain(), ResidualUnit(3, 3, 3)), image()
    assert_same(convert(accelerated_copy(stock), input)(input), stock(input))
    assert calls == []


def test_fx_traces_the_stock_graph():
    stock = nn.Sequential(chain(), ResidualUnit(3, 3, 3))
    assert torch.fx.symbolic_trace(accelerated_copy(stock)).code == torch.fx.symbolic_trace(stock).code


def test_functional_call_uses_the_given_weights(calls):
    stock, input = chain(), image()
    found = torch.func.functional_call(accelerate(chain()), dict(stock.named_parameters()), (input,))
    assert_same(found, stock(input))
    assert norms_run(calls) == 1


def test_distributed_data_parallel(calls, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    stock, input = chain(nn.BatchNorm3d), image()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = accelerate(nn.parallel.DistributedDataParallel(copy.deepcopy(stock)))
        for _ in range(2):  # the second step fails if a parameter got no gradient in the first
            assert_same(results(wrapped.module, input, wrapped), results(stock, input))
    finally:
        torch.distributed.destroy_process_group()
    assert norms_run(calls) == 2
