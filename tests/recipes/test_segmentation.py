import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from monai.optimizers import WarmupCosineSchedule
from monai.transforms import Lambda
from torch.optim import lr_scheduler as stock

from fastcore import data, losses, optim, training
from fastcore.recipes import segmentation as recipe


def config(**changes):
    return {
        "data_json": {"train": [torch.full((1, 2, 2), float(i)) for i in range(10)], "val": [torch.ones(1, 2, 2)] * 5},
        "train_transforms": Lambda(torch.neg),
        "val_transforms": Lambda(lambda x: 2 * x),
        "org_val_transforms": lambda x: 3 * x,
        "train_cache_rate": 0.5,
        "val_cache_rate": 0.4,
        "num_workers": 0,
        "batch_size": 4,
        "val_batch_size": 2,
        "gpu_cache": False,
        "val_gpu_cache": False,
        "lr": "1e-2",
        "weight_decay": 0.1,
        "lr_mode": "cosine",
        "min_lr": "1e-4",
        "epochs": 5,
        "restart_epoch": 2,
        "warmup_steps": 3,
    } | changes


def assigned_later(keys):
    cfg = dataclasses.make_dataclass("Config", [])()
    vars(cfg).update(keys)
    return cfg


FORMS = {
    "mapping": dict,
    "namespace": lambda keys: SimpleNamespace(**keys),
    "dataclass": lambda keys: dataclasses.make_dataclass("Config", keys)(**keys),
    "dataclass, assigned later": assigned_later,
    "class": lambda keys: type("Config", (), keys),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_data_sets(form):
    cfg = FORMS[form](config())
    built = [get(cfg) for get in (recipe.get_train_dataset, recipe.get_val_dataset, recipe.get_val_org_dataset)]
    assert [(len(one), one.cache_num, one[1].mean().item()) for one in built] == [(10, 5, -1), (5, 2, 2), (5, 2, 3)]
    assert {(type(one), one.copy_cache, one.device) for one in built} == {(data.CacheDataset, False, None)}


@pytest.mark.parametrize(
    ("more", "has_gpu", "expected"),
    [({}, True, "cuda"), ({}, False, None), ({"device": "cpu"}, True, "cpu"), ({"device": 1}, True, "cuda:1")],
)
@pytest.mark.parametrize("key", ["gpu_cache", "val_gpu_cache"])
def test_each_flag_puts_its_own_cache_on_the_device(monkeypatch, key, more, has_gpu, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(recipe, "CacheDataset", dataset := mock.Mock())
    for get in (recipe.get_train_dataset, recipe.get_val_dataset, recipe.get_val_org_dataset):
        get(config(**{key: True}, **more))
    device = expected and torch.device(expected)
    devices = [call.kwargs["device"] for call in dataset.mock_calls]
    assert devices == ([device, None, None] if key == "gpu_cache" else [None, device, device])


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_loaders(on_gpu):
    cfg = config(gpu_cache=on_gpu, val_gpu_cache=not on_gpu, num_workers=1)
    train, val = recipe.get_train_dataloader(list(range(10)), cfg), recipe.get_val_dataloader(list(range(5)), cfg)
    kinds = [(data.DataLoader, 1), (data.ThreadDataLoader, 0)]
    assert [(type(loader), loader.num_workers) for loader in (train, val)] == [kinds[on_gpu], kinds[not on_gpu]]
    drawn = torch.cat(list(train)).tolist()
    assert len(drawn) == len(set(drawn)) == 8
    assert drawn != sorted(drawn)
    assert [batch.tolist() for batch in val] == [[0, 1], [2, 3], [4]]


def test_the_optimizer():
    optimizer = recipe.get_optimizer(model := torch.nn.Linear(1, 1), config())
    [group] = optimizer.param_groups
    assert (type(optimizer), group["lr"], group["weight_decay"]) == (optim.Adam, 0.01, 0.1)
    assert group["params"] == list(model.parameters())


ORIGINALS = {
    "cosine": lambda optimizer: stock.CosineAnnealingLR(optimizer, 10, 1e-4),
    "warmup_restart": lambda optimizer: stock.CosineAnnealingWarmRestarts(optimizer, 4, eta_min=1e-4),
    "warmup_cosine": lambda optimizer: WarmupCosineSchedule(optimizer, 3, 10),
}


def rates(kind, schedule, stepping=True):
    optimizer = kind(torch.nn.Linear(1, 1).parameters(), lr=0.01)
    scheduler, seen = schedule(optimizer), []
    for _ in range(10):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if stepping:
            scheduler.step()
    return seen


@pytest.mark.parametrize("mode", ORIGINALS)
@pytest.mark.parametrize(
    ("kind", "stepping"), [(torch.optim.Adam, True), (optim.Adam, True), (optim.AdamW, False), (optim.SGD, False)]
)
def test_the_schedules_count_batches_and_fuse_into_our_optimizers(mode, kind, stepping):
    actual = rates(kind, lambda optimizer: recipe.get_scheduler(config(lr_mode=mode), optimizer, 11), stepping)
    assert actual == pytest.approx(rates(torch.optim.Adam, ORIGINALS[mode]), rel=1e-12)


def build(cfg):
    recipe.get_train_dataloader(recipe.get_train_dataset(cfg), cfg)
    recipe.get_scheduler(cfg, recipe.get_optimizer(torch.nn.Linear(1, 1), cfg), 10)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr_mode": "cosin"}, "lr_mode is 'cosin'.*Did you mean 'cosine'.*cosine, warmup_cosine, warmup_restart"),
        ({"data_json": {"training": []}}, "data_json.train is missing.*Did you mean 'training'"),
        ({"data_json": {"train": "list.json"}}, "data_json.train must be a list"),
        ({"data_json": "dataset.json"}, "data_json must be a section"),
        ({"train_cache_rate": 50}, "train_cache_rate must be a number from 0 to 1; got 50"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"epochs": 0}, "epochs must be a whole number of at least 1"),
        ({"lr": "fast"}, "lr must be a number"),
        ({"gpu_cache": "maybe"}, "gpu_cache must be true or false"),
        ({"gpu_cache": True, "device": "0,1"}, "device must be one device"),
    ],
)
def test_a_bad_key_is_named(changes, message):
    with pytest.raises(ValueError, match=rf"cfg\.{message}"):
        build(config(**changes))


def test_fewer_samples_than_a_batch():
    cfg, message = config(), r"cfg\.batch_size is 4, but there are only 3 training samples"
    with pytest.raises(ValueError, match=message):
        recipe.get_train_dataloader([0, 1, 2], cfg)
    with pytest.raises(ValueError, match=message):
        recipe.get_scheduler(cfg, recipe.get_optimizer(torch.nn.Linear(1, 1), cfg), 3)


def test_what_it_exports_from_elsewhere():
    assert recipe.DiceBceMultilabelLoss is losses.DiceBceMultilabelLoss
    assert recipe.create_checkpoint is training.create_checkpoint
