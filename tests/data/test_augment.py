"""Fused augmentation gives MONAI's batches for the same seed, on every backend."""

import copy
import json
import os
import pickle
import warnings
from pathlib import Path

import monai.data
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import MetaTensor, decollate_batch

from fastcore import backend as backends
from fastcore._backends import select
from fastcore.data import CacheDataset, DataLoader, DataLoaderX, ThreadDataLoader
from tests.data.samples import KEYS, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(foregrounds|no available indices)")


@pytest.fixture(autouse=True)
def tracking_ends():
    yield
    monai.data.set_track_meta(True)


def volumes(shape=(13, 12, 21), dtype=torch.float32, label_dtype=torch.float32, channels=1, wrap=MetaTensor):
    generator, rank = torch.Generator().manual_seed(1), len(shape)
    affine = torch.eye(rank + 1).double()
    affine[:rank] += torch.rand(rank, rank + 1, generator=generator)
    items = []
    for index in range(3):
        image = torch.rand(2, *shape, generator=generator) * (1 if dtype.is_floating_point else 50)
        label = (torch.rand(channels, *shape, generator=generator) > 0.8).to(label_dtype)
        meta = {"filename_or_obj": f"{index}.nii", "pixdim": np.ones(8, np.float32)}
        pair = [
            MetaTensor(t, affine.clone(), copy.deepcopy(meta)) if wrap is MetaTensor else wrap(t)
            for t in (image.to(dtype), label)
        ]
        items.append(dict(zip(KEYS, pair, strict=True)) | {"id": index, "extra": {"name": "a", "w": torch.ones(2)}})
    return items


def both(items, steps, kind=DataLoader, device="cpu", epochs=2, **options):
    """Our loader, its batches, and MONAI's."""
    results = []
    for make, cache, extra in (
        (kind, CacheDataset, {"device": device}),
        (monai.data.DataLoader, monai.data.CacheDataset, {}),
    ):
        torch.manual_seed(3)
        dataset = cache(pickle.loads(pickle.dumps(items)), T.Compose(steps()), progress=False, **extra)
        loader = make(dataset, **{"batch_size": 2, "shuffle": True} | options)
        results += [loader, [batch for _ in range(epochs) for batch in loader]]
    return results[0], results[1], results[3]


def compare(ours, theirs, atol=0.0, ties=0.0):
    wrong = total = 0
    for actual, expected in zip(ours, theirs, strict=True):
        assert list(actual) == list(expected)
        for key, value in expected.items():
            if key not in KEYS:
                assert_same(actual[key], value, key)
                continue
            got = actual[key]
            assert (type(got), got.dtype, got.shape, got.is_contiguous()) == (
                type(value),
                value.dtype,
                value.shape,
                True,
            )
            differ = ~torch.isclose(
                torch.as_tensor(got).cpu().double(), torch.as_tensor(value).double(), rtol=0, atol=atol
            )
            wrong, total = wrong + differ.sum().item(), total + differ.numel()
            if isinstance(value, MetaTensor):
                assert got.is_batch
                assert got.meta.keys() == value.meta.keys()
                for name, entry in value.meta.items():
                    if name == "pixdim":
                        # In MONAI, the crops of one image write their spacings into one shared array.
                        spacing = got.meta["affine"][:, :3, :3].norm(dim=1).float()
                        assert all(
                            torch.allclose(own[1:4], new) or own.eq(1).all()
                            for own, new in zip(got.meta[name], spacing, strict=True)
                        )
                    elif name == "affine":
                        torch.testing.assert_close(got.meta[name], entry, rtol=1e-5, atol=1e-4)
                    else:
                        assert_same(got.meta[name], entry, name)
    assert wrong <= ties * total


def check(backend, items, steps, atol=0.0, ties=0.0, **options):
    loader, ours, theirs = both(items, steps, device=backend.device, **options)
    assert set(backend.ran()) == {"gather"}
    assert all(step.fused or step.reason == "it is cached" for step in loader.explain()), loader.explain()
    compare(ours, theirs, atol, ties)


def sizes(rank, *lengths):
    return lengths[:rank]


