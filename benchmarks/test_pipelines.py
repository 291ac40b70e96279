"""Pipelines as people write them: from a file, through the usual augmentations, over epochs, and on small pictures."""

import functools
import importlib.util

import monai.data
import numpy as np
import torch
from monai import transforms as T

import fastcore.data
import fastcore.transforms
from benchmarks.scans import CT_SPACING, KEYS, ct_files
from benchmarks.test_augment import INDEX_KEYS, batches, patches, scans

TITLE = "Whole pipelines"
DEVICES = ["cpu"]
BOTH_MODES = ("bilinear", "nearest")
VOLUME = (160, 160, 128)


def preprocessing(dtype=np.float64):
    return [
        T.LoadImaged(KEYS),
        T.EnsureChannelFirstd(KEYS),
        T.ScaleIntensityRanged("image", -175, 250, 0.0, 1.0, clip=True),
        T.CropForegroundd(KEYS, "image", allow_smaller=True),
        T.Orientationd(KEYS, "RAS", labels=None),
        T.Spacingd(KEYS, CT_SPACING, mode=BOTH_MODES, dtype=dtype),
    ]


def label_crop(side, tuned):
    crop = T.RandCropByPosNegLabeld(KEYS, "label", side, num_samples=4, **INDEX_KEYS if tuned else {})
    return [*[T.FgBgToIndicesd("label")] * tuned, crop]


def normalised(side, tuned):
    return [
        *label_crop(side, tuned),
        *(T.RandFlipd(KEYS, 0.5, axis) for axis in range(3)),
        T.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
        T.RandScaleIntensityd("image", 0.1, 1.0),
        T.RandShiftIntensityd("image", 0.1, prob=1.0),
    ]


def rotated(side, tuned):
    return [
        *label_crop(side, tuned),
        T.RandRotated(KEYS, 0.3, 0.3, 0.3, prob=0.7, mode=BOTH_MODES),
        T.RandZoomd(KEYS, 0.5, 0.8, 1.2, mode=("area", "nearest")),
    ]


def noisy(side, tuned):
    return [
        T.SpatialPadd(KEYS, side),
        *label_crop(side, tuned),
        T.RandZoomd(KEYS, 0.3, 0.9, 1.2, mode=("trilinear", "nearest"), align_corners=(True, None)),
        T.RandGaussianNoised("image", 0.15, std=0.01),
        T.RandGaussianSmoothd("image", *[(0.5, 1.15)] * 3, prob=0.3),
        T.RandAdjustContrastd("image", 0.3, (0.7, 1.5)),
        T.RandFlipd(KEYS, 0.5, 0),
        T.CastToTyped(KEYS, (np.float32, np.uint8)),
    ]


def small_pictures():
    return [
        T.ScaleIntensity(),
        T.RandRotate(0.26, prob=0.5),
        T.RandFlip(0.5, 0),
        T.RandZoom(0.5, 0.9, 1.1),
    ]


def nnunet_augmentation(pipeline, items, side):
    """Comparable work in batchgeneratorsv2. It has its own draws, and no label crop, so its crops lie anywhere."""
    from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
    from batchgeneratorsv2.transforms.utils.random import RandomTransform

    spatial = functools.partial(SpatialTransform, (side,) * 3, 0, False, mode_seg="nearest")
    steps = [spatial(p_rotation=0.7, rotation=(-0.3, 0.3), p_scaling=0.5, scaling=(0.8, 1.2))]
    if pipeline is noisy:
        steps = [
            spatial(p_scaling=0.3, scaling=(0.9, 1.2)),
            RandomTransform(GaussianNoiseTransform((0, 0.01)), 0.15),
            RandomTransform(GaussianBlurTransform((0.5, 1.15)), 0.3),
            RandomTransform(GammaTransform((0.7, 1.5), 0, False, 1, 0), 0.3),
            MirrorTransform((0,)),
        ]
    augment, volumes = ComposeTransforms(steps), [[item[key].as_tensor() for key in KEYS] for item in items[:2]]

    def run():
        samples = []
        for pair in volumes * 4:
            box = [slice(start := np.random.randint(length - side), start + side) for length in VOLUME]
            image, label = (tensor[(slice(None), *box)].clone() for tensor in pair)
            samples.append(augment(image=image, segmentation=label.short()))
        return [torch.stack([sample[key] for sample in samples]) for key in ("image", "segmentation")]

    return run


