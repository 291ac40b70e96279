"""What fastcore/_compat/optimizers.py assumes of torch."""

import functools

import pytest
import torch
from torch.optim import lr_scheduler, swa_utils
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import fastcore.optim
from fastcore._compat import optimizers as compat
from fastcore.recipes import segmentation


class Counting(torch.optim.Optimizer):
    def __init__(self):
        super().__init__([torch.ones(1)], {"lr": 0.1})

    @compat.with_step_hooks
    def step(self):
        return torch.compiler.is_compiling()


class Overriding(Counting):
    def step(self):
        return super().step()


class Decorating(Counting):
    step = functools.wraps(Counting.step)(lambda self: Counting.step(self))


@pytest.mark.parametrize("kind", [Counting, Overriding, Decorating])
@pytest.mark.parametrize(
    "register",
    [
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_each_of_torchs_four_hook_registries_is_seen_and_a_hook_runs_once(kind, register):
    optimizer, calls = kind(), []
    with register(optimizer, lambda *_: calls.append(1)):
        optimizer.step()
    assert calls == [1]


def test_torch_does_not_wrap_a_step_that_is_marked_as_hooked():
    step = Counting.step
    Counting()
    assert Counting.step is step


def test_the_profiler_is_detected():
    with torch.profiler.profile() as profile:
        Counting().step()
    assert "Optimizer.step#Counting.step" in [event.name for event in profile.events()]


def test_the_step_stays_out_of_compiled_graphs():
    optimizer = Counting()
    assert torch.compile(lambda: optimizer.step(), backend="eager")() is False


@pytest.mark.parametrize("build", [lr_scheduler.LinearLR, lambda optimizer: swa_utils.SWALR(optimizer, 0.1)])
def test_the_first_scheduler_wraps_the_optimizers_step_and_later_ones_do_not(build):
    optimizer = Counting()
    assert compat.scheduler_step_wrapper(optimizer) is None
    build(optimizer)
    wrapper = compat.scheduler_step_wrapper(optimizer)
    assert wrapper.__wrapped__ is Counting.step
    build(optimizer)
    assert compat.scheduler_step_wrapper(optimizer) is wrapper


def test_a_schedulers_state_has_its_step_count_and_last_rates():
    scheduler = lr_scheduler.ExponentialLR(optimizer := Counting(), 0.5)
    optimizer.step(), scheduler.step()
    assert compat.scheduler_progress(1, [0.05]).items() <= scheduler.state_dict().items()
    assert getattr(scheduler, compat.LAST_LR_ATTRIBUTE) == scheduler.get_last_lr()


def test_a_write_to_a_view_is_counted_on_its_base():
    before = compat.in_place_write_count(base := torch.zeros(3))
    base[1].fill_(0)
    assert compat.in_place_write_count(base) > before


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
def test_everything_works_after_torchs_names_are_rebound_to_ours(monkeypatch, calls, name):
    for ours in ("Adam", "AdamW", "SGD"):
        monkeypatch.setattr(torch.optim, ours, getattr(fastcore.optim, ours))
    for ours in ("CosineAnnealingLR", "CosineAnnealingWarmRestarts"):
        monkeypatch.setattr(lr_scheduler, ours, getattr(fastcore.optim.lr_scheduler, ours))
    fastcore.optim.register_torch_optimizers(), fastcore.optim.register_torch_lr_scheduler()
    assert fastcore.optim.OPTIMIZER_REGISTRY.get(name) is getattr(fastcore.optim, name)

    param = torch.ones(3, requires_grad=True)
    param.grad = torch.ones(3)
    optimizer = getattr(torch.optim, name)([param], lr=0.1, weight_decay=0)
    scheduler = segmentation.get_scheduler(
        {"lr_mode": "cosine", "epochs": 2, "batch_size": 1, "min_lr": 0}, optimizer, 1
    )
    optimizer.step()
    assert calls == [("cpp", "step")]
    assert param.tolist() == pytest.approx([0.9] * 3)
    assert scheduler.get_last_lr() == pytest.approx([0.05])  # it moved without scheduler.step(), so it is fused
    scheduler.unfuse()
    assert lr_scheduler.CosineAnnealingLR(optimizer, 5).get_last_lr() == pytest.approx([0.05])
    assert lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 1, 2, last_epoch=2).get_last_lr() == [0.1]
