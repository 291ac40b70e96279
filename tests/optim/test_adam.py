"""The contract of Adam, on every backend, against torch's unfused Adam in float64."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastcore.optim import Adam
from tests.optim.pair import Pair, tensors


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"betas": (0.0, 0.5), "eps": 0.1},
        {"weight_decay": 0.1},
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
        {"amsgrad": True, "betas": (0.9, 0.5)},
        {"maximize": True, "weight_decay": 0.1},
        {"lr": torch.tensor(0.125), "betas": (torch.tensor(0.75), torch.tensor(0.875))},
        {"kind": "AdamW"},
        {"kind": "AdamW", "weight_decay": 0.5, "amsgrad": True, "maximize": True},
        {"fused": True},
        {"foreach": True},
        {"capturable": True},
    ],
    ids=str,
)
def test_options(backend, options):
    pair = Pair(tensors(backend), **{"lr": 0.05} | options)
    pair.step(5)
    assert backend.ran() == ["step"] * 5
    pair.check()


def test_all_groups_and_dtypes_take_one_call(backend):
    params = tensors(backend, [(5,), (1100,)]) + tensors(backend, [(3,), (1100,)], torch.float64)
    pair = Pair(params, lambda p: [{"params": p[::2], "lr": 0.1, "amsgrad": True}, {"params": p[1::2], "eps": 1.0}])
    pair.step()
    backend.ran()
    pair.step(2)
    assert backend.ran() == ["step"] * 2
    pair.check()


def test_float64_keeps_its_precision(backend):
    pair = Pair(tensors(backend, dtype=torch.float64), lr=0.1, weight_decay=0.01)
    pair.step(3)
    pair.check(rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_rounded_once(backend, dtype):
    pair = Pair(tensors(backend, dtype=dtype), lr=0.1, amsgrad=True)
    pair.step()
    pair.check(rtol=torch.finfo(dtype).eps / 2 + 1e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_half_precision_value_survives_a_null_step(backend, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=backend.device).view(dtype)
    param = values.clone().requires_grad_()
    param.grad = torch.zeros_like(param)
    Adam([param]).step()
    torch.testing.assert_close(param.detach(), values, rtol=0, atol=0, equal_nan=True)


@given(
    sizes=st.lists(st.integers(0, 3000), min_size=1, max_size=3),
    offset=st.integers(0, 3),
    options=st.fixed_dictionaries(
        dict.fromkeys(("amsgrad", "maximize", "decoupled_weight_decay"), st.booleans())
        | {"weight_decay": st.sampled_from([0.0, 0.3]), "lr": st.sampled_from([0.0, 1e-4, 0.01])}
    ),
)
def test_any_sizes_and_alignments(backend, sizes, offset, options):
    torch.manual_seed(sum(sizes))
    memory = torch.randn(offset + sum(sizes) + 40, device=backend.device)
    before = memory.clone()
    pair = Pair([t.detach() for t in memory[offset:-40].split(sizes)], eps=1e-3, **options)
    pair.step(2)
    pair.check()
    assert torch.equal(memory[-40:], before[-40:])
    assert torch.equal(memory[:offset], before[:offset])


def test_many_tensors(backend):
    pair = Pair(tensors(backend, [(3,)] * 131 + [(40_000,)]), lambda p: [{"params": [t]} for t in p], lr=0.1)
    pair.step()
    pair.check()


def test_gradients_that_come_late_or_stop(backend):
    pair = Pair(tensors(backend), lr=0.1)
    pair.step(2, skip={2})
    assert pair.params[2] not in pair.ours.state
    pair.step(2, skip={4})
    pair.step(skip=range(5))
    pair.check()


@pytest.mark.parametrize(
    ("param", "grad"),
    [
        (lambda t: t.contiguous(memory_format=torch.channels_last), lambda g: g),
        (lambda t: t.contiguous(memory_format=torch.channels_last), lambda g: g.contiguous()),
        (lambda t: t, lambda g: g.mT.contiguous().mT),
        (lambda t: t.repeat_interleave(2, 3)[..., ::2], lambda g: g),
    ],
    ids=["channels last", "contiguous gradient", "transposed gradient", "parameter with gaps"],
)
def test_strides(backend, param, grad):
    pair = Pair([param(t) for t in tensors(backend, [(4, 3, 5, 2)])], lr=0.1, amsgrad=True)
    pair.step(3, layout=grad)
    pair.check()


def test_storage_swapped_between_steps(backend):
    pair = Pair(tensors(backend, [(4, 3, 5, 2)]), lr=0.1)
    pair.step()
    old = pair.params[0].data
    kept = old.clone()
    pair.params[0].data = old.contiguous(memory_format=torch.channels_last)
    pair.step(2)
    pair.check()
    assert torch.equal(old, kept)


def test_state_moves_between_torch_and_fastcore(backend):
    pair = Pair(tensors(backend), lr=0.1, amsgrad=True)
    pair.step(2)
    ours, theirs = copy.deepcopy((pair.ours.state_dict(), pair.theirs.state_dict()))
    assert ours.keys() == theirs.keys()
    pair.ours.load_state_dict(theirs)
    pair.theirs.load_state_dict(ours)
    pair.step(2)
    pair.check()


def test_a_stale_backward_pass_is_refused(backend):
    pair = Pair(tensors(backend, [(5,)]))
    stale = pair.params[0].square().sum()
    pair.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_state_of_the_wrong_shape_changes_nothing(backend):
    pair, other = Pair(tensors(backend, [(5,), (6,)])), Pair(tensors(backend, [(5,), (4,)]))
    other.step()
    pair.step()
    with pytest.raises(ValueError, match=r"shape \(6,\) but its exp_avg has shape \(4,\)"):
        pair.ours.load_state_dict(other.ours.state_dict())
    pair.step()
    pair.check()


def test_parameters_that_share_memory_are_both_applied(calls):
    results = []
    for kind in (Adam, torch.optim.Adam):
        memory = torch.linspace(-1, 1, 100_000)
        params = [memory.detach().requires_grad_() for _ in range(2)]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = kind(params, lr=0.1, weight_decay=0.5)
        optimizer.step()
        optimizer.step()
        results.append(memory)
    assert calls == [("cpp", "step")] * 3  # the first step, which creates the state, takes one for each
    torch.testing.assert_close(*results)


def test_complex_parameters_behave_as_in_torch(calls):
    start, grad = torch.randn(2, 9, dtype=torch.complex64)
    params = [start.clone().requires_grad_() for _ in range(2)]
    for kind, param in zip((Adam, torch.optim.Adam), params, strict=True):
        param.grad = grad
        kind([param], amsgrad=True).step()
    assert calls == [("reference", "step")]
    assert torch.equal(*params)


def test_a_differentiable_step_behaves_as_in_torch():
    slopes = []
    for kind in (Adam, torch.optim.Adam):
        start = torch.linspace(1, 2, 5, dtype=torch.float64, requires_grad=True)
        param = start.clone()
        param.grad = start.square()
        optimizer = kind([param], eps=0.5, differentiable=True)
        optimizer.step()
        slopes.append(torch.autograd.grad(param.sum(), start)[0])
    assert torch.equal(*slopes)


def test_sparse_gradients_are_refused():
    param = torch.ones(3, requires_grad=True)
    param.grad = torch.ones(3).to_sparse()
    with pytest.raises(RuntimeError, match="SparseAdam"):
        Adam([param]).step()


def test_closures_and_hooks_run_once():
    param, events = torch.ones(3, requires_grad=True), []
    torch.optim.Adam([param])  # this wraps torch's own step in the hooks as well
    optimizer = Adam([param], lr=0.5)
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))

    def closure():
        param.sum().backward()
        events.append("closure")
        return 7

    assert optimizer.step(closure) == 7
    assert events == ["before", "closure", "after"]
    assert param.tolist() == pytest.approx([0.5] * 3)


@pytest.mark.parametrize("fused", [None, True, False])
def test_grad_scaler_unscales_and_skips(fused):
    param = torch.ones(3, requires_grad=True)
    optimizer, scaler = Adam([param], lr=1.0, eps=1.0, fused=fused), torch.amp.GradScaler("cpu")
    for factor, expected in ((torch.inf, 1.0), (1.0, 0.5)):
        optimizer.zero_grad()
        scaler.scale(factor * param.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert param.tolist() == pytest.approx([expected] * 3)


@pytest.mark.parametrize("kind", [torch.optim.Adamax, torch.optim.NAdam, torch.optim.RAdam, torch.optim.SGD])
def test_the_state_of_another_kind_is_refused(kind):
    params = [torch.ones(3, requires_grad=True)]
    with pytest.raises(ValueError, match="not the state of Adam"):
        Adam(params).load_state_dict(kind(params).state_dict())
