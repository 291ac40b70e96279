"""Objects that a release pickled after some use load, and carry on as torch's or MONAI's do. See `pickled.py`."""

import functools
import io
import pickle
import pkgutil
from types import SimpleNamespace

import monai
import numpy as np
import pytest
import torch

from fastcore import _moved, backend, data, nn, optim, patch, training
from tests import forks
from tests.formats import pickled
from tests.formats.pickled import FASTCORE, STOCK

ARCHIVES = pickled.archives()

pytestmark = pytest.mark.skipif(np.__version__.startswith("1."), reason="NumPy 1 cannot read the pickles of NumPy 2")

# What the pickles name. Each stays importable from there, and works with the attributes that the release gave it.
NAMED = {
    "_backends.schedule": "Schedule",
    "_backends.select": "BackendError BackendWarning Choice",
    "_config": "ConfigError",
    "_lazy.explain": "Explanation Step",
    "_lazy.voxel_index": "VoxelIndex",
    "_ops.errors": "BackendError BackendWarning",
    "_ops.select": "Choice",
    "data._augment.batch": "Explanation Step",
    "data._augment.lookup": "Voxels",
    "data._budget": "Budget",
    "data._cache": "CacheDataset CacheInfo",
    "data._caching.changes": "Outline",
    "data._caching.source_files": "Stamper",
    "data._loader": "DataLoader DataLoaderX ThreadDataLoader",
    "data._persistent": "PersistentDataset",
    "data._random_state": "Counted",
    "data._shard": "Share ValidationSampler",
    "data._storage": "Stored",
    "handlers": "HausdorffDistance MeanDice SurfaceDistance _identity",
    "inferers._sliding_window": "SlidingWindowInferer",
    "losses._dice": "DiceBceMultilabelLoss",
    "losses._family": "DiceCELoss DiceFocalLoss DiceLoss TverskyLoss",
    "metrics": "DiceMetric",
    "metrics._dice": "DiceMetric",
    "metrics._iou": "MeanIoU",
    "metrics._surface": "HausdorffDistanceMetric SurfaceDiceMetric SurfaceDistanceMetric",
    "nn._report": "LayerReport ModelReport",
    "optim._adam": "Adam AdamW",
    "optim._registry": "Registry",
    "optim._sgd": "SGD",
    "optim.lr_scheduler": "CosineAnnealingLR CosineAnnealingWarmRestarts CosineLR WarmupCosineSchedule",
    "patch._report": "Report",
    "training._budgets": "MisconfigurationException",
    "training._mixin": "TrainerDataLoadingMixin _no_loader",
    "transforms._components": "FillHoles KeepLargestConnectedComponent RemoveSmallObjects",
    "transforms._compose": "Compose",
    "transforms._discrete": "Activations AsDiscrete",
    "transforms._invert": "Invertd",
    "transforms._post_dictionary": " ".join(f"{name}d" for name in pickled.POST_PROCESSING),
}

# The releases' public classes, but for BackgroundGenerator: it holds a thread, and so could not be pickled.
RELEASED = {
    "backend": "BackendError BackendWarning Choice",
    "data": "CacheDataset CacheInfo DataLoader DataLoaderX PersistentDataset ThreadDataLoader ValidationSampler",
    "handlers": "HausdorffDistance MeanDice SurfaceDistance",
    "inferers": "SlidingWindowInferer",
    "losses": "DiceBceMultilabelLoss DiceCELoss DiceFocalLoss DiceLoss TverskyLoss",
    "metrics": "DiceMetric HausdorffDistanceMetric MeanIoU SurfaceDiceMetric SurfaceDistanceMetric",
    "nn": "LayerReport ModelReport",
    "optim": "Adam AdamW LR_SCHEDULER_REGISTRY OPTIMIZER_REGISTRY SGD",
    "optim.lr_scheduler": "CosineAnnealingLR CosineAnnealingWarmRestarts CosineLR WarmupCosineSchedule",
    "patch": "Report",
    "training": "MisconfigurationException TrainerDataLoadingMixin",
    "transforms": " ".join(["Compose", "Invertd", *pickled.TRANSFORMS]),
}


def read(name, version):
    return (ARCHIVES[version] / f"{name}.pickle").read_bytes()


def load(name, version="0.2"):
    return pickle.loads(read(name, version))


