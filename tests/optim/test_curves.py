"""Restarts, warm-up and CosineLR, fused and not, against their originals."""

import copy
import functools
import inspect
import math
import pickle

import monai.optimizers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler as stock

from fastcore.optim import SGD, lr_scheduler
from tests.optim.test_lr_scheduler import ORDERS, optimizer_of, params_of, run, stored


def cosine_lr(optimizer, epochs, lrf):
    return stock.LambdaLR(optimizer, lambda t: lrf + (1 - lrf) * (1 + math.cos(math.pi * t / epochs)) / 2)


ORIGINALS = {
    "CosineAnnealingWarmRestarts": stock.CosineAnnealingWarmRestarts,
    "WarmupCosineSchedule": monai.optimizers.WarmupCosineSchedule,
    "CosineLR": cosine_lr,
}
CURVES = [
    ("CosineAnnealingWarmRestarts", {"T_0": 3, "eta_min": 0.001}),
    ("CosineAnnealingWarmRestarts", {"T_0": 1, "T_mult": 2}),
    ("WarmupCosineSchedule", {"warmup_steps": 3, "t_total": 10}),
    (
        "WarmupCosineSchedule",
        {"warmup_steps": 5, "t_total": 12, "end_lr": 0.03, "cycles": 1.5, "warmup_multiplier": 0.1},
    ),
    ("CosineLR", {"epochs": 7, "lrf": 0.2}),
]
curves = pytest.mark.parametrize(("name", "options"), CURVES, ids=str)


def ours(name, options, device="cpu", fused=True):
    optimizer = optimizer_of(SGD, device)
    return optimizer, getattr(lr_scheduler, name)(optimizer, **options, fused=fused)


def original(name, options, steps=0):
    optimizer = optimizer_of(torch.optim.SGD, dtype=torch.float64)
    scheduler = ORIGINALS[name](optimizer, **options)
    run(optimizer, steps, scheduler)
    return optimizer, scheduler


def assert_follows(pair, expected, steps):
    for _ in range(steps):
        rates = pytest.approx(expected[1].get_last_lr(), rel=1e-11, abs=1e-16)
        assert [float(group["lr"]) for group in pair[0].param_groups] == rates
        assert list(map(float, pair[1].get_last_lr())) == rates
        assert pair[1].last_epoch == expected[1].last_epoch
        run(pair[0], 1, pair[1]), run(expected[0], 1, expected[1])


@curves
@pytest.mark.parametrize("fused", [True, False])
def test_follows_the_original(backend, name, options, fused):
    pair, expected = ours(name, options, backend.device, fused), original(name, options)
    assert_follows(pair, expected, 16)
    assert backend.ran() == ["step"] * 16
    torch.testing.assert_close(params_of(pair[0]), params_of(expected[0]), check_dtype=False, check_device=False)


@given(
    curve=st.one_of(
        st.tuples(
            st.just("WarmupCosineSchedule"),
            st.fixed_dictionaries(
                {
                    "warmup_steps": st.integers(-1, 9),
                    "t_total": st.integers(0, 9),
                    "cycles": st.sampled_from([0, -0.5, 0.5, 2]),
                    "end_lr": st.sampled_from([0, 0.05]),
                }
            ),
        ),
        st.tuples(
            st.just("CosineAnnealingWarmRestarts"),
            st.fixed_dictionaries({"T_0": st.integers(1, 4), "T_mult": st.integers(1, 3)}),
        ),
    ),
    fused=st.booleans(),
)
def test_any_curve(curve, fused):
    assert_follows(ours(*curve, fused=fused), original(*curve), 30)


@curves
@pytest.mark.parametrize("order", ORDERS, ids=", ".join)
@pytest.mark.parametrize("writer", ["fastcore", "original"])
def test_resumes_in_any_order(name, options, order, writer):
    if writer == "original" and "load scheduler" not in order:
        pytest.skip("torch's optimizer does not store the position")
    first = ours(name, options) if writer == "fastcore" else original(name, options)
    run(first[0], 4, first[1])
    saved, optimizer = stored([part.state_dict() for part in first]), optimizer_of(SGD)
    for action in order:
        if action == "build":
            scheduler = getattr(lr_scheduler, name)(optimizer, **options, fused=True)
        elif action == "load optimizer":
            optimizer.load_state_dict(saved[0])
        else:
            scheduler.load_state_dict(saved[1])
    assert_follows((optimizer, scheduler), original(name, options, 4), 12)


