"""A warp before a transform that asks whether voxels are 0 gives MONAI's results."""

import pytest
import torch
from monai import transforms as T
from monai.data import MetaTensor

from tests.lazy.harness import KEYS, assert_fused, assert_matches, run_both

WARPS = {
    "rotate": lambda: T.RandRotated(KEYS, range_z=0.4, prob=1.0, mode=("bilinear", "nearest")),
    "affine": lambda: T.RandAffined(KEYS, prob=1.0, rotate_range=(0, 0, 0.4), mode=("bilinear", "nearest")),
    "elastic, not fired": lambda: T.Rand3DElasticd(KEYS, (2, 3), (5, 9), prob=0.0, mode=("bilinear", "nearest")),
}
ZERO_TESTS = {
    "normalize": lambda: T.NormalizeIntensityd("image", nonzero=True),
    "shift": lambda: T.RandStdShiftIntensityd("image", (3, 4), 1.0, nonzero=True),
    "crop": lambda: T.CropForegroundd(KEYS, "image"),
    "nested": lambda: T.Compose([T.OneOf([T.NormalizeIntensityd("image", nonzero=True)])]),
}


def brain():
    """Values far from 0, on a background of zeros."""
    image = torch.zeros(1, 21, 22, 23)
    image[:, 5:15, 6:16, 7:17] = 1 + torch.rand(10, 10, 10, generator=torch.Generator().manual_seed(0))
    return {"image": MetaTensor(image), "label": MetaTensor((image > 1.5).float())}


@pytest.mark.parametrize("warp", WARPS.values(), ids=WARPS)
@pytest.mark.parametrize("zero_test", ZERO_TESTS.values(), ids=ZERO_TESTS)
def test_the_warp_runs_as_written(warp, zero_test):
    compose, ours, theirs = run_both([T.OneOf([warp()]), T.RandFlipd(KEYS, 0.5), zero_test()], [brain()])
    assert_matches(ours, theirs, atol=1e-4)
    (reason,) = [step.reason for step in compose.explain() if not step.fused]
    assert "tells zeros from its rounding errors" in reason


def test_in_array_form_and_in_a_random_order():
    steps = [T.RandomOrder([T.NormalizeIntensity(nonzero=True), T.RandRotate(range_z=0.4, prob=1.0)])]
    compose, ours, theirs = run_both(steps, [brain()["image"]] * 4)
    assert_matches(ours, theirs, atol=1e-3)
    assert [step.fused for step in compose.explain()] == [True, True, False]


@pytest.mark.parametrize(
    "steps",
    [
        [ZERO_TESTS["normalize"](), WARPS["rotate"]()],
        [WARPS["rotate"](), T.NormalizeIntensityd("image")],
        [WARPS["rotate"](), T.CropForegroundd(KEYS, "label")],
    ],
)
def test_other_pipelines_stay_fused(steps):
    compose, ours, theirs = run_both(steps, [brain()])
    assert_matches(ours, theirs, atol=1e-4, ties=1e-3)
    assert_fused(compose)


LATER = {
    "a flag as text": lambda: [T.NormalizeIntensityd("image", nonzero="False")],
    "a crop by the image": lambda: [T.RandCropByPosNegLabeld(KEYS, "label", 4, 0, 1, 9, image_key="image")],
    "a crop by a linear label": lambda: [T.RandCropByPosNegLabeld(KEYS, "image", 4, 1, 0, 9)],
    "indices": lambda: [T.FgBgToIndicesd("image")],
    "a threshold": lambda: [T.ThresholdIntensityd("image", 0, cval=-5)],
    "a mask": lambda: [T.MaskIntensityd("label", mask_key="image")],
    "a copy": lambda: [T.CopyItemsd("image"), T.CropForegroundd(KEYS, "image_0")],
    "a concatenation": lambda: [T.ConcatItemsd(KEYS, "both"), T.NormalizeIntensityd("both", nonzero=True)],
}


@pytest.mark.parametrize("later", LATER.values(), ids=LATER)
def test_other_ways_to_ask_whether_a_voxel_is_zero(later):
    compose, ours, theirs = run_both([WARPS["rotate"](), *later()], [brain()])
    assert_matches(ours, theirs, atol=1e-4)
    assert "tells zeros from its rounding errors" in compose.explain()[0].reason
