"""The three surface metrics, against MONAI's."""

import math
import os

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcore import backend as backends
from fastcore.metrics import HausdorffDistanceMetric, SurfaceDiceMetric, SurfaceDistanceMetric
from tests.faults.memory import ALL, layouts
from tests.metrics.segmentations import compare, label_map, needs_recent_monai, one_hot

pytestmark = [needs_recent_monai, pytest.mark.filterwarnings("ignore:the .* is all 0", "ignore::FutureWarning")]

NAMES = ["HausdorffDistanceMetric", "SurfaceDistanceMetric", "SurfaceDiceMetric"]


def options_for(name, scored_classes, **options):
    return options | ({"class_thresholds": [1.5] * scored_classes} if name == "SurfaceDiceMetric" else {})


def ran_once_per_sample(backend, samples):
    # A GPU's masks are measured by the CPU's default backend, which the fixture does not watch then.
    return backend.ran() == ["distances"] * samples or backend.device == "cuda"


@settings(max_examples=20)
@given(
    name=st.sampled_from(NAMES),
    shape=st.lists(st.integers(1, 14), min_size=2, max_size=3),
    classes=st.integers(1, 4),
    label_maps=st.tuples(st.booleans(), st.booleans()),
    dtypes=st.tuples(*[st.sampled_from(ALL)] * 2),
    two_layouts=st.tuples(layouts, layouts),
    include_background=st.booleans(),
    ignore_index=st.sampled_from([None, None, 0, 1, 100]),
    seed=st.integers(0, 1000),
    data=st.data(),
)
def test_any_input(
    backend, name, shape, classes, label_maps, dtypes, two_layouts, include_background, ignore_index, seed, data
):
    torch.manual_seed(seed)
    maps = [label_map(shape, classes, batch=2, noise=0.01) for _ in range(2)]
    if ignore_index == 100 and classes > 1:
        maps[1][..., :2] = 100
    masks = [one_hot(labels, classes) for labels in maps]
    tensors = [
        layout((labels if is_label_map and classes > 1 and dtype != torch.bool else mask).to(dtype)).to(backend.device)
        for labels, mask, is_label_map, dtype, layout in zip(maps, masks, label_maps, dtypes, two_layouts, strict=True)
    ]
    scored = classes - (classes > 1 and not include_background)
    own = {
        NAMES[0]: {"percentile": st.sampled_from([None, 0, 12.5, 50, 95, 100]), "directed": st.booleans()},
        NAMES[1]: {"symmetric": st.booleans()},
        NAMES[2]: {"class_thresholds": st.tuples(*[st.sampled_from([0, 0.8, 1, 1.6, 2.4, 50])] * scored).map(list)},
    }[name]
    options = data.draw(st.fixed_dictionaries(own))
    options |= {"include_background": include_background, "ignore_index": ignore_index}
    spacing = data.draw(st.none() | st.tuples(*[st.sampled_from([0.8, 1.0, 0.37, 4.0])] * len(shape)))
    assert compare(name, options, masks, tensors, classes, spacing=spacing).dtype == torch.float32
    assert ran_once_per_sample(backend, 2)


def test_values_worked_out_on_paper(backend):
    """Single voxels, 3, 4 and 12 apart along the axes; then a class that each side lacks, and one that both lack."""
    y_pred, y = torch.zeros(2, 1, 1, 4, 3, 4, device=backend.device)
    y_pred[..., 0, 0, 0], y[..., 3, 2, 3], y_pred[..., 1, 1, 1], y[..., 2, 2, 2] = 1, 1, 2, 3
    for metric, expected in [
        (HausdorffDistanceMetric(percentile=95, num_classes=5), [13, math.inf, math.inf, math.nan]),
        (SurfaceDistanceMetric(num_classes=5), [13, math.inf, math.inf, math.nan]),
        (SurfaceDiceMetric([13] * 4, num_classes=5), [1, 0, 0, math.nan]),
        (SurfaceDiceMetric([12.999] * 4, num_classes=5), [0, 0, 0, math.nan]),
    ]:
        np.testing.assert_array_equal(metric(y_pred, y, spacing=(1, 2, 4)).cpu(), [expected])
    assert ran_once_per_sample(backend, 4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("include_background", [False, True])
def test_empty_classes_give_monais_values_and_warnings(calls, name, include_background):
    y_pred, y = torch.zeros(2, 1, 4, 6, 6)
    y_pred[0, :2, 1:4], y[0, ::2, 2:] = 1, 1
    compare(name, options_for(name, 3 + include_background, include_background=include_background), (y_pred, y))
    assert calls == [("cpp", "distances")]


@pytest.mark.parametrize("name", NAMES)
def test_only_a_value_of_one_belongs_to_a_mask(calls, name):
    masks = torch.tensor([0, 1, 1, 0.5, 255, math.nan])[torch.randint(6, (2, 1, 2, 9, 9))]
    assert compare(name, options_for(name, 1), list(masks)).isfinite().all()


def test_a_lone_channel_is_scored_against_the_foreground_of_two(calls):
    y_pred, y = torch.rand(2, 1, 1, 9, 9).round()
    compare(NAMES[0], {}, (y_pred, one_hot(y, 2)))


@pytest.mark.parametrize("shape", [(40,), (3, 4, 3, 5)])
def test_one_and_four_spatial_axes(calls, shape):
    compare(NAMES[0], {}, list(torch.rand(2, 1, 2, *shape).round()))
    assert calls == [("cpp", "distances")] * (len(shape) == 1)


@pytest.mark.parametrize("percentile", [0.1, 33.3, 95, 99.9])
def test_percentiles_of_large_surfaces(calls, percentile):
    masks = [one_hot(label_map((30, 40, 70), 3, noise=0.001), 3) for _ in range(2)]
    compare(NAMES[0], {"percentile": percentile, "include_background": True}, masks, spacing=(0.7, 0.9, 2.5))


SPACINGS = [
    2,
    0.7,
    (1, 3),
    [0.5, 2.0],
    np.array([0.5, 2.0]),
    [-0.5, 2.0],
    [(1, 2), (3, 1)],
    np.array([[0.5, 2], [3, 1]]),
]


@pytest.mark.parametrize("spacing", SPACINGS, ids=str)
def test_each_of_monais_forms_of_spacing(calls, spacing):
    compare(NAMES[1], {}, list(torch.rand(2, 2, 2, 9, 9).round()), spacing=spacing)


@pytest.mark.parametrize(
    ("spacing", "same_as"),
    [
        (np.float32(0.5), 0.5),
        ((1, 0.5), (1.0, 0.5)),
        (np.array([2, 3]), (2, 3)),
        (torch.tensor([[0.5, 2], [3, 1]]), [[0.5, 2.0], [3.0, 1.0]]),
        ([torch.tensor([0.5, 2]), np.array([3, 1], "f4")], [[0.5, 2.0], [3.0, 1.0]]),
    ],
    ids=str,
)
def test_forms_of_spacing_that_monai_refuses(spacing, same_as):
    masks = list(torch.rand(2, 2, 2, 9, 9).round())
    expected = compare(NAMES[1], {}, masks, spacing=same_as)
    assert torch.equal(SurfaceDistanceMetric()(*masks, spacing=spacing), expected)
    assert torch.equal(SurfaceDistanceMetric()(*map(list, masks), spacing=spacing), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (NAMES[0], {"distance_metric": "chessboard"}),
        (NAMES[1], {"distance_metric": "taxicab", "ignore_index": 0}),
        (NAMES[1], {"per_component": True}),
        (NAMES[2], {"use_subvoxels": True, "class_thresholds": [1.0]}),
    ],
)
@pytest.mark.parametrize("spacing", [None, (0.5, 2.0, 1.0)])
def test_rare_options_run_monais_code_and_take_label_maps_too(calls, name, options, spacing):
    maps = list(torch.rand(2, 1, 1, 5, 6, 7).round())
    masks = [one_hot(labels, 2) for labels in maps]
    compare(name, options, masks, spacing=spacing)
    compare(name, options, masks, maps, num_classes=2, spacing=spacing)
    assert calls == []
    with backends.use("cpp"), pytest.raises(backends.BackendError, match=next(iter(options))):
        compare(name, options, masks)


