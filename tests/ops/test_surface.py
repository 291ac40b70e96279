"""Every single distance, against SciPy's erosion and k-d tree."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, spatial

from fastcore._ops.masks import Segmentation, SegmentationPair
from fastcore._ops.surface_distance import narrow_copy_on_cpu, surface_distances
from tests.faults.case import FaultCase
from tests.faults.memory import on_each_isa
from tests.metrics.segmentations import label_map, one_hot
from tests.support import using_threads


def mean_distance(masks, labels):
    from fastcore.metrics import SurfaceDistanceMetric

    return [SurfaceDistanceMetric(symmetric=True, num_classes=3)(masks, labels)]


FAULT_CASE = FaultCase(
    lambda length: [torch.rand(2, 3, 4, 5, length).round(), torch.randint(3, (2, 1, 4, 5, length)).float()],
    mean_distance,
    large=1000,
)


def check(prediction, labels, classes, spacing, limit=math.inf):
    pair = SegmentationPair(Segmentation(prediction, True), Segmentation(labels, True), range(classes), None, None)
    (results,) = surface_distances(pair, [spacing], True, [limit] * classes)
    for index, found in enumerate(results):
        masks = [(tensor[0, 0] == index).numpy() for tensor in (prediction, labels)]
        points = [np.argwhere(mask ^ ndimage.binary_erosion(mask)) * spacing for mask in masks]
        assert list(found[:2]) == [len(surface) for surface in points]
        for distances, (queries, targets) in zip(found[2:], (points, points[::-1]), strict=True):
            expected = spatial.KDTree(targets).query(queries)[0] if len(queries) and len(targets) else []
            np.testing.assert_array_equal(distances, np.minimum(expected, limit).astype("f4"))


@pytest.mark.parametrize("backend", [*on_each_isa.args[1], "reference"], indirect=True)
@given(
    shape=st.tuples(st.lists(st.integers(1, 20), max_size=2), st.integers(1, 20) | st.sampled_from([63, 64, 65, 131])),
    spacing=st.lists(st.sampled_from([1.0, 0.8, 0.05, 3.3, 40.0]), min_size=3, max_size=3),
    noise=st.tuples(*[st.sampled_from([0, 0.002, 0.3])] * 2),
    limit=st.sampled_from([math.inf, math.inf, 0.5, 4.0]),
    seed=st.integers(0, 1000),
)
def test_any_surfaces(backend, shape, spacing, noise, limit, seed):
    torch.manual_seed(seed)
    shape = (*shape[0], shape[1])
    check(*(label_map(shape, 4, noise=share) for share in noise), 4, spacing[: len(shape)], limit)
    assert backend.ran() == ["distances"]


@on_each_isa
def test_a_large_surface_that_threads_share(backend):
    with using_threads(2):
        check(label_map((45, 50, 40), 2, noise=0.3), label_map((45, 50, 40), 2), 2, [0.8, 1.1, 2.0])


@pytest.mark.parametrize("ignore_index", [-1, 255])
def test_the_copy_that_leaves_a_gpu_is_narrow_and_gives_the_same_distances(ignore_index):
    masks, labels = one_hot(label_map((9, 9), 3, noise=0.3), 3), label_map((9, 9), 3, noise=0.3)
    masks[..., 0], labels[..., -1] = 1.5, ignore_index
    keep = (labels != ignore_index).float()
    pair = SegmentationPair(Segmentation(masks, False), Segmentation(labels, True), range(3), ignore_index, keep)
    copy = narrow_copy_on_cpu(pair)
    assert (copy.prediction.values.dtype, copy.keep.dtype) == (torch.bool, torch.bool)
    assert copy.labels.values.dtype == (torch.uint8 if ignore_index == 255 else torch.int16)
    found, expected = (list(surface_distances(given, [[1, 2]], True, [math.inf] * 3)) for given in (copy, pair))
    np.testing.assert_equal(found, expected)
