"""A loader fuses the Compose of each kind of data set, and calls whatever a user has overridden."""

import inspect
import types

import monai.data
import pytest
import torch
from monai import transforms as T

import fastcore.data
import fastcore.transforms
from fastcore._compat.transforms import set_fired
from tests.data.pipelines import compare, volumes
from tests.data.samples import KEYS


def steps():
    return [T.Flipd(KEYS, 0), T.RandCropByPosNegLabeld(KEYS, "label", 7, num_samples=2), T.RandRotate90d(KEYS, 0.8)]


def epochs(package, dataset, **options):
    torch.manual_seed(0)
    dataset.transform.set_random_state(1)
    loader = package.DataLoader(dataset, batch_size=2, **options)
    return loader, [batch for _ in range(2) for batch in loader]


def persistent(package, compose, folder):
    if "track_meta" not in inspect.signature(monai.data.PersistentDataset).parameters:
        pytest.skip("this MONAI's entries lose their metadata")
    return package.PersistentDataset(volumes(), compose, folder, track_meta=True, weights_only=False)


QUIET = {"progress": False}
DATASETS = {
    "Dataset": lambda package, compose, folder: monai.data.Dataset(volumes(), compose),
    "CacheDataset": lambda package, compose, folder: package.CacheDataset(volumes(), compose, **QUIET),
    "partly cached": lambda package, compose, folder: package.CacheDataset(volumes(), compose, 2, **QUIET),
    "not cached": lambda package, compose, folder: package.CacheDataset(volumes(), compose, cache_rate=0, **QUIET),
    "cached at run time": lambda package, compose, folder: package.CacheDataset(volumes(), compose, runtime_cache=True),
    "SmartCacheDataset": lambda package, compose, folder: monai.data.SmartCacheDataset(
        volumes(), compose, 0.5, 2, **QUIET
    ),
    "PersistentDataset": persistent,
}


@pytest.mark.parametrize("package", [monai.data, fastcore.data], ids=["MONAI's", "ours"])
@pytest.mark.parametrize("name", DATASETS)
def test_each_kind_of_data_set_is_fused(calls, tmp_path, name, package):
    dataset = DATASETS[name](package, T.Compose(steps()), tmp_path / "ours")
    calls.clear()
    loader, ours = epochs(fastcore.data, dataset)
    assert set(calls) == {("cpp", "gather")}
    _, theirs = epochs(monai.data, DATASETS[name](monai.data, T.Compose(steps()), tmp_path / "theirs"))
    compare(ours, theirs)
    is_cached, is_ours = name not in ("Dataset", "not cached"), type(dataset).__module__.startswith("fastcore")
    expected = [(is_cached, is_ours or not is_cached), (False, True), (False, True)]
    assert [(step.cached, step.fused) for step in loader.explain()] == expected


@pytest.mark.parametrize("name", ["Dataset", "CacheDataset"])
def test_monais_data_sets_are_fused_in_worker_processes(calls, tmp_path, name):
    build = lambda: DATASETS[name](monai.data, T.Compose(steps()), tmp_path)  # noqa: E731
    compare(*(epochs(package, build(), num_workers=2)[1] for package in (fastcore.data, monai.data)))


def test_explain_shows_what_a_worker_process_met(calls):
    items = [item | {"label": item["label"][:, 1:]} for item in volumes()]
    dataset = monai.data.Dataset(items, [T.RandSpatialCropd(KEYS, 4), T.RandFlipd(KEYS)])
    loader, _ = epochs(fastcore.data, dataset, num_workers=1)
    assert str(loader.explain()) == "RandSpatialCropd: not fused, as its keys differ in size\nRandFlipd: fused"


def tagged(result):
    return [tagged(part) for part in result] if isinstance(result, list) else result | {"tag": 1}


def overriding(base, method):
    def override(self, argument):
        if method == "__getitems__":
            return [tagged(self[index]) for index in argument]
        return tagged(getattr(base, method)(self, argument))

    return override


METHODS = {
    "CacheDataset": ["__getitem__", "__getitems__", "_transform", "_load_cache_item"],
    "PersistentDataset": [
        "__getitem__",
        "__getitems__",
        "_transform",
        "_cachecheck",
        "_pre_transform",
        "_post_transform",
    ],
}


@pytest.mark.parametrize("package", [monai.data, fastcore.data], ids=["MONAI's", "ours"])
@pytest.mark.parametrize(("name", "method"), [(name, method) for name in METHODS for method in METHODS[name]])
def test_an_overridden_method_is_called(tmp_path, name, method, package):
    results = []
    for loaders, base in ((fastcore.data, getattr(package, name)), (monai.data, getattr(monai.data, name))):
        subclass = types.SimpleNamespace(**{name: type("Own", (base,), {method: overriding(base, method)})})
        # MONAI loads an item that it does not cache without `_load_cache_item`.
        kind = "partly cached" if name == "CacheDataset" else name
        dataset = DATASETS[kind](subclass, T.Compose(steps()[:2]), tmp_path / loaders.__name__)
        results.append(epochs(loaders, dataset)[1])
    assert "tag" in results[0][0]
    compare(*results)


def test_a_method_that_is_replaced_on_an_object_is_called(calls):
    flip = T.RandFlipd(KEYS, 0.0)
    flip.randomize = lambda data: set_fired(flip, True)
    turn = T.Rotate90d(KEYS)
    turn.rotator = lambda image, lazy: image
    dataset = fastcore.data.CacheDataset(volumes(), [flip, turn], progress=False)
    loader = fastcore.data.DataLoader(dataset)
    assert torch.equal(next(iter(loader))["image"][0], volumes()[0]["image"].flip(1, 2, 3))
    assert [step.fused for step in loader.explain()] == [False, False]
    dataset._transform = lambda index: index
    assert [int(batch) for batch in loader] == [0, 1, 2]


class OwnCompose(T.Compose):
    def __call__(self, *args, **kwargs):
        return tagged(super().__call__(*args, **kwargs))


def test_a_subclass_of_compose_is_called():
    loader, batches = epochs(fastcore.data, fastcore.data.CacheDataset(volumes(), OwnCompose(steps()), cache_num=1))
    assert all("tag" in batch for batch in batches)
    assert "OwnCompose" in loader.explain()[1].reason


@pytest.mark.parametrize("where", ["loader", "data set"])
def test_fuse_false_also_stops_fastcores_compose(calls, where):
    compose = fastcore.transforms.Compose([T.RandFlipd(KEYS, 1.0)])
    dataset = fastcore.data.CacheDataset(volumes(), compose, progress=False, fuse=where != "data set")
    loader, _ = epochs(fastcore.data, dataset, fuse=where != "loader")
    assert (calls, loader.explain()[0].reason) == ([], "fuse=False")


def test_fastcores_compose_fuses_in_a_users_own_data_set(calls):
    class Own(torch.utils.data.Dataset):
        transform = fastcore.transforms.Compose(steps())

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return self.transform(volumes()[index])

    loader, _ = epochs(fastcore.data, Own())
    assert calls
    assert all(step.fused for step in loader.explain())


def test_either_compose_finds_the_others_disk_cache_entries(tmp_path):
    for compose in (T.Compose, fastcore.transforms.Compose):
        list(fastcore.data.PersistentDataset(volumes(), compose([compose(steps()[0]), *steps()]), tmp_path))
        list(fastcore.data.PersistentDataset(volumes(), compose(steps()), tmp_path))
        assert len(list(tmp_path.glob("*.safetensors"))) == 6