def each_pickle(*names):
    """Runs a test on each release's pickle of each name."""
    pairs = [(n, version) for n in names for version, zipped in ARCHIVES.items() if (zipped / f"{n}.pickle").exists()]
    assert {name for name, _ in pairs} == set(names)
    return pytest.mark.parametrize(("name", "version"), pairs)


def named_by(pickles):
    """{(module, name): what it is today}, for all of fastcore's that the pickles name."""
    found = {}

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            value = super().find_class(module, name)
            if module.startswith("fastcore"):
                found[module.removeprefix("fastcore."), name] = value
            return value

    for each in pickles:
        Recorder(io.BytesIO(each)).load()
    return found


@functools.cache
def named():
    return named_by(member.read_bytes() for archive in ARCHIVES.values() for member in archive.iterdir())


def test_the_list_of_names_is_what_the_pickles_hold():
    assert set(named()) == {(module, name) for module, names in NAMED.items() for name in names.split()}


def test_each_public_class_of_the_releases_has_a_pickle():
    public = [pkgutil.resolve_name(f"fastcore.{m}:{name}") for m, names in RELEASED.items() for name in names.split()]
    assert {value if isinstance(value, type) else type(value) for value in public} <= set(named().values())


def test_only_paths_that_pickles_name_are_kept():
    assert {old.removeprefix("fastcore.").partition(":")[0] for old in _moved.MOVED} <= set(NAMED)
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(b"cfastcore._backends.curves\nCurve\n.")
    with pytest.raises(AttributeError, match="Pixels"):
        pickle.loads(b"cfastcore.data._augment.lookup\nPixels\n.")


LOAD_FIRST = """
import os, pickle, sys, types
import monai

sys.modules["fastcore"] = package = types.ModuleType("fastcore")  # as without our __init__.py
package.__path__ = [os.path.abspath("fastcore")]
for module, name in {pairs}:
    if not os.fork():
        pickle.loads(f"c{{module}}\\n{{name}}\\n.".encode())
        os._exit(0)
    assert os.wait()[1] == 0, module
"""


def test_a_moved_class_can_be_the_first_that_a_process_loads():
    modules = sorted({old.partition(":")[0] for old in _moved.MOVED})
    by_package = {module.split(".")[1]: module for module in modules}.values()  # the top package makes it work
    forks.python(
        "-c", LOAD_FIRST.format(pairs=[(m, NAMED[m.removeprefix("fastcore.")].split()[0]) for m in by_package])
    )


def assert_trains_on(ours, stock):
    (params, rates), (expected_params, expected_rates) = pickled.train(*ours), pickled.train(*stock)
    torch.testing.assert_close(params, [param.float() for param in expected_params])
    assert rates == pytest.approx(expected_rates)


@each_pickle(*pickled.TRAINED)
def test_an_optimizer_and_its_schedule_train_on(name, version):
    optimizer, scheduler = load(name, version)
    # A fused schedule needs no step of its own.
    assert_trains_on((optimizer, None if name.endswith("-fused") else scheduler), pickled.TRAINED[name](STOCK))
    assert ("fused_schedule" in optimizer.state_dict()) == name.endswith("-fused")
    if scheduler:
        assert scheduler.state_dict()["last_epoch"] == 6


@each_pickle("SGD-awaiting-its-scheduler")
def test_an_optimizer_keeps_a_loaded_schedule_for_its_scheduler(name, version):
    optimizer = load(name, version)
    optim.lr_scheduler.CosineAnnealingLR(optimizer, 9, 0.01, fused=True)
    assert_trains_on((optimizer, None), pickled.trained("SGD", "CosineAnnealingLR", False, STOCK))


@each_pickle(*pickled.LOSSES)
def test_a_loss_gives_monais_value_and_gradient(name, version):
    logits, labels = pickled.prediction(1)
    logits.requires_grad_()
    ours, stock = load(name, version)(logits, labels), pickled.loss(name, STOCK)(logits.double(), labels.double())
    torch.testing.assert_close(ours, stock.float())
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(stock, logits))


