import enum
import logging
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.optimizers import WarmupCosineSchedule
from torch import nn
from torch.optim import lr_scheduler as stock

from fastcore.data import DataLoaderX
from fastcore.optim import SGD, Adam
from fastcore.training import create_checkpoint, load_checkpoint, save_checkpoint, write_checkpoint
from tests.support import run
from tests.training.parts import assert_identical, network, states, step, trained


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPERS = {
    "bare": lambda model: model,
    "parallel": nn.DataParallel,
    "compiled": compiled,
    "compiled parallel": lambda model: compiled(nn.DataParallel(model)),
    "parallel compiled": lambda model: nn.DataParallel(compiled(model)),
    "compiled part": lambda model: nn.Sequential(model[0], compiled(model[1]), *model[2:]),
}


def test_a_checkpoint_shares_no_memory_with_the_run_that_made_it_or_loads_it():
    first, second = trained(), trained()
    checkpoint, expected = create_checkpoint(first.model, first.optimizer, 3, first.scheduler), states(first)
    assert load_checkpoint(checkpoint, **vars(second)) == 3
    assert_identical(states(second), expected)
    step(**vars(first))
    step(**vars(second))
    assert_identical(checkpoint, expected | {"epoch": 3, "fastcore_version": 1})


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_save_checkpoint_writes_bare_names_into_a_new_folder(tmp_path, wrapper):
    job, folder = trained(), tmp_path / "new" / "folder"
    save_checkpoint(4, "net", WRAPPERS[wrapper](job.model), job.optimizer, folder, "a.pth", True, extra={"dice": 0.5})
    saved = states(job)
    expected = {"epoch": 4, "model": "net", "state_dict": saved["model"], "optimizer": saved["optimizer"]}
    assert_identical(torch.load(folder / "a.pth"), expected | {"dice": 0.5, "fastcore_version": 1})
    assert_identical(torch.load(folder / "model_best.pth"), saved["model"])
    model = network()
    assert load_checkpoint(folder / "model_best.pth", model) == 0
    assert_identical(model.state_dict(), saved["model"])


def test_only_the_best_is_written_as_the_best_and_extra_replaces_nothing(tmp_path):
    save_checkpoint(0, "net", network(), None, tmp_path, "a.pth")
    with pytest.raises(ValueError, match="extra has the key 'epoch'"):
        save_checkpoint(0, "net", network(), None, tmp_path, "b.pth", extra={"epoch": 1})
    assert [file.name for file in tmp_path.iterdir()] == ["a.pth"]


@pytest.mark.parametrize("theirs", WRAPPERS)
@pytest.mark.parametrize("ours", WRAPPERS)
def test_others_weights_load_whatever_the_wrappers(theirs, ours):
    source, model = trained().model, network()
    load_checkpoint(WRAPPERS[theirs](source).state_dict(), WRAPPERS[ours](model))
    assert_identical(model.state_dict(), source.state_dict())


def test_a_layer_that_is_really_called_module():
    source, model = (nn.Linear(2, 2) for _ in range(2))
    source.module, model.module = nn.Linear(2, 2), nn.Linear(2, 2)
    for saved in (nn.DataParallel(source).state_dict(), create_checkpoint(source, None, 0)):
        nn.init.zeros_(model.weight), nn.init.zeros_(model.module.weight)
        load_checkpoint(saved, model)
        assert_identical(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("names", "more"),
    [
        (("model", "optimizer", "scheduler"), {"format_version": 1, "config": {"patch": [8, 8]}}),
        (("state_dict", "optimizer", "lr_scheduler"), {"model": "net", "best": np.float64(0.5)}),
        (("model_state_dict", "optimizer_state_dict", "scheduler_state_dict"), {"numpy": np.random.get_state()}),
    ],
)
def test_others_layouts(tmp_path, names, more):
    source, job = trained(3), trained()
    torch.save({**dict(zip(names, states(source).values(), strict=True)), "epoch": 7, **more}, tmp_path / "a.pt")
    assert load_checkpoint(tmp_path / "a.pt", **vars(job)) == 7
    assert_identical(states(job), states(source))


