"""Compose, caches and loaders."""

import copy
import inspect
import pickle

import monai.data as D
import pytest
import torch
from monai import transforms as T
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset

import fastcore.data
from fastcore import patch
from fastcore._targets.monai import seeding
from fastcore._targets.monai.datasets.storage import Stored
from tests.patch.comparing import assert_same, cases, patched, same_as_stock, seeded
from tests.support import LOOPBACK

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|multi-threaded)")
KEYS = ["image", "label"]
LOADER = "DataLoader(RandCropByPosNegLabeld ... OneOf)"


def crop():
    return T.RandCropByPosNegLabeld(KEYS, "label", (10, 10, 8), num_samples=2)


def pipeline(*more):
    choice = T.OneOf([T.RandGaussianNoised("image", 1.0), T.RandShiftIntensityd("image", 0.3, prob=1.0)])
    return T.Compose([T.SpatialPadd(KEYS, 15), crop(), T.RandFlipd(KEYS, 0.5), *more, choice])


def cache(kind=D.CacheDataset, **options):
    return kind(cases(), pipeline(), progress=False, **options)


def epochs(loader):
    return [*loader, *loader], torch.rand(1)


class Weighted(D.CacheDataset):
    def __getitem__(self, index):
        return [sample | {"weight": index} for sample in super().__getitem__(index)]


DATASETS = {
    "plain": lambda: D.Dataset(cases(), pipeline()),
    "cache": cache,
    "partial": lambda: cache(cache_num=2),
    "by hash": lambda: cache(hash_as_key=True, hash_func=lambda item: str(item["image"].sum().item()).encode()),
    "at run time": lambda: cache(runtime_cache=True),
    "not copied": lambda: cache(copy_cache=False),
    "subclass": lambda: cache(Weighted),
    "joined": lambda: ConcatDataset([Subset(cache(), [2, 0]), D.Dataset(cases(1), pipeline())]),
    "drop-in": lambda: cache(fastcore.data.CacheDataset),
}


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("name", DATASETS)
def test_a_data_set_gives_monais_samples_and_batches(calls, name, check):
    def program():
        dataset = DATASETS[name]()
        return list(dataset), dataset[-1], epochs(D.DataLoader(dataset, batch_size=2, shuffle=True))

    assert same_as_stock(program, check=check).warnings == []
    assert {backend for backend, _ in calls} == {"cpp"}


@pytest.mark.parametrize(
    "build",
    [
        lambda dataset: D.DataLoader(dataset, 2, shuffle=True),
        lambda dataset: D.DataLoader(dataset, 1, persistent_workers=True),
        lambda dataset: D.ThreadDataLoader(dataset),
        lambda dataset: DataLoader(dataset, collate_fn=D.pad_list_data_collate),
    ],
    ids=["workers", "persistent workers", "thread", "torch's"],
)
def test_a_loader_gives_its_own_batches_and_its_workers_are_in_the_report(build):
    report = same_as_stock(lambda: epochs(build(cache())), check=True)
    assert report.replaced[LOADER] == 6
    assert LOADER in report.differences


def test_a_smart_cache_replaces_its_items():
    def program():
        dataset = D.SmartCacheDataset(cases(4), pipeline(), 0.5, 2, progress=False)
        dataset.start()
        results = [(list(D.DataLoader(dataset)), dataset.update_cache()) for _ in range(3)]
        dataset.shutdown()
        return results

    assert "SmartCacheDataset" in same_as_stock(program).replaced


def test_a_persistent_data_set_keeps_monais_files(tmp_path):
    items = [{key: value.numpy() for key, value in case.items()} for case in cases()]

    def program(folder):
        return lambda: list(D.DataLoader(D.PersistentDataset(items, pipeline(), tmp_path / folder), collate_fn=len))

    seeded(program("stock"))
    assert LOADER in patched(program("patched"))[1].replaced
    stock, ours = (
        {f.name: torch.load(f) for f in sorted((tmp_path / name).iterdir())} for name in ("stock", "patched")
    )
    assert len(stock) == 3
    assert_same(ours, stock, 0)


def test_a_cache_is_compact_and_pickles_and_copies_as_monais():
    stock = cache()._cache
    patch.install()
    dataset = cache()
    assert {slot["label"].values.dtype for slot in dataset._cache.slots} == {torch.uint8}
    dataset[0]
    pickled = pickle.dumps(dataset)
    assert b"fastcore." not in pickled
    assert_same([pickle.loads(pickled)._cache, copy.deepcopy(dataset)._cache], [stock, stock], 0)
    assert all(type(slot["label"]) is Stored for slot in dataset._cache.slots)
    patch.uninstall()
    assert_same(dataset._cache, stock, 0)


def test_writing_into_the_cache_or_into_the_programs_arrays_shows_in_later_samples():
    def program():
        items = [{key: value.as_tensor() for key, value in case.items()} for case in cases()]
        shared, own = D.CacheDataset(items, [T.RandFlipd(KEYS, 0.5)], progress=False), cache()
        before = list(D.DataLoader(shared)), list(D.DataLoader(own))
        items[1]["label"].numpy()[:] = 2
        own._cache[1]["image"] += 5
        return before, list(D.DataLoader(shared)), list(D.DataLoader(own))

    same_as_stock(program)