@curves
@pytest.mark.parametrize("fused", [True, False])
def test_the_state_loads_into_the_original(name, options, fused):
    pair, loaded = ours(name, options, fused=fused), original(name, options)
    run(pair[0], 4, pair[1])
    assert pair[1].state_dict().keys() >= loaded[1].state_dict().keys() - {"_get_lr_called_within_step", "_is_initial"}
    for source, target in zip(pair, loaded, strict=True):
        target.load_state_dict(stored(source.state_dict()))
    assert_follows(loaded, original(name, options, 4), 12)


@curves
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
@pytest.mark.filterwarnings("ignore:Seems like")
def test_a_copy_runs_on_by_itself(name, options, fused, clone):
    pair = ours(name, options, fused=fused)
    run(pair[0], 4, pair[1])
    assert_follows(clone(pair), original(name, options, 4), 6)
    assert pair[1].last_epoch == 4


@curves
def test_unfuse(name, options):
    pair = ours(name, options)
    run(pair[0], 4)
    pair[1].unfuse()
    run(pair[0], 2)
    assert_follows(pair, original(name, options, 4), 12)


def test_restarts_continue_a_cycle_that_was_set_by_hand(backend):
    curve = ("CosineAnnealingWarmRestarts", {"T_0": 3, "T_mult": 2})
    pair, expected = ours(*curve, backend.device), original(*curve, 2)
    expected[1].T_cur, expected[1].T_i = 1, 5
    expected[1].step()
    pair[1].load_state_dict(expected[1].state_dict())
    assert (pair[1].T_cur, pair[1].T_i) == (2, 5)
    assert_follows(pair, expected, 16)


def test_numpy_arguments_stay_out_of_the_checkpoint():
    optimizer, scheduler = ours("WarmupCosineSchedule", {"warmup_steps": np.int64(2), "t_total": np.int64(9)})
    assert stored([optimizer.state_dict(), scheduler.state_dict()])[1]["t_total"] == 9


def test_cosine_lr_can_be_verbose(capsys):
    optimizer = optimizer_of(torch.optim.SGD)
    run(optimizer, 1, lr_scheduler.CosineLR(optimizer, 2, 0.2, -1, True))
    assert capsys.readouterr().out.splitlines()[-1] == "epoch 1: learning rate 6.0000e-02, 1.2000e-02"


@pytest.mark.parametrize("name", ["CosineAnnealingWarmRestarts", "WarmupCosineSchedule"])
def test_the_signature_is_the_originals(name):
    both = (inspect.signature(cls).parameters.values() for cls in (getattr(lr_scheduler, name), ORIGINALS[name]))
    actual, expected = ([(p.name, p.default) for p in parameters] for parameters in both)
    assert actual == [*expected, ("fused", False)]


@curves
def test_fusing_needs_our_optimizer_and_our_formula(name, options):
    build = functools.partial(getattr(lr_scheduler, name), **options, fused=True)
    with pytest.raises(TypeError, match=r"torch\.optim\.sgd\.SGD cannot do"):
        build(optimizer_of(torch.optim.SGD))
    with pytest.raises(TypeError, match="Own overrides get_lr"):
        type("Own", (build.func,), {"get_lr": lambda self: [0.0, 0.0]})(optimizer_of(), **build.keywords)
    with pytest.raises(ValueError, match="it lacks"):
        build(optimizer_of()).load_state_dict(stock.StepLR(optimizer_of(), 1).state_dict())


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("CosineAnnealingWarmRestarts", {"T_0": 0}, "T_0"),
        ("CosineAnnealingWarmRestarts", {"T_0": 2, "T_mult": 1.5}, "T_mult"),
        ("WarmupCosineSchedule", {"warmup_steps": 1, "t_total": 2, "warmup_multiplier": 2}, "0..1"),
        ("CosineLR", {"epochs": 0, "lrf": 0.1}, "epochs must be positive"),
    ],
)
def test_bad_arguments(name, options, message, fused):
    with pytest.raises(ValueError, match=message):
        ours(name, options, fused=fused)


@curves
def test_monais_handler_logs_the_rate(name, options):
    optimizer, scheduler = ours(name, options)
    run(optimizer, 2)
    assert scheduler._last_lr == scheduler.get_last_lr()


def test_restarts_take_assignments_after_a_load():
    curve = ("CosineAnnealingWarmRestarts", {"T_0": 4, "T_mult": 2})
    pair = ours(*curve)
    run(pair[0], 5)
    pair[1].load_state_dict(pair[1].state_dict())
    pair[1].last_epoch = 0
    assert_follows(pair, original(*curve), 9)
