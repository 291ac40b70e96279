"""CosineAnnealingLR, fused and not, against torch's."""

import copy
import io
import itertools
import math
import pickle

import pytest
import torch
from torch.optim import lr_scheduler as stock

from fastcore.optim import Adam
from fastcore.optim.lr_scheduler import CosineAnnealingLR

PERIOD, FLOOR = 6, 0.001


def optimizer_of(kind=Adam, device="cpu", dtype=torch.float32):
    params = [torch.linspace(-1, 1, n, dtype=dtype, device=device).requires_grad_() for n in (5, 9)]
    return kind([{"params": params[:1]}, {"params": params[1:], "lr": 0.02}], lr=0.1)


def fused(optimizer, **options):
    return CosineAnnealingLR(optimizer, **{"T_max": PERIOD, "eta_min": FLOOR, "fused": True} | options)


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def run(optimizer, steps, scheduler=None):
    for _ in range(steps):
        for param in params_of(optimizer):
            param.grad = param.detach().cos()
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_at(optimizer, scheduler, step, bases=(0.1, 0.02), period=PERIOD):
    rates = pytest.approx([FLOOR + (b - FLOOR) * (1 + math.cos(math.pi * step / period)) / 2 for b in bases], rel=1e-12)
    assert [float(group["lr"]) for group in optimizer.param_groups] == rates
    assert list(map(float, scheduler.get_last_lr())) == rates
    assert scheduler.last_epoch == step


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("leftover_step", [False, True])
def test_follows_torch_past_the_end_of_the_curve(backend, leftover_step):
    ours, theirs = optimizer_of(device=backend.device), optimizer_of(torch.optim.Adam, dtype=torch.float64)
    scheduler, expected = fused(ours), stock.CosineAnnealingLR(theirs, PERIOD, FLOOR)
    log, expected_log = [], []
    for step in range(2 * PERIOD + 2):
        assert_at(ours, scheduler, step)
        run(ours, 1, scheduler if leftover_step else None)
        run(theirs, 1, expected)
        assert backend.ran() == ["step"]
        log += scheduler.get_last_lr()
        expected_log += expected.get_last_lr()
    assert list(map(float, log)) == pytest.approx(expected_log, rel=1e-9)
    torch.testing.assert_close(params_of(ours), params_of(theirs), check_dtype=False, check_device=False)


@pytest.mark.parametrize("kind", [Adam, torch.optim.SGD])
def test_unfused_is_torchs_own(kind):
    ours, theirs = optimizer_of(kind), optimizer_of(kind)
    scheduler, expected = CosineAnnealingLR(ours, PERIOD), stock.CosineAnnealingLR(theirs, PERIOD)
    run(ours, 4, scheduler)
    run(theirs, 4, expected)
    assert scheduler.state_dict() == expected.state_dict()
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=0, atol=0)


def test_torchs_schedulers_drive_adam(backend):
    ours, theirs = optimizer_of(device=backend.device), optimizer_of(torch.optim.Adam, dtype=torch.float64)
    for optimizer in (ours, theirs):
        run(optimizer, 5, stock.OneCycleLR(optimizer, 0.1, total_steps=6))
    torch.testing.assert_close(params_of(ours), params_of(theirs), check_dtype=False, check_device=False)


ORDERS = [
    order
    for count in (2, 3)
    for order in itertools.permutations(("build", "load optimizer", "load scheduler"), count)
    if "build" in order and ("load scheduler" not in order or order.index("build") < order.index("load scheduler"))
]


@pytest.mark.parametrize("order", ORDERS, ids=", ".join)
def test_resumes_in_any_order(backend, order):
    first = optimizer_of(device=backend.device)
    scheduler = fused(first)
    run(first, 3)
    saved = stored({"optimizer": first.state_dict(), "scheduler": scheduler.state_dict()})
    second = optimizer_of(device=backend.device)
    for action in order:
        if action == "build":
            scheduler = fused(second)
        elif action == "load optimizer":
            second.load_state_dict(saved["optimizer"])
        else:
            scheduler.load_state_dict(saved["scheduler"])
    assert_at(second, scheduler, 3)
    run(second, 2)
    assert_at(second, scheduler, 5)


def test_state_moves_between_torch_and_fastcore(backend):
    ours, theirs = optimizer_of(device=backend.device), optimizer_of(torch.optim.Adam)
    scheduler, other = fused(ours), stock.CosineAnnealingLR(theirs, 99)
    run(ours, 2)
    theirs.load_state_dict(stored(ours.state_dict()))
    other.load_state_dict(stored(scheduler.state_dict()))
    run(theirs, 2, other)
    assert_at(theirs, other, 4)
    scheduler.load_state_dict(stored(other.state_dict()))
    ours.load_state_dict(stored(theirs.state_dict()))
    run(ours, 1)
    assert_at(ours, scheduler, 5)


def test_last_epoch_resumes_from_the_initial_rates():
    optimizer = optimizer_of()
    with pytest.raises(KeyError, match="initial_lr"):
        fused(optimizer, last_epoch=2)
    run(optimizer, 3, stock.CosineAnnealingLR(optimizer, PERIOD, FLOOR))
    assert_at(optimizer, fused(optimizer, last_epoch=2), 3)


