"""Objects that a release pickled after some use load, and carry on as torch's or MONAI's do. See `pickled.py`."""

import functools
import io
import pickle
import pkgutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import monai
import numpy as np
import pytest
import torch

from fastcore import backend, data, optim, training
from tests.formats import pickled
from tests.formats.pickled import FASTCORE, STOCK

ARCHIVE = Path(__file__).with_name("pickles_0.1.0.zip")

pytestmark = pytest.mark.skipif(np.__version__.startswith("1."), reason="NumPy 1 cannot read the pickles of NumPy 2")

# What the pickles name. Each stays importable from there, and works with the attributes that the release gave it.
NAMED = {
    "_backends.schedule": "Schedule",
    "_backends.select": "BackendError BackendWarning Choice",
    "_config": "ConfigError",
    "data._augment.batch": "Explanation Step",
    "data._augment.lookup": "Voxels",
    "data._budget": "Budget",
    "data._cache": "CacheDataset CacheInfo",
    "data._loader": "DataLoader DataLoaderX ThreadDataLoader",
    "data._persistent": "PersistentDataset",
    "data._random_state": "Counted",
    "data._shard": "Share ValidationSampler",
    "data._storage": "Stored",
    "losses._dice": "DiceBceMultilabelLoss",
    "losses._family": "DiceCELoss DiceFocalLoss DiceLoss TverskyLoss",
    "metrics": "DiceMetric",
    "optim._adam": "Adam AdamW",
    "optim._registry": "Registry",
    "optim._sgd": "SGD",
    "optim.lr_scheduler": "CosineAnnealingLR CosineAnnealingWarmRestarts CosineLR WarmupCosineSchedule",
    "training._budgets": "MisconfigurationException",
    "training._mixin": "TrainerDataLoadingMixin _no_loader",
}

# The release's public classes, but for BackgroundGenerator: it holds a thread, and so could not be pickled.
RELEASED = {
    "backend": "BackendError BackendWarning Choice",
    "data": "CacheDataset CacheInfo DataLoader DataLoaderX PersistentDataset ThreadDataLoader ValidationSampler",
    "losses": "DiceBceMultilabelLoss DiceCELoss DiceFocalLoss DiceLoss TverskyLoss",
    "metrics": "DiceMetric",
    "optim": "Adam AdamW LR_SCHEDULER_REGISTRY OPTIMIZER_REGISTRY SGD",
    "optim.lr_scheduler": "CosineAnnealingLR CosineAnnealingWarmRestarts CosineLR WarmupCosineSchedule",
    "training": "MisconfigurationException TrainerDataLoadingMixin",
}


def read(name):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return archive.read(f"{name}.pickle")


def load(name):
    return pickle.loads(read(name))


@functools.cache
def named():
    """{(module, name): what it is today}, for all of fastcore's that the pickles name."""
    found = {}

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            value = super().find_class(module, name)
            if module.startswith("fastcore"):
                found[module.removeprefix("fastcore."), name] = value
            return value

    for member in zipfile.Path(ARCHIVE).iterdir():
        Recorder(io.BytesIO(member.read_bytes())).load()
    return found


def test_the_list_of_names_is_what_the_pickles_hold():
    assert set(named()) == {(module, name) for module, names in NAMED.items() for name in names.split()}


def test_each_public_class_of_the_release_has_a_pickle():
    public = [pkgutil.resolve_name(f"fastcore.{m}:{name}") for m, names in RELEASED.items() for name in names.split()]
    assert {value if isinstance(value, type) else type(value) for value in public} <= set(named().values())


def assert_trains_on(ours, stock):
    (params, rates), (expected_params, expected_rates) = pickled.train(*ours), pickled.train(*stock)
    torch.testing.assert_close(params, [param.float() for param in expected_params])
    assert rates == pytest.approx(expected_rates)


@pytest.mark.parametrize("name", pickled.TRAINED)
def test_an_optimizer_and_its_schedule_train_on(name):
    optimizer, scheduler = load(name)
    # A fused schedule needs no step of its own.
    assert_trains_on((optimizer, None if name.endswith("-fused") else scheduler), pickled.TRAINED[name](STOCK))
    assert ("fused_schedule" in optimizer.state_dict()) == name.endswith("-fused")
    if scheduler:
        assert scheduler.state_dict()["last_epoch"] == 6


def test_an_optimizer_keeps_a_loaded_schedule_for_its_scheduler():
    optimizer = load("SGD-awaiting-its-scheduler")
    optim.lr_scheduler.CosineAnnealingLR(optimizer, 9, 0.01, fused=True)
    assert_trains_on((optimizer, None), pickled.trained("SGD", "CosineAnnealingLR", False, STOCK))


@pytest.mark.parametrize("name", pickled.LOSSES)
def test_a_loss_gives_monais_value_and_gradient(name):
    logits, labels = pickled.prediction(1)
    logits.requires_grad_()
    ours, stock = load(name)(logits, labels), pickled.loss(name, STOCK)(logits.double(), labels.double())
    torch.testing.assert_close(ours, stock.float())
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(stock, logits))


