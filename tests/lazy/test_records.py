"""A record reaches every copy of its image whole, and each copy can be inverted on its own."""

import copy
import pickle

import monai.data
import pytest
import torch
from monai import transforms as T
from monai.data import MetaTensor

import fastcore.data
from fastcore._compat import releases
from fastcore.transforms import Compose, Invertd
from tests.lazy.harness import KEYS, SHAPES, assert_fused, assert_matches, run_both, volume

COPIES = {
    "concatenation": lambda: [T.ConcatItemsd(KEYS, "image")],
    "concatenation under a new key": lambda: [T.ConcatItemsd(KEYS, "both"), T.DeleteItemsd("image")],
    "copies of copies": lambda: [T.CopyItemsd("image", 2), T.CopyItemsd("image_1"), T.Flipd("image_1_0")],
    "crops": lambda: [T.RandSpatialCropSamplesd(KEYS, 5, 2), T.CopyItemsd("image")],
    "crops of another key": lambda: [T.RandCropByPosNegLabeld("label", "label", 5, num_samples=2)],
    "repeated channels": lambda: [T.RepeatChanneld("image", 2)],
    "another image's grid": lambda: [T.ResampleToMatchd("image", "label")],
    "a random choice": lambda: [T.OneOf([T.CopyItemsd("image")])],
}


@pytest.mark.parametrize("nonzero", [False, "True"])
@pytest.mark.parametrize("copies", COPIES.values(), ids=COPIES)
def test_a_record_that_depends_on_the_voxels(calls, copies, nonzero):
    transforms = [T.NormalizeIntensityd("image", nonzero=nonzero), *copies()]
    compose, ours, theirs = run_both(transforms, [volume(SHAPES[3])])
    assert_fused(compose)
    assert_matches(ours, theirs, 1e-5)
    assert_matches(pickle.loads(pickle.dumps(ours)), theirs, 1e-5)


@pytest.mark.parametrize("cached", [True, False])
def test_such_a_record_in_a_batch(calls, cached):
    normalize = T.NormalizeIntensityd("image")
    steps = [T.CopyItemsd("image"), T.ConcatItemsd(KEYS, "both")]
    compose = T.Compose([normalize, *steps] if cached else [T.RandFlipd(KEYS, 1.0), normalize, *steps])
    items, batches = [volume(SHAPES[2], seed) for seed in range(2)], []
    for package in (fastcore.data, monai.data):
        batches += package.DataLoader(package.CacheDataset(copy.deepcopy(items), compose, progress=False), batch_size=2)
    assert_matches(*batches, 1e-5)


@pytest.mark.parametrize("invert", [T.Invertd, Invertd])
def test_a_prediction_is_inverted_through_a_normalization_before_a_concatenation(calls, invert):
    keys = ("image", "prior")
    transforms = [T.NormalizeIntensityd("image"), T.ConcatItemsd(keys, "image"), T.Flipd("image", 0)]
    compose, (ours,), (theirs,) = run_both(transforms, [{key: MetaTensor(torch.rand(1, 8, 8, 8)) for key in keys}])
    prediction = {"pred": MetaTensor(torch.rand(2, 8, 8, 8))}
    expected = T.Invertd("pred", compose, "image")(theirs | prediction)["pred"]
    assert_matches(invert("pred", compose, "image")(ours | prediction)["pred"], expected, 1e-5)
    assert torch.equal(expected, prediction["pred"].flip(1)) != releases.NORMALIZATION_IS_INVERTIBLE


def test_inverting_one_crops_uncropped_key_leaves_the_others_records(calls):
    """The inverse of this transform takes entries out of its record."""
    pad, item = T.ResizeWithPadOrCropd("image", 30), volume(SHAPES[2])
    crops = Compose([pad, T.RandSpatialCropSamplesd("label", 5, 2)])(item)
    assert [pad.inverse(crop)["image"].shape for crop in crops] == [item["image"].shape] * 2
