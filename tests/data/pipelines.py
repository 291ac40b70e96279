"""Volumes and random transforms, and how their fused batches are compared with MONAI's."""

import copy
import pickle

import monai.data
import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaTensor

from fastcore.data import CacheDataset, DataLoader
from tests.data.samples import KEYS, assert_same
from tests.lazy.harness import assert_same_records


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
                assert_same_records(got.applied_operations, value.applied_operations, key, has_other_ids=True)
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
    if backend.device == "cpu" or not isinstance(items[0]["image"], np.ndarray):  # those stay on the host
        assert set(backend.ran()) == {"gather"}
        assert all(step.fused or step.cached for step in loader.explain()), loader.explain()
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
ANY = EXACT | INTENSITY | {f"{w.__name__} {p}": w("bilinear", p) for w in (affine, distortion) for p in PADDINGS}