@pytest.mark.parametrize(
    ("metric", "spacing", "message"),
    [
        (HausdorffDistanceMetric(), (1, 2, 3), r"2 numbers \(one per spatial axis\).*got \(1, 2, 3\)"),
        (HausdorffDistanceMetric(), [(1, 2)], "each of the batch's 2 samples"),
        (HausdorffDistanceMetric(), [(1, 2), (1,)], "same number of values for each sample"),
        (HausdorffDistanceMetric(), (1, 0), r"other than 0.*got \(1, 0\)"),
        (HausdorffDistanceMetric(), math.nan, "finite.*got nan"),
        (HausdorffDistanceMetric(), "1.5", "got '1.5'"),
        (HausdorffDistanceMetric(percentile=101), None, "from 0 to 100; got 101"),
        (HausdorffDistanceMetric(distance_metric="cosine"), None, "cosine"),
        (SurfaceDiceMetric([1, 1, 1]), None, "has 3 values, but 2 classes are scored with include_background=False"),
        (SurfaceDiceMetric([1, -1]), None, r"0 or more; got \[1, -1\]"),
        (SurfaceDiceMetric([1, math.inf]), None, "finite"),
    ],
)
def test_bad_options(metric, spacing, message):
    with pytest.raises(ValueError, match=message):
        metric(*torch.ones(2, 2, 3, 4, 4), spacing=spacing)
    assert len(metric) == 0


def test_a_list_needs_a_row_of_spacing_for_each_sample_or_one_for_all():
    samples = list(torch.ones(3, 2, 4, 4))
    assert HausdorffDistanceMetric()(samples, samples, spacing=[(1, 2)]).tolist() == [[0]] * 3
    with pytest.raises(ValueError, match="spacing has 2 rows but there are 3 samples"):
        HausdorffDistanceMetric()(samples, samples, spacing=[(1, 2), (1, 2)])


@pytest.mark.skipif("FASTCORE_TEST_LABELS" not in os.environ, reason="set FASTCORE_TEST_LABELS to a NIfTI label map")
@pytest.mark.parametrize("name", [*NAMES, "MeanIoU"])
def test_a_real_scan(calls, name):
    """Its 13 largest structures, against a copy that is shifted and has stray voxels."""
    labels = torch.from_numpy(np.asarray(nibabel.load(os.environ["FASTCORE_TEST_LABELS"]).dataobj).astype("i8"))
    largest = labels.flatten().bincount().argsort(descending=True)[:14]
    y = torch.zeros(int(labels.max()) + 1, dtype=torch.uint8).index_put_([largest], torch.arange(14).byte())[labels]
    y_pred = torch.where(torch.rand(y.shape) < 1e-4, torch.randint_like(y, 14), y.roll((1, -2, 1), (0, 1, 2)))
    maps = [y_pred[None, None], y[None, None]]
    masks = [one_hot(labels, 14) for labels in maps]
    options = options_for(name, 14, include_background=True) | ({"percentile": 95} if name == NAMES[0] else {})
    call = {} if name == "MeanIoU" else {"spacing": (0.8, 0.9, 4.0)}
    assert torch.equal(compare(name, options, masks, **call), compare(name, options, masks, maps, 14, **call))
    assert {served_by for served_by, _ in calls} == {"cpp"}