def assert_agree(ours, theirs):
    for key in KEYS:
        actual, expected = (batch[key].as_subclass(torch.Tensor).float() for batch in (ours, theirs))
        assert (actual - expected).abs().gt(1e-4).float().mean() < 1e-3


def from_file():
    composes = {
        "fastcore": fastcore.transforms.Compose(preprocessing()),
        "MONAI": T.Compose(preprocessing()),
        "MONAI tuned": T.Compose(preprocessing(np.float32)),
        "MONAI lazy": T.Compose(preprocessing(np.float32), lazy=True),
    }
    runs = {name: functools.partial(compose, ct_files()) for name, compose in composes.items()}
    assert_agree(runs["fastcore"](), runs["MONAI"]())
    return runs


def from_cache(pipeline):
    """Four batches, since one may have far more or far fewer transforms that fire than the average."""
    items = scans(VOLUME, 1, "cpu")
    runs = {name: batches(name, items, pipeline, 96, 2) for name in ("fastcore", *PEERS)}
    assert_agree(runs["fastcore"](), runs["MONAI"]())
    if pipeline is not normalised and HAS_NNUNET:
        runs["batchgeneratorsv2"] = nnunet_augmentation(pipeline, items, 96)
    return {name: lambda run=run: sum(run() is not None for _ in range(4)) for name, run in runs.items()}


def epochs(wrap):
    items = [{key: wrap(value) for key, value in item.items()} for item in scans(VOLUME, 1, "cpu") for _ in range(2)]
    loaders, first = {}, {}
    for name, package in (("fastcore", fastcore.data), ("MONAI", monai.data), ("MONAI tuned", monai.data)):
        torch.manual_seed(0)
        dataset = package.CacheDataset(items, patches(96, "tuned" in name), progress=False, copy_cache=name == "MONAI")
        loaders[name] = package.ThreadDataLoader(dataset, batch_size=2)
        first[name], *_ = loaders[name]
    assert_agree(first["fastcore"], first["MONAI"])

    def epoch(name):
        monai.data.set_track_meta("tuned" not in name)
        try:
            return sum(1 for _ in loaders[name])
        finally:
            monai.data.set_track_meta(True)

    return {name: functools.partial(epoch, name) for name in loaders}


def pictures(steps, tracked=True):
    images = list(torch.rand(32, 1, 64, 64))

    def run(compose):
        monai.data.set_track_meta(tracked)
        try:
            return [compose(image) for image in images]
        finally:
            monai.data.set_track_meta(True)

    kinds = {"fastcore": fastcore.transforms.Compose, "MONAI": T.Compose}
    runs = {name: functools.partial(run, kind(steps()).set_random_state(0)) for name, kind in kinds.items()}
    torch.testing.assert_close(runs["fastcore"](), runs["MONAI"](), rtol=0, atol=1e-4)
    return runs


HAS_NNUNET = importlib.util.find_spec("batchgeneratorsv2") is not None
PEERS = ["MONAI", "MONAI tuned", "MONAI lazy"]
WITH_NNUNET = [*PEERS, *["batchgeneratorsv2"] * HAS_NNUNET]
# How to make the contenders, and the peers among them
CASES = {
    "Load, window, crop, reorient and respace a 458x379x84 CT": (from_file, PEERS),
    "4 batches of 8x96^3: crop, flips, normalise, scale, shift": (lambda: from_cache(normalised), PEERS),
    "4 batches of 8x96^3: crop, rotate, zoom": (lambda: from_cache(rotated), WITH_NNUNET),
    "4 batches of 8x96^3: pad, crop, zoom, noise, blur, contrast, flip, cast": (lambda: from_cache(noisy), WITH_NNUNET),
    "A threaded epoch of 4 batches of patches, from tensors": (lambda: epochs(lambda t: t.clone()), PEERS[:2]),
    "A threaded epoch of 4 batches of patches, from NumPy arrays": (
        lambda: epochs(lambda t: t.as_tensor().clone().numpy()),
        PEERS[:2],
    ),
    "32 pictures of 64^2: scale, rotate, flip, zoom": (lambda: pictures(small_pictures), PEERS[:1]),
    "32 pictures of 64^2: one flip, no metadata": (lambda: pictures(lambda: [T.RandFlip(0.5, 0)], False), PEERS[:1]),
}


def CONTENDERS(case, device):
    return ["fastcore", *CASES[case][1]]


@functools.lru_cache(maxsize=1)
def contenders(case):
    return CASES[case][0]()


def test_pipeline(race, entry):
    case, _, contender = entry
    race(contenders(case)[contender])
