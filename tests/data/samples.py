"""What the tests of the caches and loaders share."""

import copy
from enum import Enum

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor

KEYS = ("image", "label")


def cases(count=4):
    generator = torch.Generator().manual_seed(1)
    affine = torch.diag(torch.tensor([2.0, 3.0, 4.0, 1.0]))
    return [
        {
            "image": MetaTensor(
                torch.randn(1, 12, 13, 14, generator=generator), affine, {"filename_or_obj": f"{i}.nii"}
            ),
            "label": MetaTensor((torch.rand(1, 12, 13, 14, generator=generator) > 0.6).float(), affine),
            "id": i,
        }
        for i in range(count)
    ]


class Copy(transforms.Transform):
    """A cache narrows an array, and keeps an index of its voxels, only if the caller cannot write to it."""

    def __call__(self, item):
        return copy.deepcopy(item)


def pipeline():
    return transforms.Compose(
        [
            transforms.SpatialPadd(KEYS, (16, 16, 16)),
            transforms.FgBgToIndicesd("label"),
            transforms.RandCropByPosNegLabeld(
                KEYS,
                "label",
                (8, 8, 8),
                num_samples=2,
                fg_indices_key="label_fg_indices",
                bg_indices_key="label_bg_indices",
            ),
            transforms.RandFlipd(KEYS, prob=0.5),
        ]
    ).set_random_state(3)


def assert_same(actual, expected, where="the sample"):
    """In type, dtype, values and metadata, but for the ids of the transforms that were applied."""
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected.keys() - {"id"} if "class" in expected else expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{where}: {text}"
        )
        assert_same(dict(sorted(vars(actual).items())), dict(sorted(vars(expected).items())), where)
    elif isinstance(expected, (np.ndarray, np.generic)):
        np.testing.assert_array_equal(actual, expected, where, strict=True)
    elif expected != expected:
        assert actual != actual, where
    else:
        assert actual is expected if isinstance(expected, Enum) else actual == expected, where
