"""A fused schedule when the user edits the groups or brings in another scheduler, and resuming an unfused one."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler as stock
from torch.optim.swa_utils import SWALR

from fastcore.optim import SGD, lr_scheduler
from tests.optim.test_curves import CURVES, ORIGINALS, assert_follows, curves, original, ours
from tests.optim.test_lr_scheduler import FLOOR, PERIOD, assert_at, fused, optimizer_of, params_of, run, stored

pytestmark = pytest.mark.filterwarnings("error:another scheduler has taken over", "error:Seems like")


def handing_over():
    return pytest.warns(UserWarning, match="another scheduler has taken over")


def rates(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def both(device="cpu"):
    """Our optimizer with a fused cosine, and torch's with its own."""
    optimizers = optimizer_of(SGD, device), optimizer_of(torch.optim.SGD, dtype=torch.float64)
    return optimizers, (fused(optimizers[0]), stock.CosineAnnealingLR(optimizers[1], PERIOD, FLOOR))


def assert_trained_alike(optimizers):
    assert rates(optimizers[0]) == pytest.approx(rates(optimizers[1]), rel=1e-11)
    torch.testing.assert_close(*map(params_of, optimizers), check_dtype=False, check_device=False)


def test_the_schedule_follows_groups_that_are_replaced_or_removed(backend):
    optimizer = optimizer_of(device=backend.device)
    scheduler = fused(optimizer)
    run(optimizer, 1)
    optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
    run(optimizer, 2)
    assert_at(optimizer, scheduler, 3)
    optimizer.param_groups = [dict(optimizer.param_groups[1])]
    scheduler.last_epoch = 1
    run(optimizer, 1)
    assert_at(optimizer, scheduler, 2, bases=[0.02])


@pytest.mark.parametrize("edit", ["replace", "add"])
def test_editing_the_groups_does_not_hide_a_rate_set_by_hand(edit):
    optimizer = optimizer_of()
    fused(optimizer)
    optimizer.param_groups[1]["lr"] = 0.7
    if edit == "replace":
        optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
    else:
        optimizer.add_param_group({"params": [torch.ones(1)]})
    with pytest.raises(RuntimeError, match=r"param_groups\[1\]"):
        optimizer.step()


@pytest.mark.parametrize("build", [lambda o: stock.StepLR(o, 2), lambda o: SWALR(o, 0.1), stock.LinearLR])
def test_a_scheduler_built_during_training_takes_over_at_once(backend, build):
    optimizers, schedulers = both(backend.device)
    for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
        run(optimizer, 2, scheduler)
    with handing_over():
        [run(optimizer, 3, build(optimizer)) for optimizer in optimizers]
    assert_trained_alike(optimizers)
    assert schedulers[0].last_epoch == 2


def test_one_built_up_front_waits_until_it_changes_a_rate(backend):
    optimizers, schedulers = both(backend.device)
    averaging = [SWALR(optimizer, 0.05, anneal_epochs=3) for optimizer in optimizers]
    run(optimizers[0], 2)
    run(optimizers[1], 2, schedulers[1])
    for scheduler in averaging:
        scheduler.step()
    with handing_over():
        [run(optimizer, 3, scheduler) for optimizer, scheduler in zip(optimizers, averaging, strict=True)]
    assert_trained_alike(optimizers)


def test_one_built_up_front_does_not_stall_a_warm_up_at_rate_0():
    pair = ours(*CURVES[2])
    SWALR(pair[0], 0.05)
    assert_follows(pair, original(*CURVES[2]), 4)


@pytest.mark.parametrize("cosine_first", [True, False])
def test_in_sequential_lr_it_is_an_ordinary_scheduler(cosine_first):
    def train(optimizer, cosine):
        builders = [lambda: stock.LinearLR(optimizer, 0.1), lambda: cosine(optimizer, PERIOD, FLOOR)]
        members = [build() for build in (reversed(builders) if cosine_first else builders)]
        run(optimizer, 7, stock.SequentialLR(optimizer, members, [3]))
        return optimizer

    with handing_over():
        actual = train(optimizer_of(SGD), lambda optimizer, *_: fused(optimizer))
    assert_trained_alike([actual, train(optimizer_of(torch.optim.SGD), stock.CosineAnnealingLR)])


@curves
@pytest.mark.parametrize("build_first", [True, False])
def test_a_run_saved_after_a_hand_over_resumes_handed_over(name, options, build_first):
    first, scheduler = ours(name, options)
    run(first, 2)
    with handing_over():
        run(first, 1, stock.ExponentialLR(first, 0.5))
    saved, second = stored([first.state_dict(), scheduler.state_dict()]), optimizer_of(SGD)

    def resume():
        scheduler = getattr(lr_scheduler, name)(second, **options, fused=True) if build_first else None
        second.load_state_dict(saved[0])
        if not build_first:
            getattr(lr_scheduler, name)(second, **options, fused=True).load_state_dict(saved[1])
        return scheduler

    with handing_over():
        resume()
    run(second, 2)
    assert rates(second) == rates(first)


def test_a_fused_cosine_continues_from_where_torchs_had_been_moved():
    optimizers, schedulers = both()
    optimizers[1].param_groups[0]["lr"] = 0.5
    run(optimizers[1], 2, schedulers[1])
    for ours_, theirs in (optimizers, schedulers):
        ours_.load_state_dict(stored(theirs.state_dict()))
    assert_follows((optimizers[0], schedulers[0]), (optimizers[1], schedulers[1]), 3)


@curves
@pytest.mark.parametrize("kind", [SGD, torch.optim.SGD])
@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1, dtype=torch.float64)], ids=["float", "tensor"])
def test_an_unfused_scheduler_built_after_the_load_resumes_at_the_saved_rate(name, options, kind, rate):
    first, second = optimizer_of(kind), optimizer_of(kind)
    first.param_groups[0]["lr"] = copy.copy(rate) + 0
    run(first, 4, saved := getattr(lr_scheduler, name)(first, **options))
    second.load_state_dict(stored(first.state_dict()))
    scheduler = getattr(lr_scheduler, name)(second, **options)
    scheduler.load_state_dict(stored(saved.state_dict()))
    assert type(second.param_groups[0]["lr"]) is type(rate)
    assert_follows((second, scheduler), original(name, options, 4), 4)


def test_a_rate_set_after_building_the_scheduler_survives_its_load():
    name, options = CURVES[2]
    (first, saved), second = original(name, options, 4), optimizer_of(SGD)
    second.load_state_dict(first.state_dict())
    scheduler = getattr(lr_scheduler, name)(second, **options)
    second.param_groups[0]["lr"] = 0.7
    scheduler.load_state_dict(saved.state_dict())
    assert rates(second)[0] == 0.7


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("steps", [1, 2, 5, 6, 15])
def test_restarts_resume_in_the_right_cycle_from_last_epoch(is_fused, steps):
    name, options = "CosineAnnealingWarmRestarts", {"T_0": 2, "T_mult": 2}
    expected, optimizer = original(name, options, steps), optimizer_of(SGD)
    optimizer.load_state_dict(expected[0].state_dict())
    scheduler = getattr(lr_scheduler, name)(optimizer, **options, last_epoch=steps - 1, fused=is_fused)
    assert isinstance(scheduler, ORIGINALS[name])
    assert_follows((optimizer, scheduler), expected, 12)
