"""Compares a post-processing transform with MONAI's: the result, its metadata, and what happens to the input."""

import copy
import warnings

import monai.transforms
import numpy as np
import torch
from hypothesis import strategies as st
from monai.data import MetaTensor
from torch.testing import assert_close

import fastcore.transforms


def with_metadata(tensor):
    affine = torch.diag(torch.tensor([0.5, 1.5, 2.0, 1.0][4 - tensor.dim() :]))
    return MetaTensor(tensor, affine, {"filename_or_obj": "scan.nii"}, [{"class": "Flip"}])


CONTAINERS = {
    "tensor": torch.clone,
    "MetaTensor": lambda t: with_metadata(t.clone()),
    "array": lambda t: t.numpy().copy(),
    "strided": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "channels last": lambda t: t.movedim(0, -1).contiguous().clone().movedim(-1, 0),
}
containers = st.sampled_from(list(CONTAINERS))


def assert_same(found, expected, **tolerance):
    assert type(found) is type(expected)
    assert_close(*(torch.as_tensor(each) for each in (found, expected)), **(tolerance or {"rtol": 0, "atol": 0}))
    if isinstance(expected, MetaTensor):
        assert vars(found).keys() == vars(expected).keys()
        for name in vars(expected):
            np.testing.assert_equal(*(as_arrays(getattr(each, name)) for each in (found, expected)))


def as_arrays(value):
    return {key: np.asarray(each) for key, each in value.items()} if isinstance(value, dict) else value


def address(image):
    return torch.as_tensor(image).data_ptr()


def compare(name, options, image, container="MetaTensor", **tolerance):
    ours, theirs = (CONTAINERS[container](image) for _ in range(2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # scikit-image's, on a renamed argument
        expected = getattr(monai.transforms, name)(**copy.deepcopy(options))(theirs)
        found = getattr(fastcore.transforms, name)(**options)(ours)
    assert_same(found, expected, **tolerance)
    assert_same(ours, theirs)
    assert (address(found) == address(ours)) == (address(expected) == address(theirs))
    if isinstance(ours, MetaTensor):
        assert (found.meta is ours.meta) == (expected.meta is theirs.meta)
    return found
