import dataclasses
from types import SimpleNamespace

import pytest
import torch

from fastcore import optim
from fastcore.optim import LR_SCHEDULER_REGISTRY, OPTIMIZER_REGISTRY, build_lr_scheduler, build_optimizer


def params():
    return [torch.ones(2, requires_grad=True)]


def solver(**sections):
    return {"solver": sections}


def test_every_concrete_torch_class_is_held_however_often_they_are_filled():
    for _ in range(2):
        optim.register_torch_optimizers(), optim.register_torch_lr_scheduler(), optim.register_cosine_lr_scheduler()
    for registry, theirs, ours in (
        (OPTIMIZER_REGISTRY, torch.optim, optim),
        (LR_SCHEDULER_REGISTRY, torch.optim.lr_scheduler, optim.lr_scheduler),
    ):
        names = {n for n in theirs.__all__ + ours.__all__ if n[0].isupper() and "REGISTRY" not in n}
        extra = {"SWALR": torch.optim.swa_utils.SWALR} if ours is optim.lr_scheduler else {}
        names -= {"Optimizer", "LRScheduler"}
        assert dict(registry) == {name: getattr(ours, name, None) or getattr(theirs, name) for name in names} | extra


def test_register(monkeypatch):
    monkeypatch.setattr(OPTIMIZER_REGISTRY, "_classes", dict(OPTIMIZER_REGISTRY))

    @OPTIMIZER_REGISTRY.register()
    class Mine(torch.optim.SGD): ...

    OPTIMIZER_REGISTRY.register(Mine)
    OPTIMIZER_REGISTRY.register(torch.optim.Adam)
    assert (OPTIMIZER_REGISTRY.get("Mine"), OPTIMIZER_REGISTRY.get("Adam")) == (Mine, optim.Adam)
    with pytest.raises(ValueError, match="'SGD' already names"):
        OPTIMIZER_REGISTRY.register(Mine, name="SGD")
    OPTIMIZER_REGISTRY.register(Mine, name="SGD", replace=True)
    optim.register_torch_optimizers()
    assert OPTIMIZER_REGISTRY.get("SGD") is Mine


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(KeyError, match=r"no optimizer named 'adamw'. Did you mean 'AdamW'"):
        OPTIMIZER_REGISTRY.get("adamw")


@dataclasses.dataclass(slots=True)
class Section:
    name: str = "AdamW"
    lr: str = "1e-3"
    betas: tuple = ("0", "9e-1")


@pytest.mark.parametrize(
    "cfg",
    [
        solver(optimizer={"name": "AdamW", "lr": "1e-3", "betas": ["0", 0.9], "amsgrad": "False"}),
        solver(optimizer={"name": "AdamW", "note": "mine", "lr": "1e-3", "args": {"betas": [0.0, " .9"]}}),
        SimpleNamespace(solver=SimpleNamespace(optimizer=Section())),
    ],
)
def test_build_optimizer(cfg):
    assert build_optimizer(cfg) is optim.AdamW
    defaults = build_optimizer(cfg, iter(params())).defaults
    assert (defaults["lr"], defaults["betas"], defaults["amsgrad"]) == (1e-3, (0.0, 0.9), False)


def test_build_lr_scheduler():
    cfg = solver(lr_scheduler={"name": "CosineAnnealingWarmRestarts", "T_0": "1e2", "eta_min": "1e-6", "fused": True})
    assert build_lr_scheduler(cfg) is optim.lr_scheduler.CosineAnnealingWarmRestarts
    optimizer = optim.SGD(params())
    scheduler = build_lr_scheduler(cfg, optimizer)
    optimizer.step()
    assert (scheduler.T_0, scheduler.eta_min, scheduler.last_epoch) == (100, 1e-6, 1)
    plateau = build_lr_scheduler(
        solver(lr_scheduler={"name": "ReduceLROnPlateau", "mode": "max", "args": None}), optimizer
    )
    assert plateau.mode == "max"


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"model": 1}, "cfg.solver.lr_scheduler.name is missing: cfg has no key 'solver'. It has: model"),
        (solver(scheduler={}), "cfg.solver has no key 'lr_scheduler'. Did you mean 'scheduler'"),
        (solver(lr_scheduler="StepLR"), "cfg.solver.lr_scheduler must be a section with keys; got 'StepLR'"),
        (solver(lr_scheduler={"name": "Step"}), "cfg.solver.lr_scheduler.name: .*Did you mean 'StepLR'.*CosineLR"),
        (solver(lr_scheduler={"name": "StepLR"}), "cfg.solver.lr_scheduler.step_size is missing"),
        (solver(lr_scheduler={"name": "StepLR", "args": {"gama": 1}}), "lr_scheduler.args.gama is not .* 'gamma'"),
        (solver(lr_scheduler={"name": "StepLR", "gamma": 1, "args": {"gamma": 2}}), "keep one"),
        (solver(lr_scheduler={"name": "CosineLR", "epochs": "abc", "lrf": 0}), "cfg.solver.lr_scheduler: .*'abc'"),
    ],
)
def test_a_bad_configuration_names_the_path(cfg, message):
    with pytest.raises(KeyError, match=message):
        build_lr_scheduler(cfg, optim.SGD(params()))


def test_a_namespace_may_hold_a_function():
    section = SimpleNamespace(name="LambdaLR", lr_lambda=lambda _: 0.5)
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1.0)
    assert build_lr_scheduler({"solver": {"lr_scheduler": section}}, optimizer).get_last_lr() == [0.5]