def test_tied_weights_are_stored_once_and_lazy_layers_load():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    checkpoint = create_checkpoint(model, None, 0)
    assert checkpoint["model"]["0.weight"] is checkpoint["model"]["1.weight"]
    lazy = nn.Sequential(nn.LazyLinear(2), nn.LazyLinear(2))
    with pytest.raises(TypeError, match="run the model once"):
        create_checkpoint(lazy, None, 0)
    load_checkpoint(checkpoint, lazy)
    assert_identical(lazy.state_dict(), model.state_dict())


def test_strict_false_loads_what_matches_but_something_must():
    source, model = trained().model, network()
    load_checkpoint(source[:2].state_dict(), model, strict=False)
    assert_identical(model[:2].state_dict(), source[:2].state_dict())
    with pytest.raises(ValueError, match=r"weights such as \['other'\]"):
        load_checkpoint({"other": torch.ones(1)}, model, strict=False)


def test_the_scaler():
    job, scaler = trained(), torch.amp.GradScaler("cpu")
    checkpoint = create_checkpoint(job.model, job.optimizer, 0, scaler=torch.amp.GradScaler("cpu", init_scale=8.0))
    load_checkpoint(checkpoint, job.model, scaler=scaler)
    assert scaler.get_scale() == 8
    disabled = torch.amp.GradScaler("cpu", enabled=False)
    load_checkpoint(create_checkpoint(job.model, None, 0, scaler=disabled), job.model, scaler=scaler)
    load_checkpoint(create_checkpoint(job.model, None, 0), job.model, scaler=disabled)
    assert scaler.get_scale() == 8


DAMAGE = {
    "missing weight": (lambda saved: saved["model"].pop("3.bias"), "fit this model.*3.bias"),
    "weight's shape": (lambda saved: saved["model"].update({"3.bias": torch.ones(2)}), "fit this model.*3.bias"),
    "no weights": (lambda saved: saved.pop("model"), "no state for the model"),
    "no optimizer": (lambda saved: saved.pop("optimizer"), "leave out optimizer="),
    "groups": (lambda saved: saved["optimizer"]["param_groups"][0]["params"].pop(), "fit this optimizer"),
    "moments": (lambda saved: saved["optimizer"]["state"][0].update(exp_avg=torch.ones(9)), "fit this optimizer"),
    "kind": (lambda saved: saved.update(optimizer=states(trained(optimizer=SGD))["optimizer"]), "fit this optimizer"),
    "scaler": (lambda saved: saved["scaler"].pop("growth_factor"), "fit this scaler"),
    "no loader": (lambda saved: saved.pop("loader"), "saved without loader="),
    "loader": (lambda saved: saved["loader"][0].update(version=9), "fit this loader"),
    "ranks": (lambda saved: saved["loader"].append({}), "world size of 2, but this job's is 1"),
    "version": (lambda saved: saved.update(fastcore_version=2), "format version 2"),
}


@pytest.mark.parametrize("optimizer", [Adam, torch.optim.Adam])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_failed_load_changes_nothing(tmp_path, damage, optimizer):
    source, job = trained(5, optimizer=optimizer), trained(optimizer=optimizer)
    source.scaler, job.scaler = torch.amp.GradScaler("cpu", init_scale=8.0), torch.amp.GradScaler("cpu")
    source.loader = job.loader = DataLoaderX(range(4))
    checkpoint, (spoil, message) = create_checkpoint(epoch=1, **vars(source)), DAMAGE[damage]
    spoil(checkpoint)
    write_checkpoint(checkpoint, tmp_path / "a.pt")
    torch.manual_seed(9)
    before = states(job)  # the loader's holds the global generators
    with pytest.raises(ValueError, match=rf"a\.pt .*{message}"):
        load_checkpoint(tmp_path / "a.pt", **vars(job))
    assert_identical(states(job), before)


class Counting(list):
    def state_dict(self):
        return {"length": np.int64(len(self))}

    def load_state_dict(self, state):
        self[:] = range(state["length"])


def test_any_loader_with_a_state_gets_the_random_states_too():
    def draws():
        return torch.rand(1).item(), np.random.randn(), random.gauss(0, 1)

    model, loader = network(), Counting()
    draws()
    checkpoint, expected = create_checkpoint(model, None, 0, loader=Counting("ab")), draws()
    load_checkpoint(checkpoint, model, loader=loader)
    assert (draws(), loader) == (expected, [0, 1])
    with pytest.raises(TypeError, match=r"cannot save its position; use one of fastcore\.data"):
        create_checkpoint(model, None, 0, loader=torch.utils.data.DataLoader([1]))