@pytest.mark.parametrize("build_first", [True, False])
@pytest.mark.parametrize("saved_fused", [True, False])
def test_another_curve_anneals_from_the_loaded_rates_as_in_torch(build_first, saved_fused):
    first, second = optimizer_of(), optimizer_of()
    run(first, 3, fused(first, fused=saved_fused))
    scheduler = fused(second, T_max=50) if build_first else None
    second.load_state_dict(first.state_dict())
    scheduler = scheduler or fused(second, T_max=50)
    run(second, 2)
    assert_at(second, scheduler, 2, bases=[group["lr"] for group in first.param_groups], period=50)


def test_unfuse_hands_over_to_other_schedulers(backend):
    optimizer = optimizer_of(device=backend.device)
    scheduler = fused(optimizer)
    run(optimizer, 2)
    scheduler.unfuse()
    run(optimizer, 1)
    assert_at(optimizer, scheduler, 2)
    run(optimizer, 2, scheduler)
    assert_at(optimizer, scheduler, 4)
    rate = optimizer.param_groups[0]["lr"]
    run(optimizer, 2, stock.ExponentialLR(optimizer, 0.5))
    assert optimizer.param_groups[0]["lr"] == pytest.approx(rate / 4)


def test_resumes_through_torch_distributed_checkpoint(backend):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    first, second = (optimizer_of(device=backend.device) for _ in range(2))
    models = [torch.nn.Module() for _ in range(2)]
    for model, optimizer in zip(models, (first, second), strict=True):
        model._parameters.update(zip("ab", params_of(optimizer), strict=True))
    saved, scheduler = fused(first), fused(second)
    run(first, 3)
    get_optimizer_state_dict(models[1], second)
    assert_at(second, scheduler, 0)
    set_optimizer_state_dict(models[1], second, get_optimizer_state_dict(models[0], first))
    scheduler.load_state_dict(saved.state_dict())
    run(second, 1)
    assert_at(second, scheduler, 4)


def test_a_first_step_under_inference_mode(backend):
    optimizer = optimizer_of(device=backend.device)
    scheduler = fused(optimizer)
    with torch.inference_mode():
        run(optimizer, 2)
    assert_at(optimizer, scheduler, 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_a_copy_runs_on_by_itself(backend, clone):
    optimizer = optimizer_of(device=backend.device)
    scheduler = fused(optimizer)
    run(optimizer, 2)
    twin, twin_scheduler = clone((optimizer, scheduler))
    run(twin, 2)
    assert_at(twin, twin_scheduler, 4)
    assert_at(optimizer, scheduler, 2)


def test_the_curve_and_the_groups_can_change(backend):
    optimizer = optimizer_of(device=backend.device)
    scheduler = fused(optimizer)
    run(optimizer, 2)
    scheduler.T_max, scheduler.base_lrs = 10, [0.3, 0.2]
    optimizer.add_param_group({"params": torch.ones(2, device=backend.device, requires_grad=True), "lr": 0.5})
    run(optimizer, 1)
    assert_at(optimizer, scheduler, 3, bases=(0.3, 0.2, 0.5), period=10)


def test_a_step_without_gradients_counts_and_a_skipped_one_does_not():
    optimizer, scaler = optimizer_of(), torch.amp.GradScaler("cpu")
    scheduler = fused(optimizer)
    optimizer.step()
    scaler.scale(params_of(optimizer)[0].sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert_at(optimizer, scheduler, 1)


def test_a_rate_set_by_hand_is_an_error(backend):
    optimizer = optimizer_of(device=backend.device)
    fused(optimizer)
    run(optimizer, 1)
    optimizer.param_groups[1]["lr"] = 0.7
    before = copy.deepcopy(params_of(optimizer))
    with pytest.raises(RuntimeError, match="unfuse"):
        run(optimizer, 1)
    torch.testing.assert_close(params_of(optimizer), before, rtol=0, atol=0)


def test_bad_input():
    with pytest.raises(TypeError, match=r"torch\.optim\.adam\.Adam cannot do"):
        fused(optimizer_of(torch.optim.Adam))
    optimizer = optimizer_of()
    with pytest.raises(ValueError, match="positive number of steps; got 0"):
        fused(optimizer, T_max=0)
    with pytest.raises(TypeError, match="Warm overrides get_lr"):
        type("Warm", (CosineAnnealingLR,), {"get_lr": lambda self: [0.0, 0.0]})(optimizer, PERIOD, fused=True)
    scheduler = fused(optimizer)
    with pytest.raises(ValueError, match="1 base rates for an optimizer with 2 groups"):
        scheduler.load_state_dict(scheduler.state_dict() | {"base_lrs": [1.0], "last_epoch": 4})
    with pytest.raises(ValueError, match="lacks T_max"):
        scheduler.load_state_dict({"gamma": 0.1})
    with pytest.raises(ValueError, match="format version 99"):
        optimizer.load_state_dict(optimizer.state_dict() | {"fused_schedule": {"version": 99}})
    assert_at(optimizer, scheduler, 0)


def test_a_rate_set_after_a_load_starts_a_new_schedule():
    first, second = optimizer_of(), optimizer_of()
    run(first, PERIOD, fused(first))
    second.load_state_dict(first.state_dict())
    for group in second.param_groups:
        group["lr"] = 0.005
    scheduler = fused(second)
    run(second, 2)
    assert_at(second, scheduler, 2, bases=(0.005, 0.005))
