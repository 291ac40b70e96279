"""Fused augmentation gives MONAI's batches for the same seed, on every backend."""

import json
import os
from pathlib import Path

import monai.data
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import MetaTensor

from tests.data.pipelines import (
    ANY,
    EXACT,
    INTENSITY,
    PADDINGS,
    SHAPES,
    affine,
    both,
    check,
    compare,
    distortion,
    volumes,
)
from tests.data.samples import KEYS

pytestmark = pytest.mark.filterwarnings("ignore:.*(foregrounds|no available indices)")


@pytest.fixture(autouse=True)
def tracking_ends():
    yield
    monai.data.set_track_meta(True)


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
    stays_on_the_host = backend.device != "cpu" and wrap is np.asarray
    assert set(backend.ran()) == (set() if stays_on_the_host else {"gather"})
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