EXACT = {
    "crop": lambda rank: T.RandSpatialCropd(KEYS, sizes(rank, 7, 7, -1)),
    "centre": lambda rank: T.RandSpatialCropd(KEYS, 6, random_center=False),
    "crops": lambda rank: T.RandSpatialCropSamplesd(KEYS, 7, 2),
    "pos/neg": lambda rank: T.RandCropByPosNegLabeld(KEYS, "label", 7, num_samples=2, allow_smaller=True),
    "pos/neg, image": lambda rank: T.RandCropByPosNegLabeld(
        KEYS, "label", 6, image_key="image", image_threshold=0.3, allow_smaller=True
    ),
    "classes": lambda rank: T.RandCropByLabelClassesd(KEYS, "label", 6, num_classes=2, allow_smaller=True),
    "few of each class": lambda rank: T.RandCropByLabelClassesd(
        KEYS, "label", 6, num_classes=2, max_samples_per_class=5, allow_smaller=True
    ),
    "flip": lambda rank: T.RandFlipd(KEYS, 0.7, -1),
    "flip all": lambda rank: T.RandFlipd("image", 0.7),
    "axis flip": lambda rank: T.RandAxisFlipd(KEYS, 0.7),
    "rotate": lambda rank: T.RandRotate90d(KEYS, 0.8),
    "rotate last": lambda rank: T.RandRotate90d(KEYS, 0.8, spatial_axes=(rank - 1, 0)),
    "dropout": lambda rank: T.RandCoarseDropoutd(KEYS, 2, 2, fill_value=1, max_holes=4, max_spatial_size=5, prob=0.7),
    "one of": lambda rank: T.OneOf(
        [T.RandFlipd(KEYS, 1.0, 0), T.Compose([T.RandFlipd(KEYS, 0.5, 1), T.RandAxisFlipd(KEYS, 1.0)])]
    ),
}
INTENSITY = {
    "scale": lambda rank: T.RandScaleIntensityd("image", 0.3, 0.7),
    "scale each": lambda rank: T.RandScaleIntensityd("image", 0.3, 0.7, channel_wise=True),
    "shift": lambda rank: T.RandShiftIntensityd("image", 0.3, prob=0.7),
    "shift each": lambda rank: T.RandShiftIntensityd("image", 0.3, prob=0.7, channel_wise=True),
    "cast": lambda rank: T.EnsureTyped(KEYS, dtype=(torch.float32, np.uint8)),
}


def affine(mode, padding, **options):
    ranges = {"rotate_range": (0.5,) * 3, "translate_range": (9, 2), "scale_range": (0.3, 0.3)}
    return lambda rank: T.RandAffined(KEYS, prob=0.7, mode=mode, padding_mode=padding, **ranges | options)


def distortion(mode, padding):
    return lambda rank: T.RandGridDistortiond(KEYS, 3, 0.7, 0.3, mode, padding)


PADDINGS = ["zeros", "border", "reflection"]
SHAPES = {3: (13, 12, 21), 2: (19, 300)}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("rank", [2, 3])
def test_crops_flips_and_rotations_are_exact(backend, name, rank):
    check(backend, volumes(SHAPES[rank]), lambda: [EXACT[name](rank)], batch_size=1)


@pytest.mark.parametrize("warp", [affine, distortion])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("rank", [2, 3])
def test_resampling(backend, warp, padding, rank):
    items = volumes(SHAPES[rank])
    check(backend, items, lambda: [warp("bilinear", padding)(rank)], atol=1e-4)
    check(backend, items, lambda: [warp("nearest", padding)(rank)], ties=1e-3)


def test_an_affine_to_another_size(backend):
    steps = lambda: [T.RandAffined(KEYS, (9, 30, 7), 1.0, 0.4, 0.1, mode=("bilinear", "nearest"))]  # noqa: E731
    check(backend, volumes(), steps, atol=1e-4, ties=1e-3)


ANY = EXACT | INTENSITY | {f"{w.__name__} {p}": w("bilinear", p) for w in (affine, distortion) for p in PADDINGS}


@given(
    names=st.lists(st.sampled_from(sorted(ANY)), min_size=1, max_size=6),
    shape=st.lists(st.integers(8, 19), min_size=2, max_size=3),
    label_dtype=st.sampled_from([torch.float32, torch.uint8, torch.int64]),
    channels=st.sampled_from([1, 2]),
    wrap=st.sampled_from([MetaTensor, torch.as_tensor, np.asarray]),
    tracked=st.booleans(),
)
@settings(max_examples=40)
def test_any_pipeline(backend, names, shape, label_dtype, channels, wrap, tracked):
    # MONAI cannot collate the lists of lists that two multi-sample crops make. A resampled label has no exact
    # foreground, nor an exact cast.
    many = [name for name in names if name in ("crops", "classes", "few of each class") or "pos/neg" in name]
    warped = any(name not in EXACT | INTENSITY for name in names)
    names = (
        many[:1] + [n for n in names if n not in many and not (warped and n == "cast")]
        if warped
        else [n for i, n in enumerate(names) if n not in many or i == names.index(many[0])]
    )
    monai.data.set_track_meta(tracked)
    items = volumes(shape, label_dtype=label_dtype, channels=channels, wrap=wrap)
    atol = 1e-4 if warped else 1e-6 if INTENSITY.keys() & names else 0
    steps = lambda: [T.RandFlipd(KEYS, 0.0), *(ANY[name](len(shape)) for name in names)]  # noqa: E731
    _, ours, theirs = both(items, steps, device=backend.device, batch_size=None, collate_fn=lambda item: item)
    if label_dtype == torch.int64:  # too small to be narrowed, it is left to reference
        backend.calls[:] = [call for call in backend.calls if call[0] == backend.name]
    assert set(backend.ran()) == {"gather"}
    single = lambda items: [monai.data.list_data_collate([s]) for i in items for s in (i if type(i) is list else [i])]  # noqa: E731
    compare(single(ours), single(theirs), atol)