def test_gpu_generators_follow_the_current_device(monkeypatch):
    generators, model = {0: torch.tensor([10]), 1: torch.tensor([11])}, network()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(generators))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: len(generators) - 1)
    monkeypatch.setattr(torch.cuda, "get_rng_state", generators.get)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, gpu: generators.update({gpu: state}))
    checkpoint = create_checkpoint(model, None, 0, loader=Counting())
    del generators[1]
    load_checkpoint(checkpoint, model, loader=Counting())
    assert generators == {0: 11}


class Shape(enum.Enum):
    FLAT, STEEP = "flat", "steep"


class Table(stock.LRScheduler):
    def __init__(self, optimizer):
        self.factors, self.shape, self.source, self.squash = np.linspace(1, 0, 9), Shape.STEEP, Path("a"), np.tanh
        super().__init__(optimizer)

    def get_lr(self):
        factor = self.squash(self.factors.take(self.last_epoch)) if self.shape is Shape.STEEP else 1
        return [base * factor * len(self.source.name) for base in self.base_lrs]


SCHEDULERS = {
    "lambda": lambda optimizer: stock.LambdaLR(optimizer, lambda step: np.cos(step / 9)),
    "milestones": lambda optimizer: stock.MultiStepLR(optimizer, np.array([1, 4])),
    "one cycle": lambda optimizer: stock.OneCycleLR(optimizer, np.float64(0.1), total_steps=9),
    "cyclic": lambda optimizer: stock.CyclicLR(optimizer, 0.01, 0.1, 2, scale_fn=lambda x: 1 / x),
    "swa": lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.01),
    "monai": lambda optimizer: WarmupCosineSchedule(optimizer, 2, 9),
    "own": Table,
    "nested": lambda optimizer: stock.SequentialLR(optimizer, [stock.LinearLR(optimizer), Table(optimizer)], [4]),
}


def scheduled(name):
    model = network()
    optimizer = Adam(model.parameters(), lr=0.1)
    return model, optimizer, SCHEDULERS[name](optimizer)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_with_odd_state_resume(tmp_path, name):
    first, second = scheduled(name), scheduled(name)
    for _ in range(3):
        step(*first)
    save_checkpoint(0, "net", *first[:2], tmp_path, "a.pt", scheduler=first[2])
    load_checkpoint(tmp_path / "a.pt", *second)
    for _ in range(3):
        step(*first), step(*second)
        assert second[2].get_last_lr() == first[2].get_last_lr()


def test_a_schedulers_other_objects_are_left_out_with_a_warning():
    model, optimizer, scheduler = scheduled("own")
    scheduler.log = log = logging.getLogger("mine")
    with pytest.warns(UserWarning, match=r"\['log'\] is a Logger"):
        checkpoint = create_checkpoint(model, optimizer, 0, scheduler)
    load_checkpoint(checkpoint, model, optimizer, scheduler)
    assert ("log" in checkpoint["scheduler"], scheduler.log) == (False, log)


def test_every_checkpoint_loads_with_torch_alone(tmp_path):
    for name in SCHEDULERS:
        model, optimizer, scheduler = scheduled(name)
        model.register_buffer("template", MetaTensor(torch.ones(2)))
        step(model, optimizer, scheduler, MetaTensor(torch.randn(4, 3)))
        next(batches := iter(loader := DataLoaderX(range(4), shuffle=True)))
        parts = {"scheduler": scheduler, "scaler": torch.amp.GradScaler("cpu"), "loader": loader}
        extra = {"loss": MetaTensor(torch.tensor(0.5))}
        save_checkpoint(np.int64(2), "net", model, optimizer, tmp_path, f"{name}.pt", True, **parts, extra=extra)
        batches.close()
    code = """
import pathlib, sys
sys.modules.update(fastcore=None, monai=None)
import torch
print(sorted(repr(torch.load(file).get("epoch")) for file in pathlib.Path().iterdir()))
"""
    assert run(sys.executable, "-c", code, cwd=tmp_path).stdout.strip() == str(["2"] * len(SCHEDULERS) + ["None"])
