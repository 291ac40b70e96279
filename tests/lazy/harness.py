"""Runs a pipeline through fastcore's Compose and through MONAI's, and compares all that comes out."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaTensor

from fastcore._compat import releases
from fastcore.transforms import Compose

KEYS = ("image", "label")
SHAPES = {3: (13, 12, 21), 2: (19, 37)}


def volume(shape, seed=0, wrap=MetaTensor, dtype=torch.float32, label_dtype=torch.float32, label_channels=1):
    """A two-channel image from 0 to 1 (to 50 for integers) and a binary label, with an oblique affine."""
    generator, rank = torch.Generator().manual_seed(seed), len(shape)
    affine = torch.eye(rank + 1).double()
    affine[:rank] += 0.3 * torch.rand(rank, rank + 1, generator=generator)
    image = (torch.rand(2, *shape, generator=generator) * (1 if dtype.is_floating_point else 50)).to(dtype)
    label = (torch.rand(label_channels, *shape, generator=generator) > 0.8).to(label_dtype)
    meta = {"filename_or_obj": f"{seed}.nii", "pixdim": np.ones(8, np.float32)}
    pair = [
        MetaTensor(t, affine.clone(), copy.deepcopy(meta)) if wrap is MetaTensor else wrap(t) for t in (image, label)
    ]
    return dict(zip(KEYS, pair, strict=True)) | {"id": seed, "extra": {"name": "a", "weights": torch.ones(2)}}


@dataclass(frozen=True)
class Case:
    """One row of the table in tests/lazy/cases/."""

    build: Callable  # from the number of spatial axes to a transform, or to a list of them
    atol: float = 0.0
    ties: float = 0.0  # the share of voxels that may differ by more, where nearest sampling meets a tie
    item: Callable | None = None  # from that number and a seed to the input; by default `volume`, or its image
    ranks: tuple = (2, 3)
    is_invertible: bool = True  # whether MONAI can invert its own result
    combines: bool = True  # whether the property test may put it anywhere in a pipeline on `volume`

    def transforms(self, rank):
        built = self.build(rank)
        return built if isinstance(built, list) else [built]

    def input(self, rank, seed):
        if self.item:
            return self.item(rank, seed)
        item = volume(SHAPES[rank], seed)
        return item if takes_dicts(self.transforms(rank)[0]) else item["image"]


def takes_dicts(transform):
    return takes_dicts(transform.transforms[0]) if isinstance(transform, T.Compose) else hasattr(transform, "keys")


def run_both(transforms, items, seed=0):
    """Our Compose, its results and MONAI's. They share the transforms, so that the records' ids can be compared."""
    ours, results = Compose(transforms), []
    for compose in (ours, T.Compose(transforms)):
        compose.set_random_state(seed)
        forget_drawn_matrices(compose)
        results.append([compose(copy.deepcopy(item)) for item in items])
    return ours, *results


def forget_drawn_matrices(transform):
    """`RandAffine` records its last matrix even when it does not fire, and seeding does not reset that."""
    if isinstance(transform, T.RandAffineGrid):
        transform.affine = torch.eye(4, dtype=torch.float64)
    for part in (
        transform.transforms if isinstance(transform, T.Compose) else getattr(transform, "__dict__", {}).values()
    ):
        if isinstance(part, T.Transform):
            forget_drawn_matrices(part)


def assert_fused(compose):
    reasons = [step.reason for step in compose.explain() if not step.fused]
    assert all(each == releases.OLD_ALIGNMENT or each.startswith("on a GPU,") for each in reasons), compose.explain()


def assert_matches(actual, expected, atol=0.0, ties=0.0, where="the result"):
    """In type, dtype, shape, values, metadata and applied operations."""
    assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_matches(actual[key], expected[key], atol, ties, f"{where}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_matches(*pair, atol, ties, f"{where}[{index}]")
    elif isinstance(expected, (torch.Tensor, np.ndarray)):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        differs = ~np.isclose(_float64(actual), _float64(expected), rtol=0, atol=atol, equal_nan=True)
        worst = np.abs(_float64(actual)[differs] - _float64(expected)[differs]).max(initial=0)
        assert differs.sum() <= ties * differs.size, f"{where}: {differs.sum()} values differ, by up to {worst}"
        if isinstance(expected, MetaTensor):
            assert_same_metadata(actual, expected, where)
    else:
        assert actual == expected or (actual != actual and expected != expected), where


def assert_same_metadata(actual, expected, where):
    assert (actual.is_batch, actual.pending_operations) == (expected.is_batch, expected.pending_operations), where
    assert getattr(actual, "spatial_ndim", None) == getattr(expected, "spatial_ndim", None), where
    assert actual.meta.keys() == expected.meta.keys(), where
    for name, entry in expected.meta.items():
        # MONAI's crops of one image write their spacings into one shared array, where ours each have their own.
        if name == "pixdim" and "patch_index" in expected.meta and releases.UPDATES_PIXDIM:
            own = _float64(actual.meta[name])[..., 1:4]
            spacing = np.linalg.norm(_float64(actual.meta["affine"])[..., :3, :3], axis=-2)
            np.testing.assert_allclose(own, spacing, rtol=1e-5, err_msg=where)
        else:
            _assert_close(actual.meta[name], entry, f"{where}.meta[{name!r}]")
    assert_same_records(actual.applied_operations, expected.applied_operations, where)


def assert_same_records(actual, expected, where, has_other_ids=False):
    _assert_close(actual, expected, f"{where}.applied_operations", has_other_ids)


def _assert_close(actual, expected, where, is_inner_record=False):
    """For metadata. An inner record may be that of a temporary transform, whose id means nothing."""
    if isinstance(expected, dict):
        assert isinstance(actual, dict), where
        assert actual.keys() == expected.keys(), f"{where}: {list(actual)} is not {list(expected)}"
        for key in expected.keys() - ({"id"} if is_inner_record else set()):
            _assert_close(actual[key], expected[key], f"{where}[{key!r}]", is_inner_record or key == "extra_info")
    elif isinstance(expected, (list, tuple)):
        assert isinstance(actual, (list, tuple)), where
        assert len(actual) == len(expected), f"{where}: {actual} is not {expected}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            _assert_close(*pair, f"{where}[{index}]", is_inner_record)
    elif isinstance(expected, (torch.Tensor, np.ndarray)):
        assert isinstance(actual, np.ndarray if isinstance(expected, np.ndarray) else torch.Tensor), where
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        if isinstance(expected, np.ndarray) and expected.dtype.kind not in "biuf":
            np.testing.assert_array_equal(actual, expected, where)
        else:
            np.testing.assert_allclose(_float64(actual), _float64(expected), rtol=1e-5, atol=1e-4, err_msg=where)
    elif isinstance(expected, (float, np.floating)):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, err_msg=where)
    else:
        assert isinstance(actual, Enum) == isinstance(expected, Enum), where
        assert actual == expected, f"{where}: {actual!r} is not {expected!r}"


def _float64(array):
    if isinstance(array, torch.Tensor):
        return array.as_subclass(torch.Tensor).cpu().double().numpy()
    return array.astype(np.float64)