def test_classes_and_seeding_are_monais():
    patch.install()
    compose = pipeline()
    assert type(compose) is T.Compose
    assert isinstance(compose.transforms[-1], T.Compose)
    compose(cases()[0])
    assert type(pickle.loads(pickle.dumps(compose))) is T.Compose


def test_a_lazy_compose_is_left_to_monai():
    report = same_as_stock(lambda: T.Compose([T.Flip(0), T.Zoom(1.2)], lazy=True)(cases()[0]["image"]), 0)
    assert report.fallbacks == {"Compose(Flip, Zoom)": ["the Compose is lazy"]}


def test_a_check_runs_the_programs_own_transform_once_and_leaves_unseeded_draws_alone():
    def program():
        seen, unseeded = [], T.Compose([T.RandGaussianNoised("image", 1.0)])
        del unseeded.transforms[0].rand_gaussian_noise.R
        T.Randomizable.R.seed(0)
        transform = pipeline(lambda item: seen.append(item["image"].sum().item()) or item, unseeded)
        return epochs(D.DataLoader(D.CacheDataset(cases(), transform, progress=False))), seen

    report = same_as_stock(program, 1e-4, check=True)
    assert report.differences.keys() == {"Compose(SpatialPadd)", "CacheDataset", LOADER}
    assert report.fallbacks[LOADER] == ["<lambda> is not fused, as it has no rule"]


REQUIRED = {"spatial_size": (6, 6, 6), "roi_size": (6, 6, 6), "holes": 2, "factors": 0.3, "offsets": 0.2, "offset": 0.2}
REQUIRED |= {"factor": 2, "gamma": 1.3, "threshold": 0.5, "sigma": 1.0, "radius": 1, "alpha": 0.5, "zoom": 1.2}
REQUIRED |= {"lower": 5, "upper": 95, "b_min": 0, "b_max": 1, "a_min": 0, "a_max": 2, "angle": 0.3, "func": torch.sin}


def dictionary_transforms():
    """Those of MONAI's that can be built from REQUIRED and do no I/O. Some options make one write in place."""
    kinds = {kind for kind in vars(T).values() if inspect.isclass(kind) and issubclass(kind, T.MapTransform)}
    for kind in sorted(kinds, key=str):
        parameters = inspect.signature(kind).parameters
        needed = [name for name, p in parameters.items() if p.default is p.empty and name not in ("keys", "kwargs")]
        if set(needed) <= REQUIRED.keys() and not any(word in kind.__name__ for word in ("Save", "Stats", "Load")):
            options = {name: REQUIRED[name] for name in needed} | ({"prob": 1.0} if "prob" in parameters else {})
            for flag in [{}, *({name: True} for name in ("channel_wise", "nonzero") if name in parameters)]:
                yield kind, options | flag


@pytest.mark.filterwarnings("ignore")
def test_monais_dictionary_transforms_after_overlapping_crops():
    def program():
        results = {}
        for kind, options in dictionary_transforms():
            try:
                samples = T.Compose([crop(), T.Compose([kind("image", **options)])])(cases(1)[0])
                results[f"{kind.__name__}{options}"] = [sample["image"] for sample in samples if type(sample) is dict]
            except Exception as error:
                results[f"{kind.__name__}{options}"] = type(error)
        assert sum(type(result) is list for result in results.values()) > 80
        return results

    report = same_as_stock(program, 2e-4)
    assert any(text.startswith("NormalizeIntensityd writes in place") for text in report.warnings)


@pytest.mark.parametrize(("function", "count"), [(lambda image: image.mul_(2), 1), (lambda image: image * 2, 0)])
def test_a_programs_transform_that_writes_into_crops_is_warned_of(function, count):
    for transform in (T.Lambdad("image", function), lambda item: item | {"image": function(item["image"])}):
        report = patched(lambda: T.Compose([crop(), transform])(cases(1)[0]))[1]  # noqa: B023
        assert ["writes in place after a crop" in text for text in report.warnings] == [True] * count


def test_unseeded_workers_still_repeat_their_draws_and_are_warned_of():
    def program():
        loader = DataLoader(cache(), num_workers=1, collate_fn=D.list_data_collate)
        first, second = list(loader), list(loader)
        assert_same(first, second, 0)
        return first

    assert same_as_stock(program).warnings == [seeding.SAME_WORKERS]


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_samplers_epoch_is_not_advanced_and_is_warned_of(sets_epoch):
    def program():
        loader = D.DataLoader(range(8), sampler=DistributedSampler(range(8), 2, 0))
        return [(loader.sampler.set_epoch(epoch) if sets_epoch else None, list(loader)) for epoch in range(3)]

    assert same_as_stock(program).warnings == ([] if sets_epoch else [seeding.SAME_ORDER])


@pytest.mark.parametrize("other_seed", [0, 1])
def test_ranks_with_one_seed_are_warned_of(other_seed, tmp_path, monkeypatch):
    """Each installation stands for one rank. They share the process group's store."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        ranks = [patched(lambda: (torch.manual_seed(s), iter(D.DataLoader(cache()))))[1] for s in (0, other_seed)]  # noqa: B023
    finally:
        torch.distributed.destroy_process_group()
    assert [report.warnings for report in ranks] == [[], [] if other_seed else [seeding.SAME_RANKS]]
