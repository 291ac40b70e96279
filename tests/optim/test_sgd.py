"""The contract of SGD, on every backend, against torch's unfused SGD in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastcore.optim import SGD, Adam
from tests.optim.pair import Pair, tensors

DAMPED = {"kind": "SGD", "lr": 0.1, "momentum": 0.9, "dampening": 0.3}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9},
        {"momentum": 0.9, "dampening": 0.3},
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        {"dampening": 0.5, "maximize": True, "weight_decay": torch.tensor(0.125)},
        {"lr": torch.tensor(0.125)},
        {"lr": torch.tensor([0.125], dtype=torch.float64)},
        {"fused": True, "capturable": True},
        {"foreach": True, "momentum": 0.5},
    ],
    ids=str,
)
def test_options(backend, options):
    pair = Pair(tensors(backend), kind="SGD", **{"lr": 0.05} | options)
    pair.step(4)
    assert backend.ran() == ["step"] * 4
    pair.check()


@given(sizes=st.lists(st.integers(0, 3000), min_size=1, max_size=3), offset=st.integers(0, 3), nesterov=st.booleans())
def test_any_sizes_and_alignments(backend, sizes, offset, nesterov):
    torch.manual_seed(sum(sizes))
    memory = torch.randn(offset + sum(sizes) + 40, device=backend.device)
    before = memory.clone()
    params = [t.detach() for t in memory[offset:-40].split(sizes)]
    pair = Pair(params, kind="SGD", lr=0.1, momentum=0.9, nesterov=nesterov, max_grad_norm=2.0)
    pair.step(2)
    pair.check()
    assert torch.equal(memory[-40:], before[-40:])
    assert torch.equal(memory[:offset], before[:offset])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_half_precision_updates_every_element(backend, dtype, momentum):
    pair = Pair(tensors(backend, [(1000,)], dtype), kind="SGD", lr=0.5, momentum=momentum, weight_decay=0.1)
    pair.step()
    pair.check(rtol=torch.finfo(dtype).eps / 2 + 1e-6, atol=1e-6)


def test_float64_keeps_its_precision(backend):
    pair = Pair(tensors(backend, dtype=torch.float64), **DAMPED, max_grad_norm=3.0)
    pair.step(3)
    pair.check(rtol=1e-11, atol=1e-13)


def test_momentum_starts_late(backend):
    pair = Pair(tensors(backend), lambda p: [{"params": p[:3]}, {"params": p[3:], "momentum": 0}], **DAMPED)
    pair.step(2, skip={2})
    pair.step(2)
    for optimizer in (pair.ours, pair.theirs):
        optimizer.param_groups[1]["momentum"] = 0.5
    pair.step(2)
    pair.check()


@pytest.mark.parametrize("dampening", [0, 0.3])
def test_momentum_starts_after_a_skipped_first_step(backend, dampening):
    pair = Pair(tensors(backend), **DAMPED | {"dampening": dampening})
    pair.step(2, scale=8.0, found_inf=True)
    pair.ours.load_state_dict(copy.deepcopy(pair.ours.state_dict()))
    pair.step(2, scale=8.0)
    pair.check()


def test_state_loads_into_a_channels_last_model_with_transposed_gradients(backend):
    pair = Pair([t.contiguous(memory_format=torch.channels_last) for t in tensors(backend, [(4, 3, 5, 2)])], **DAMPED)
    pair.step(2)
    ours, theirs = copy.deepcopy((pair.ours.state_dict(), pair.theirs.state_dict()))
    theirs["state"][0]["momentum_buffer"] = theirs["state"][0]["momentum_buffer"].contiguous()
    pair.ours.load_state_dict(theirs)
    pair.theirs.load_state_dict(ours)
    pair.step()
    pair.step(layout=lambda grad: grad.mT.contiguous().mT, scale=4.0)
    pair.check()


def test_an_older_state_with_no_momentum_yet(backend):
    pair = Pair(tensors(backend, [(5,)]), **DAMPED)
    pair.ours.load_state_dict(pair.theirs.state_dict() | {"state": {0: {"momentum_buffer": None}}})
    pair.step(2)
    pair.check()


def test_a_wrong_state_changes_nothing(backend):
    pair, other = (Pair(tensors(backend, [(size,)]), **DAMPED) for size in (6, 4))
    pair.step(), other.step()
    with pytest.raises(ValueError, match=r"shape \(6,\) but its momentum_buffer has shape \(4,\)"):
        pair.ours.load_state_dict(other.ours.state_dict())
    with pytest.raises(ValueError, match="not the state of SGD"):
        pair.ours.load_state_dict(Adam(pair.params).state_dict())
    pair.step()
    pair.check()


def test_a_stale_backward_pass_is_refused(backend):
    pair = Pair(tensors(backend, [(5,)]), kind="SGD")
    for _ in range(2):
        stale = pair.params[0].square().sum()
        pair.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


def test_sparse_gradients_behave_as_in_torch(calls):
    results = []
    for kind in (SGD, torch.optim.SGD):
        torch.manual_seed(0)
        table = torch.nn.Embedding(6, 3, sparse=True)
        optimizer, scaler = kind(table.parameters(), lr=0.1, momentum=0.9), torch.amp.GradScaler("cpu")
        for rows in ([1, 1, 4], [2, 4]):
            optimizer.zero_grad()
            scaler.scale(table(torch.tensor(rows)).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(table.weight)
    assert calls == [("reference", "step")] * 2
    torch.testing.assert_close(*results)


def test_a_differentiable_step_behaves_as_in_torch():
    slopes = []
    for kind in (SGD, torch.optim.SGD):
        start = torch.linspace(1, 2, 5, dtype=torch.float64, requires_grad=True)
        param = start.clone()
        param.grad = start.square()
        kind([param], lr=0.1, differentiable=True).step()
        slopes.append(torch.autograd.grad(param.sum(), start)[0])
    assert torch.equal(*slopes)