DTYPES = [torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(backend, dtype):
    moves = lambda: [T.RandFlipd(KEYS, 0.5, 2), T.RandRotate90d(KEYS, 0.5, spatial_axes=(1, 2))]  # noqa: E731
    _, ours, theirs = both(volumes((5, 17, 17), dtype, torch.bool), moves, device=backend.device)
    compare(ours, theirs)
    backend.calls.clear()
    there_and_back = [T.EnsureTyped("image", dtype=dtype), T.EnsureTyped("image", dtype=torch.float32)]
    items = [item | {"image": 99 * item["image"]} for item in volumes((5, 17, 17))]
    for casts in (there_and_back[:1], there_and_back):
        compare(*both(items, lambda casts=casts: [*moves(), *casts], device=backend.device)[1:])


def test_intensity_on_integers_is_truncated_as_in_monai(backend):
    steps = lambda: [T.RandShiftIntensityd("image", (1, 9), prob=1), T.RandScaleIntensityd("image", 0.3, 1)]  # noqa: E731
    check(backend, volumes(dtype=torch.int16), steps, atol=1e-5)


@pytest.mark.parametrize("by_class", [False, True])
def test_the_users_indices_are_used(backend, by_class):
    def steps():
        thin = T.Lambdad(("label_fg_indices", "label_bg_indices"), lambda indices: indices[::3])
        if by_class:
            crop = T.RandCropByLabelClassesd(KEYS, "label", 4, (1, 3), indices_key="label_cls_indices", num_samples=3)
            return [T.ClassesToIndicesd("label", num_classes=2, max_samples_per_class=9), crop]
        keys = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
        return [T.FgBgToIndicesd("label"), thin, T.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=3, **keys)]

    check(backend, volumes(), steps)


@pytest.mark.parametrize("wrap", [np.asarray, torch.as_tensor])
def test_the_background_of_a_uint8_label_is_monais(backend, wrap):
    crop = lambda: [T.RandCropByPosNegLabeld(KEYS, "label", 1, num_samples=20)]  # noqa: E731
    check(backend, volumes(label_dtype=torch.uint8, wrap=wrap), crop)


def test_a_host_cache_is_read_as_written_when_cuda_is_forced(monkeypatch, calls):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with backends.use("cuda"):
        compare(*both(volumes(), lambda: [EXACT["crop"](3)])[1:])
    assert calls == []


def test_foreground_is_found_once_and_compactly(monkeypatch):
    from fastcore.data._augment import lookup

    made, real = [], lookup._voxels
    monkeypatch.setattr(lookup, "_voxels", lambda *args: made.append(real(*args)) or made[-1])
    loader, *_ = both(volumes((20, 21, 22)), lambda: [EXACT["pos/neg"](3)], epochs=3)
    assert [found._bits.nbytes for found in made] == [20 * 21 * 22 // 8] * 2 * len(loader.dataset)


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
        T.OneOf([T.RandGaussianNoised("image", 1.0), T.RandAxisFlipd(KEYS, 1.0)]),
        T.RandAffined(KEYS, prob=0.5, mode=3, padding_mode="nearest"),
        T.RandSpatialCropd((*KEYS, "absent"), 6, allow_missing_keys=True),
    ]


def test_other_transforms_run_in_their_place_and_explain_says_why(calls):
    loader, ours, theirs = both(volumes(), mixed)
    compare(ours, theirs)
    assert {name for name, _ in calls} == {"cpp"}
    assert str(loader.explain()).splitlines() == [
        "SpatialPadd: not fused, as it is cached",
        "RandSpatialCropSamplesd: fused",
        "Lambdad: not fused, as it has no rule",
        "RandFlipd: fused",
        "OwnFlip: not fused, as it is a subclass of RandFlipd",
        "RandCoarseDropoutd: not fused, as its fill_value is not one number",
        "OneOf: fused",
        "  RandGaussianNoised: not fused, as it has no rule",
        "  RandAxisFlipd: fused",
        "RandAffined: not fused, as it uses mode 3",
        "RandSpatialCropd: fused",
    ]