@pytest.mark.parametrize("name", pickled.METRICS)
def test_a_metric_adds_to_its_results(name):
    ours, stock = load(name), pickled.METRICS[name](STOCK)
    torch.testing.assert_close(ours.aggregate(), stock.aggregate())
    torch.testing.assert_close(pickled.score(ours, 1), pickled.score(stock, 1))
    assert len(ours) == 4


def assert_same_images(actual, expected):
    """In batches or samples, or in lists of them."""
    if isinstance(expected, list):
        assert expected
        for pair in zip(actual, expected, strict=True):
            assert_same_images(*pair)
        return
    for key in pickled.KEYS:
        assert type(actual[key]) is type(expected[key])
        torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=0)
        torch.testing.assert_close(actual[key].affine, expected[key].affine)


@pytest.mark.usefixtures("calls")  # nothing fuses without the extension
@pytest.mark.parametrize("name", pickled.DATASETS)
def test_a_data_set_serves_monais_batches_and_samples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours, stock = load(name), pickled.DATASETS[name](STOCK)
    assert_same_images(ours[0], stock[0])  # from the pickled random state, which a new loader replaces
    loader = pickled.loader("DataLoader", FASTCORE, ours, batch_size=2)
    expected = pickled.loader("DataLoader", STOCK, stock, batch_size=2)
    for seed in (2, 3):
        assert_same_images(pickled.epoch(loader, seed), pickled.epoch(expected, seed))
    assert_same_images(ours[-1], stock[-1])
    if isinstance(ours, data.CacheDataset):
        assert [step.fused for step in loader.explain()[1:]] == [True, True]
        assert ours.cache_info().nbytes < ours.cache_info().original_bytes
    else:
        assert len(list(tmp_path.glob("entries/*"))) == len(ours)
    ours.set_data(ours.data[1:3])
    stock = monai.data.Dataset(stock.data[1:3], stock.transform)
    assert_same_images(ours[1], stock[1])


@pytest.mark.usefixtures("calls")  # nothing fuses without the extension
@pytest.mark.parametrize("name", pickled.LOADERS)
def test_a_loader_serves_monais_next_epoch_and_resumes(name):
    ours, stock = load(name), pickled.LOADERS[name](STOCK)
    assert_same_images(pickled.epoch(ours, 2), pickled.epoch(stock, 2))
    assert [step.fused for step in ours.explain()[1:3]] == [True, True]
    resumed = load(name)
    resumed.load_state_dict(ours.state_dict())
    assert_same_images(pickled.epoch(resumed, 3), pickled.epoch(stock, 3))


def test_a_share_and_a_sampler_remember_their_rank():
    share, sampler = load("ThreadDataLoader-shard").dataset.data, load("DataLoaderX-validation").sampler
    assert (share.rank, share.world_size, list(sampler), len(sampler)) == (1, 2, [0, 3], 2)


def test_a_loader_carries_on_from_a_state_that_it_had_loaded():
    assert_same_images(list(load("DataLoader-resuming")), pickled.epoch(pickled.shuffling_loader(STOCK), 1)[1:])


def test_a_trainer_keeps_its_budgets():
    trainer = load("TrainerDataLoadingMixin")
    assert (trainer.nb_training_batches, trainer.get_val_dataloaders()) == (5, None)
    trainer.init_train_dataloader(SimpleNamespace(train_dataloader=lambda: range(20)))
    assert trainer.nb_training_batches == 10


def test_the_registries_find_and_add_classes():
    optimizers, schedulers = load("registries")
    assert (optimizers.get("AdamW"), schedulers.get("CosineLR")) == (optim.AdamW, optim.lr_scheduler.CosineLR)
    assert optimizers.get(optimizers.register(SimpleNamespace).__name__) is SimpleNamespace
    with pytest.raises(KeyError, match="no scheduler named"):
        schedulers.get("Cosine")


def test_reports_read_as_they_did():
    info, steps, choices = load("CacheInfo"), load("loader-explanation"), load("backend-explanation")
    assert (info.items, info.spilled, info.nbytes, info.original_bytes) == (4, 0, 1320 * (3 * 2 + 4 + 4), 1320 * 8 * 4)
    assert str(info).startswith("4 items")
    assert [(step.name, step.fused, step.depth) for step in steps[1:3]] == [
        ("RandCropByPosNegLabeld", True, 0),
        ("RandFlipd", True, 0),
    ]
    assert steps[3].reason in str(steps).splitlines()[3]
    assert choices["dice"] == backend.Choice("cpp", choices["dice"].reason)


def test_errors_keep_their_classes_and_messages():
    *errors, unknown_name = load("errors")
    kinds = (backend.BackendError, backend.BackendWarning, training.MisconfigurationException)
    assert [(type(error), str(error)) for error in errors] == [(kind, "a message") for kind in kinds]
    assert isinstance(unknown_name, KeyError)
    assert str(unknown_name).startswith("there is no optimizer named 'Adamm'")
