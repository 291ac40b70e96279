"""What a loader fuses, what it leaves as written, and how fused batches fit with the rest of MONAI."""

import warnings

import monai.data
import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import decollate_batch

import fastcore.data
from fastcore import backend as backends
from fastcore._lazy import voxel_index
from fastcore._ops import select
from fastcore.data import CacheDataset, DataLoader, DataLoaderX, ThreadDataLoader
from tests.data.pipelines import ANY, EXACT, both, compare, volumes
from tests.data.samples import KEYS, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(foregrounds|no available indices)")
fusing = pytest.mark.skipif(not select.extension(), reason="nothing is fused without the extension")


def test_a_host_cache_is_read_as_written_when_cuda_is_forced(monkeypatch, calls):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with backends.use("cuda"):
        compare(*both(volumes(), lambda: [EXACT["flip"](3), EXACT["crop"](3)])[1:])
    assert calls == []


@fusing
@pytest.mark.parametrize(("cached", "scans"), [([T.Flipd(KEYS, 0)], 1), ([], 3)], ids=["own", "the caller's"])
def test_foreground_is_found_compactly_and_once_if_it_cannot_change(monkeypatch, cached, scans):
    made, real = [], voxel_index._indices
    monkeypatch.setattr(voxel_index, "_indices", lambda *args: made.append(real(*args)) or made[-1])
    loader, *_ = both(volumes((20, 21, 22)), lambda: [*cached, EXACT["pos/neg"](3)], epochs=3)
    assert [found._bits.nbytes for found in made] == [20 * 21 * 22 // 8] * 2 * scans * len(loader.dataset)


class OwnFlip(T.RandFlipd):
    def __call__(self, data, lazy=None):
        data["image"] += 1
        return super().__call__(data, lazy)


def mixed():
    return [
        T.SpatialPadd(KEYS, 14),
        T.RandSpatialCropSamplesd(KEYS, 8, 2),
        T.Lambdad("image", lambda x: x / x.max()),
        T.RandFlipd(KEYS, 0.5),
        OwnFlip(KEYS, 0.5),
        T.RandCoarseDropoutd("image", 2, 2, prob=1.0),
        T.OneOf([T.RandRicianNoised("image", 1.0), T.RandAxisFlipd(KEYS, 1.0)]),
        T.RandAffined(KEYS, prob=0.5, mode=3, padding_mode="nearest"),
        T.RandSpatialCropd((*KEYS, "absent"), 6, allow_missing_keys=True),
    ]


def test_other_transforms_run_in_their_place_and_explain_says_why(calls):
    loader, ours, theirs = both(volumes(), mixed)
    compare(ours, theirs)
    assert {name for name, _ in calls} == {"cpp"}
    assert str(loader.explain()).splitlines() == [
        "SpatialPadd: cached, fused",
        "RandSpatialCropSamplesd: fused",
        "Lambdad: fused",
        "RandFlipd: fused",
        "OwnFlip: not fused, as it is a subclass of RandFlipd",
        "RandCoarseDropoutd: fused",
        "OneOf: fused",
        "  RandRicianNoised: not fused, as it has no rule",
        "  RandAxisFlipd: fused",
        "RandAffined: not fused, as its mode is 3, and not nearest or linear",
        "RandSpatialCropd: fused",
    ]


@fusing
def test_a_sample_that_does_not_fit_runs_as_written():
    items = [item | {"label": item["label"][:, 1:]} for item in volumes()]
    loader, ours, theirs = both(items, lambda: [T.RandSpatialCropd(KEYS, 99), T.RandFlipd("image", 0.5)])
    compare(ours, theirs)
    assert [(step.fused, step.reason) for step in loader.explain()] == [
        (False, "its keys differ in size"),
        (True, "it has a rule"),
    ]


@fusing
def test_uint16_arrays_and_fixed_angles_run_as_written():
    items = [{"image": (30 * np.arange(1600)).astype("u2").reshape(1, 40, 40)}]
    compare(*both(items, lambda: [T.RandSpatialCropd("image", 30), T.RandRotate90d("image", 1.0)])[1:])
    turn = lambda: [T.RandAffined(KEYS, prob=1.0, rotate_range=((np.pi / 2,) * 2,), mode="nearest")]  # noqa: E731
    loader, ours, theirs = both(volumes(), turn)
    compare(ours, theirs)
    assert "halfway" in loader.explain()[0].reason


def test_overlapping_crops_are_each_normalised_once():
    steps = [T.RandSpatialCropSamplesd(KEYS, 12, 4), T.NormalizeIntensityd("image", channel_wise=True)]
    for fuse in (True, False):
        for batch in DataLoader(CacheDataset(volumes(), steps, progress=False), fuse=fuse):
            assert batch["image"].mean((2, 3, 4)).abs().max() < 1e-5


def test_each_key_of_a_batch_is_one_call(calls):
    steps = [ANY[name](3) for name in ("pos/neg", "flip", "rotate", "affine zeros", "dropout", "scale", "shift")]
    next(iter(DataLoader(CacheDataset(volumes(), steps, progress=False), batch_size=3)))
    assert calls == [("cpp", "gather")] * 2


def test_a_lambda_costs_one_pass_over_its_own_key(calls):
    steps = [ANY["pos/neg"](3), ANY["flip"](3), T.Lambdad("image", lambda x: x / x.max()), ANY["rotate"](3)]
    next(iter(DataLoader(CacheDataset(volumes(), steps, progress=False), batch_size=3)))
    assert calls == [("cpp", "gather")] * 3 * 3  # for each item: the lambda's input, and each key into the batch


@pytest.mark.parametrize("shared", ["one transform twice", "one random state", "NumPy's global state"])
def test_transforms_that_share_a_random_state_draw_in_monais_order(shared):
    def steps():
        first, last = T.RandFlipd(KEYS, 0.5, 0), T.RandFlipd(KEYS, 0.5, 1)
        return [first, lambda d: d | {"draw": np.random.rand()}, first if "twice" in shared else last]

    results = []
    for package in (fastcore.data, monai.data):
        compose = T.Compose(steps())
        loader = package.DataLoader(package.CacheDataset(volumes(), compose, progress=False), batch_size=3)
        compose.set_random_state(1)
        np.random.seed(2)
        if "state" in shared:
            compose.transforms[0].R = np.random.rand.__self__ if "global" in shared else compose.transforms[2].R
        results.append([batch for _ in range(3) for batch in loader])
    compare(*results)


@pytest.mark.parametrize("why", ["fuse=False", "the Compose is lazy", "not available"])
def test_it_can_be_off(monkeypatch, calls, why):
    if why == "not available":
        monkeypatch.setitem(select._load_errors, ("gather", "cpp"), "missing")
        monkeypatch.setattr(select, "_warned", {"cpp"})
    dataset = CacheDataset(volumes(), T.Compose([T.RandFlipd(KEYS, 1.0)], lazy="lazy" in why), progress=False)
    loader = DataLoader(dataset, fuse=why != "fuse=False")
    assert next(iter(loader))["image"].applied_operations[0][0]["class"] == "RandFlipd"
    assert (calls, why in loader.explain()[0].reason) == ([], True)


@pytest.mark.parametrize("kind", [DataLoader, ThreadDataLoader])
@fusing
def test_worker_processes(kind):
    compare(*both(volumes(), lambda: [EXACT["pos/neg"](3), EXACT["rotate"](3)], kind, num_workers=2)[1:])


def test_subsets_and_other_collation(calls):
    results = []
    for make, cache in ((DataLoaderX, CacheDataset), (torch.utils.data.DataLoader, monai.data.CacheDataset)):
        parts = [
            cache(volumes(), T.Compose(EXACT["crop"](3)).set_random_state(n), cache_num=n, progress=False)
            for n in (1, 2)
        ]
        whole = torch.utils.data.Subset(torch.utils.data.ConcatDataset(parts), [5, 0, 3, 2, -1])
        results.append(list(make(whole, batch_size=2, collate_fn=monai.data.pad_list_data_collate)))
    compare(*results)
    assert calls


def test_a_batch_decollates_and_leaves_the_cache_alone():
    loader, ours, theirs = both(volumes(), lambda: [T.RandFlipd(KEYS, 0.5)], shuffle=False)
    for actual, expected in zip(decollate_batch(ours[0]), decollate_batch(theirs[0]), strict=True):
        assert actual["image"].meta["filename_or_obj"] == expected["image"].meta["filename_or_obj"]
        torch.testing.assert_close(actual["image"].affine, expected["image"].affine)
        actual["image"].zero_(), actual["image"].affine.zero_(), actual["extra"]["w"].zero_()
    loader.dataset.transform = T.Compose()
    assert_same(list(loader.dataset), volumes())


@fusing
def test_monai_inverts_a_fused_batch():
    steps = lambda: [T.SpatialPadd(KEYS, 30), T.RandFlipd(KEYS, 0.5), T.RandRotate90d(KEYS, 0.9)]  # noqa: E731
    loader = both(volumes(), steps, shuffle=False)[0]
    compose = loader.dataset.transform
    for invert in (compose.inverse, T.Invertd("image", compose, "image")):
        for item, original in zip(decollate_batch(next(iter(loader))), volumes(), strict=False):
            restored = invert(item)["image"]
            assert torch.equal(restored, original["image"])
            torch.testing.assert_close(restored.affine, original["image"].affine)


def test_a_volume_smaller_than_the_crop():
    compare(*both(volumes(), lambda: [T.RandSpatialCropd(KEYS, 15)])[1:])
    compare(*both(volumes(), lambda: [T.RandCropByPosNegLabeld(KEYS, "label", 15, allow_smaller=True)])[1:])
    with pytest.raises(RuntimeError, match="applying transform") as raised:
        both(volumes(), lambda: [T.RandCropByPosNegLabeld(KEYS, "label", 15)])
    assert "ROI is larger than the image size" in str(raised.value.__cause__)
    with pytest.raises(RuntimeError, match="pad_list_data_collate"), warnings.catch_warnings():
        both(volumes(), lambda: [T.RandSpatialCropd(KEYS, 2, random_size=True)])