def test_a_sample_that_does_not_fit_runs_as_written():
    items = [item | {"label": item["label"][:, 1:]} for item in volumes()]
    loader, ours, theirs = both(items, lambda: [T.RandSpatialCropd(KEYS, 99), T.RandFlipd("image", 0.5)])
    compare(ours, theirs)
    assert [(step.fused, step.reason) for step in loader.explain()] == [
        (False, "its keys differ in size"),
        (True, "it has a rule"),
    ]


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


@pytest.mark.parametrize("why", ["fuse=False", "the Compose is lazy", "not available"])
def test_it_can_be_off(monkeypatch, calls, why):
    if why == "not available":
        monkeypatch.setitem(select._faults, ("gather", "cpp", torch.device("cpu")), "missing")
        monkeypatch.setattr(select, "_warned", {"cpp"})
    dataset = CacheDataset(volumes(), T.Compose([T.RandFlipd(KEYS, 1.0)], lazy="lazy" in why), progress=False)
    loader = DataLoader(dataset, fuse=why != "fuse=False")
    assert next(iter(loader))["image"].applied_operations[0][0]["class"] == "RandFlipd"
    assert (calls, why in loader.explain()[0].reason) == ([], True)


@pytest.mark.parametrize("kind", [DataLoader, ThreadDataLoader])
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


def test_inverting_names_the_way_out():
    loader, (batch, *_), _ = both(volumes(), lambda: [T.SpatialPadd(KEYS, 30), T.RandFlipd(KEYS, 0.5)])
    compose, item = loader.dataset.transform, decollate_batch(batch)[0]
    for invert in (compose.inverse, compose.transforms[1].inverse, T.Invertd("image", compose, "image")):
        with pytest.raises(RuntimeError, match="fuse=False"):
            invert(item)


def test_a_volume_smaller_than_the_crop():
    compare(*both(volumes(), lambda: [T.RandSpatialCropd(KEYS, 15)])[1:])
    compare(*both(volumes(), lambda: [T.RandCropByPosNegLabeld(KEYS, "label", 15, allow_smaller=True)])[1:])
    with pytest.raises(RuntimeError, match="applying transform") as raised:
        both(volumes(), lambda: [T.RandCropByPosNegLabeld(KEYS, "label", 15)])
    assert "ROI is larger than the image size" in str(raised.value.__cause__)
    with pytest.raises(RuntimeError, match="pad_list_data_collate"), warnings.catch_warnings():
        both(volumes(), lambda: [T.RandSpatialCropd(KEYS, 2, random_size=True)])


@pytest.mark.parametrize("column", range(13))
@pytest.mark.parametrize("change", [-(2**40), 2**20 + 1])
def test_the_extension_checks_each_plan(column, change):
    from fastcore._backends.gather import Plan, tables

    source, out = torch.ones(2, 3, 4, 5), torch.empty(1, 2, 3, 4, 5)
    rows, numbers = tables([Plan(source)], 2)
    damaged = np.frombuffer(rows, np.int64).copy()
    damaged[column] += change
    with pytest.raises(ValueError, match=r"window|source|table|mode"):
        select.extension().gather([source], damaged.tobytes(), numbers, out, False, 1)


@pytest.mark.skipif("FASTCORE_TEST_DATA" not in os.environ, reason="set FASTCORE_TEST_DATA to a Decathlon folder")
def test_real_scans(calls):
    folder = Path(os.environ["FASTCORE_TEST_DATA"])
    cases = json.loads((folder / "dataset.json").read_text())["training"][:24]
    items = [{key: str(folder / case[key]) for key in KEYS} for case in cases]

    def steps(*more):
        head = [T.LoadImaged(KEYS, ensure_channel_first=True), T.ScaleIntensityd("image"), T.SpatialPadd(KEYS, 32)]
        return lambda: [
            *head,
            T.RandCropByPosNegLabeld(KEYS, "label", 32, num_samples=4),
            *(ANY[name](3) for name in more),
        ]

    compare(*both(items, steps("flip", "rotate last", "axis flip"))[1:])
    compare(*both(items, steps("scale", "affine reflection", "distortion border", "shift"))[1:], atol=1e-4)
    assert {name for name, _ in calls} == {"cpp"}
