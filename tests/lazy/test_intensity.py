"""The intensity rules on other dtypes, on odd images, and with the options that they decline."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai import transforms as T
from monai.data import MetaTensor, list_data_collate

from fastcore._compat import releases
from fastcore._targets.monai.fusing.collate import Batch
from fastcore._targets.monai.fusing.pipeline import Pipeline
from fastcore._targets.monai.fusing.planning import plan_steps
from fastcore._targets.monai.rules import noise, normalize, voxels
from fastcore._targets.target import DROP_IN
from fastcore.transforms import Compose
from tests.lazy.cases.intensity import CASES
from tests.lazy.harness import KEYS, assert_fused, assert_matches, run_both, volume

SHAPE = (6, 7, 9)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16]


def assert_fused_and_matches(transforms, items, atol=0.0):
    compose, ours, theirs = run_both(transforms, items)
    assert_fused(compose)
    assert_matches(ours, theirs, atol)
    return ours


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_each_dtype_rounds_as_in_monai(dtype):
    images = [volume(SHAPE, seed, dtype=dtype)["image"] for seed in range(2)]
    for transform in (
        T.RandScaleIntensity(0.4, 0.6),
        T.RandScaleIntensity(0.4, 1, channel_wise=True, dtype=None),
        T.RandShiftIntensity((0, 30), prob=1, channel_wise=True),
        T.ShiftIntensity(120),  # an int8 wraps around
        T.ScaleIntensityRange(10, 40, -0.3, 1, clip=True),
        T.ScaleIntensityRange(0.2, 0.7, dtype=torch.float64),
        T.ThresholdIntensity(0.3, cval=2.7),
        T.ScaleIntensity(-1, 3, channel_wise=True),
        T.NormalizeIntensity([0.3, 7], [3, 0], channel_wise=True),
        T.RandGaussianNoise(0.6),
    ):
        assert_fused_and_matches([transform], images)


@pytest.mark.parametrize("fill", [None, 2.7, (1, 9)])
@pytest.mark.parametrize("dropout_holes", [True, False])
def test_dropout_fills_each_key_in_its_own_dtype(fill, dropout_holes):
    item = volume(SHAPE, dtype=torch.float16, label_dtype=torch.uint8)
    assert_fused_and_matches([T.RandCoarseDropoutd(KEYS, 3, 4, dropout_holes, fill, prob=1)], [item, item])


@pytest.mark.parametrize("value", [0.0, 2.0, torch.nan])
@pytest.mark.filterwarnings("ignore:The image's intensity is a single value")
def test_a_constant_image(value):
    image = MetaTensor(torch.full((2, *SHAPE), value))
    for transform in (
        T.ScaleIntensity(0.5, 3),
        T.ScaleIntensity(None, 3),
        T.NormalizeIntensity(),
        T.NormalizeIntensity(nonzero=True, channel_wise=True),
        T.NormalizeIntensity(3, 2, nonzero=True),
        T.StdShiftIntensity(1, nonzero=True),
        T.AdjustContrast(2, retain_stats=True),
        T.RandHistogramShift(prob=1),
    ):
        assert_fused_and_matches([transform], [image])


def test_a_constant_image_has_no_deviation_whatever_its_sum_rounds_to():
    assert not Compose([T.NormalizeIntensity()])(torch.full((3, 11, 13), 0.1)).any()


def test_a_constant_image_warns_as_in_monai():
    with pytest.warns(UserWarning, match="single value"):
        Compose([T.RandHistogramShift(prob=1)])(torch.ones(1, 3, 3))
    with pytest.warns(Warning, match="Divide by zero"):
        Compose([T.ScaleIntensityRangePercentiles(1, 99, 0, 1)])(torch.ones(1, 3, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
@pytest.mark.parametrize("channel_wise", [True, False])
@pytest.mark.skipif(not releases.NORMALIZATION_IS_INVERTIBLE, reason="this MONAI has no such inverse")
def test_the_inverse_restores_voxels_that_equalled_the_mean(dtype, channel_wise):
    image = MetaTensor(torch.tensor([[[0, 1, 2], [3, 2, 0]], [[2, 0, 0], [0, 3, 1]]], dtype=dtype))
    transforms = [T.Flip(1), T.NormalizeIntensity(nonzero=True, channel_wise=channel_wise), T.Flip(0)]
    (result,) = assert_fused_and_matches(transforms, [image], 1e-6)
    assert sum(map(len, result.applied_operations[1]["extra_info"]["zeroed_idx"])) == 3
    torch.testing.assert_close(T.Compose(transforms).inverse(result).as_tensor(), image.as_tensor().float())


def test_a_batch_of_crops_has_the_statistics_of_each_image():
    transforms = [
        T.NormalizeIntensityd("image", subtrahend=-1),
        T.RandSpatialCropSamplesd(KEYS, 4, 2),
        T.Flipd(KEYS),
        T.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
    ]
    items, compose = [volume(SHAPE, seed) for seed in range(2)], T.Compose(transforms)
    compose.set_random_state(0)
    results = (Pipeline({}).run(plan_steps(transforms), copy.deepcopy(item)) for item in items)
    ours = Batch(len(items), list_data_collate, DROP_IN).finish(results)
    compose.set_random_state(0)
    assert_matches(ours, list_data_collate([compose(item) for item in items]), 1e-5)


def test_gamma_after_float64_arithmetic_makes_no_nan():
    """Unless the pass ends, it goes on in float64, and a voxel can lie below the minimum as rounded to float32."""
    transforms = [T.ScaleIntensityRange(-0.3, 1.1), T.RandScaleIntensity(0.3, 1), T.AdjustContrast(1.5)]
    assert_fused_and_matches(transforms, [volume(SHAPE, seed, dtype=torch.float64)["image"] for seed in range(6)], 1e-6)


def test_the_torch_ops_for_a_gpu_give_the_same_results(monkeypatch):
    for module in (noise, normalize, voxels):
        monkeypatch.setattr(module, "numpy_on_cpu", lambda tensor: tensor)
    for case in CASES.values():
        if not case.combines:
            assert_fused_and_matches(case.transforms(2), [case.input(2, seed) for seed in range(2)], case.atol)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(0, 45), st.floats(55, 100), st.integers(2, 40), st.booleans())
def test_any_percentiles(lower, upper, length, channel_wise):
    scale = T.ScaleIntensityRangePercentiles(lower, upper, 0, 1, clip=True, channel_wise=channel_wise)
    assert_fused_and_matches([T.Rotate90(), scale], [volume((length, 9), length)["image"]], 1e-5)


def test_percentiles_of_an_image_that_monai_hands_to_numpy():
    image = torch.randn(1, 101, 100, 100, generator=torch.Generator().manual_seed(0))
    assert_fused_and_matches([T.ScaleIntensityRangePercentiles(0.5, 99.99, 0, 1)], [image], 1e-6)


@pytest.mark.parametrize(
    ("transform", "dtype"),
    [
        (T.RandShiftIntensityd("image", 1, factor_key="gain", prob=1), torch.float32),
        (T.ShiftIntensityd("image", 1), torch.int64),
        (T.ScaleIntensityd("image", dtype=np.float16), torch.float32),
        (T.ScaleIntensityRanged("image", 1, 1), torch.float32),
        (T.ScaleIntensityRanged("image", torch.tensor(0.1), 1), torch.float32),
        (T.ThresholdIntensityd("image", -3), torch.uint8),
        (T.NormalizeIntensityd("image", np.ones((2, *SHAPE))), torch.float32),
        (T.RandAdjustContrastd("image", 1, invert_image=True), torch.uint8),
        (T.RandGaussianNoised(KEYS, 1), torch.float32),  # MONAI gives the label the image's two channels
        (T.RandGaussianNoised("image", 1, dtype=np.float64), torch.float32),
        (T.GaussianSmoothd("image", -1), torch.float32),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.filterwarnings("ignore:Divide by zero")
def test_what_is_declined_runs_as_written(transform, dtype):
    item = volume(SHAPE, dtype=dtype) | {"image_meta_dict": {"gain": 3}}
    compose, ours, theirs = run_both([transform], [item, item])
    assert not any(step.fused for step in compose.explain())
    assert_matches(ours, theirs)