@each_pickle(*pickled.METRICS)
def test_a_metric_adds_to_its_results(name, version):
    ours, stock = load(name, version), pickled.METRICS[name](STOCK)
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
@each_pickle(*pickled.DATASETS)
def test_a_data_set_serves_monais_batches_and_samples(name, version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours, stock = load(name, version), pickled.DATASETS[name](STOCK)
    assert_same_images(ours[0], stock[0])  # from the pickled random state, which a new loader replaces
    loader = pickled.loader("DataLoader", FASTCORE, ours, batch_size=2)
    expected = pickled.loader("DataLoader", STOCK, stock, batch_size=2)
    for seed in (2, 3):
        assert_same_images(pickled.epoch(loader, seed), pickled.epoch(expected, seed))
    assert_same_images(ours[-1], stock[-1])
    if isinstance(ours, data.CacheDataset):
        assert [step.fused for step in loader.explain()[-2:]] == [True, True]
        is_callers = version != "0.1.0" and not name.startswith("CacheDataset-own")  # those are read where they lie
        assert is_callers or ours.cache_info().nbytes < ours.cache_info().original_bytes
    else:
        assert len(list(tmp_path.glob("entries/*"))) == len(ours)
    ours.set_data(ours.data[1:3])
    stock = monai.data.Dataset(stock.data[1:3], stock.transform)
    assert_same_images(ours[1], stock[1])


@pytest.mark.usefixtures("calls")  # nothing fuses without the extension
@each_pickle(*pickled.LOADERS)
def test_a_loader_serves_monais_next_epoch_and_resumes(name, version):
    ours, stock = load(name, version), pickled.LOADERS[name](STOCK)
    assert_same_images(pickled.epoch(ours, 2), pickled.epoch(stock, 2))
    assert [step.fused for step in ours.explain()[1:3]] == [True, True]
    resumed = load(name, version)
    resumed.load_state_dict(ours.state_dict())
    assert_same_images(pickled.epoch(resumed, 3), pickled.epoch(stock, 3))


@pytest.mark.parametrize("version", ARCHIVES)
def test_a_share_and_a_sampler_remember_their_rank(version):
    share = load("ThreadDataLoader-shard", version).dataset.data
    sampler = load("DataLoaderX-validation", version).sampler
    assert (share.rank, share.world_size, list(sampler), len(sampler)) == (1, 2, [0, 3], 2)


@each_pickle("DataLoader-resuming")
def test_a_loader_carries_on_from_a_state_that_it_had_loaded(name, version):
    assert_same_images(list(load(name, version)), pickled.epoch(pickled.shuffling_loader(STOCK), 1)[1:])


@each_pickle("TrainerDataLoadingMixin")
def test_a_trainer_keeps_its_budgets(name, version):
    trainer = load(name, version)
    assert (trainer.nb_training_batches, trainer.get_val_dataloaders()) == (5, None)
    trainer.init_train_dataloader(SimpleNamespace(train_dataloader=lambda: range(20)))
    assert trainer.nb_training_batches == 10


@each_pickle("registries")
def test_the_registries_find_and_add_classes(name, version):
    optimizers, schedulers = load(name, version)
    assert (optimizers.get("AdamW"), schedulers.get("CosineLR")) == (optim.AdamW, optim.lr_scheduler.CosineLR)
    assert optimizers.get(optimizers.register(SimpleNamespace).__name__) is SimpleNamespace
    with pytest.raises(KeyError, match="no scheduler named"):
        schedulers.get("Cosine")


@pytest.mark.parametrize("version", ARCHIVES)
def test_reports_read_as_they_did(version):
    info = load("CacheInfo", "0.1.0")
    steps, choices = load("loader-explanation", version), load("backend-explanation", version)
    assert (info.items, info.spilled, info.nbytes, info.original_bytes) == (4, 0, 1320 * (3 * 2 + 4 + 4), 1320 * 8 * 4)
    assert str(info).startswith("4 items")
    assert [(step.name, step.fused, step.depth) for step in steps[1:3]] == [
        ("RandCropByPosNegLabeld", True, 0),
        ("RandFlipd", True, 0),
    ]
    assert steps[3].reason in str(steps).splitlines()[3]
    assert choices["dice"] == backend.Choice("cpp", choices["dice"].reason)


@each_pickle("errors")
def test_errors_keep_their_classes_and_messages(name, version):
    *errors, unknown_name = load(name, version)
    kinds = (backend.BackendError, backend.BackendWarning, training.MisconfigurationException)
    assert [(type(error), str(error)) for error in errors] == [(kind, "a message") for kind in kinds]
    assert isinstance(unknown_name, KeyError)
    assert str(unknown_name).startswith("there is no optimizer named 'Adamm'")


@each_pickle(*pickled.HANDLERS)
def test_a_handler_adds_to_its_results(name, version):
    ours, stock = load(name, version), pickled.HANDLERS[name](STOCK)
    assert pickled.update(ours, 1).compute() == pytest.approx(pickled.update(stock, 1).compute())
    assert len(ours.metric_fn) == 4


def test_a_handler_keeps_its_default_output_transform():
    logits, labels = pickled.prediction(0)
    for name, handler in zip(pickled.HANDLERS, load("handlers-with-defaults"), strict=True):
        handler.iteration_completed(SimpleNamespace(state=SimpleNamespace(output=((logits > 0).float(), labels))))
        torch.testing.assert_close(handler.metric_fn.aggregate(), pickled.handler(name, STOCK).metric_fn.aggregate())


@each_pickle(*pickled.TRANSFORMS)
def test_a_post_processing_transform_gives_monais_image(name, version):
    pair = load(name, version), pickled.TRANSFORMS[name](STOCK)
    ours, stock = (pickled.post_process(name.removesuffix("d"), transform) for transform in pair)
    torch.testing.assert_close(ours, stock)
    torch.testing.assert_close(ours.affine, stock.affine)


def assert_augments_on(ours, stock):
    results = []
    for compose, invert, stored in (ours, stock):
        sample, stored = compose(pickled.cases()[3]), monai.transforms.reset_ops_id(stored)  # ids end with a process
        results.append([sample, invert(sample), invert(stored), compose.inverse(stored)])
    for actual, expected in zip(*results, strict=True):
        for key in pickled.KEYS:
            torch.testing.assert_close(actual[key], expected[key])
            torch.testing.assert_close(actual[key].affine, expected[key].affine)


@pytest.mark.usefixtures("calls")  # nothing fuses without the extension
def test_a_compose_draws_on_and_inverts_a_stored_sample():
    compose, invert, sample = load("Compose")
    assert [step.name for step in compose.explain()] == [step.name for step in load("Compose-explanation")]
    assert_augments_on((compose, invert, sample), pickled.augmentation(STOCK))


def test_an_inferer_blends_with_its_stored_weights():
    ours, stock = load("SlidingWindowInferer"), pickled.inferer(STOCK)
    torch.testing.assert_close(ours(pickled.volume(), torch.exp), stock(pickled.volume(), torch.exp))


def assert_same_network(ours, stock):
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    torch.testing.assert_close(ours(pickled.volume()), stock(pickled.volume()), rtol=1e-4, atol=1e-4)


def test_an_accelerated_network_is_stored_as_the_stock_one():
    assert not named_by([read("accelerated-network", "0.2")])
    assert_same_network(nn.accelerate(load("accelerated-network")), pickled.network(STOCK))


def test_the_reports_of_a_network_and_of_the_patch_read_as_they_did():
    layers, report = load("network-explanation"), load("patch-report")
    assert [layer.name for layer in layers.layers if layer.replaced] == ["model.2.1.conv.unit0.conv"]
    assert str(layers).splitlines()[-1] == "1 of 16 layers are replaced"
    assert isinstance(report, patch.Report)
    assert (report.replaced, report.beyond_rounding) == ({"DiceLoss": 1}, [])
    assert str(report).startswith("fastcore replaced:\n  losses          DiceLoss      1 call")


@pytest.mark.parametrize("is_patched", [False, True])
def test_stock_objects_that_were_pickled_under_the_patch_carry_on(is_patched):
    assert not named_by([read("stock-objects-under-the-patch", "0.2")])
    ours, stock = load("stock-objects-under-the-patch"), pickled.stock_objects()
    logits, labels = pickled.prediction(1)
    if is_patched:
        patch.install(quiet=True)
    try:
        assert_same_images(pickled.epoch(ours["loader"], 2), pickled.epoch(stock["loader"], 2))
        assert_same_images(ours["cache"][1], stock["cache"][1])
        assert_augments_on(ours["augmentation"], stock["augmentation"])
        assert_same_network(ours["network"], stock["network"])
        torch.testing.assert_close(pickled.train(*ours["optimizer"]), pickled.train(*stock["optimizer"]))
        torch.testing.assert_close(ours["loss"](logits, labels), stock["loss"](logits, labels))
        torch.testing.assert_close(pickled.score(ours["metric"], 1), pickled.score(stock["metric"], 1))
    finally:
        patch.uninstall()
