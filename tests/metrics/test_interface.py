"""What the IoU and surface metrics share: MONAI's interface, the checks of their input, and gathering across ranks."""

import inspect
import multiprocessing
import os
import pickle
from datetime import timedelta

import monai.metrics
import pytest
import torch
import torch.distributed as dist
from monai.data import MetaTensor, decollate_batch
from monai.utils import MetricReduction

import fastcore.metrics
from tests.metrics.segmentations import needs_recent_monai, one_hot
from tests.support import LOOPBACK

NAMES = ["HausdorffDistanceMetric", "SurfaceDistanceMetric", "SurfaceDiceMetric", "MeanIoU"]
each_metric = pytest.mark.parametrize("name", NAMES)
pytestmark = pytest.mark.filterwarnings("ignore:the .* is all 0", "ignore::FutureWarning")


def create(library, name, **options):
    """A metric for two classes and the background."""
    return getattr(library.metrics, name)(*[[1.0, 2.0]] * (name == "SurfaceDiceMetric"), **options)


def masks(batch, size=6):
    """The last sample lacks class 2, so that some scores are NaN."""
    maps = torch.randint(3, (2, batch, 1, size, 5))
    maps[:, -1:].clamp_(max=1)
    return [one_hot(labels, 3) for labels in maps]


@each_metric
def test_the_signature_is_monais(name):
    ours, theirs = (list(inspect.signature(getattr(m.metrics, name)).parameters.values()) for m in (fastcore, monai))
    assert [(p.name, p.default) for p in ours[: len(theirs)]] == [(p.name, p.default) for p in theirs]
    assert (ours[-1].name, ours[-1].kind) == ("num_classes", inspect.Parameter.KEYWORD_ONLY)


@each_metric
def test_a_validation_loop_over_lists_of_metatensors(name):
    ours, theirs = (create(library, name, get_not_nans=True) for library in (fastcore, monai))
    for size in (4, 9):
        y_pred, y = (decollate_batch(MetaTensor(tensor)) for tensor in masks(2, size))
        ours(y_pred=y_pred, y=y), theirs(y_pred=y_pred, y=y)
    ours = pickle.loads(pickle.dumps(ours))
    for reduction in MetricReduction:
        expected = [torch.as_tensor(value).as_subclass(torch.Tensor) for value in theirs.aggregate(reduction)]
        torch.testing.assert_close(list(ours.aggregate(reduction)), expected, equal_nan=True)
    assert len(ours) == 4
    ours.reset()
    assert len(ours) == 0


@each_metric
@pytest.mark.parametrize(
    ("num_classes", "y_pred", "y", "message"),
    [
        (None, (2, 3), (2, 3), "at least 3 dimensions"),
        (None, (2, 3, 4, 4), (2, 3, 4, 5), r"\(2, 3, 4, 4\) and y has shape \(2, 3, 4, 5\).*same samples and voxels"),
        (None, (2, 3, 4, 4), (1, 3, 4, 4), "same samples and voxels"),
        (None, (2, 3, 4, 4), (2, 1, 4, 4), "same number of channels.*give the metric num_classes"),
        (3, (2, 4, 4, 4), (2, 1, 4, 4), r"\(2, 4, 4, 4\).*num_classes=3"),
        (0, (), (), "num_classes must be.*got 0"),
        (2.5, (), (), "num_classes must be.*got 2.5"),
    ],
)
def test_bad_shapes(name, num_classes, y_pred, y, message):
    with pytest.raises(ValueError, match=message):
        create(fastcore, name, num_classes=num_classes)(torch.ones(y_pred), torch.ones(y))


@each_metric
def test_labels_that_are_missing_or_elsewhere(name):
    metric, (y_pred, y) = create(fastcore, name), masks(2)
    with pytest.raises(ValueError, match="y_pred has 2 samples but y has 1"):
        metric(list(y_pred), list(y)[:1])
    with pytest.raises(ValueError, match="y is on meta but y_pred is on cpu"):
        metric(y_pred, y.to("meta"))
    for given in (y_pred, list(y_pred)):
        with pytest.raises(TypeError, match="y must be a tensor"):
            metric(given)
    assert len(metric) == 0


@pytest.mark.parametrize("name", [NAMES[0], "MeanIoU"])
def test_a_label_map_with_a_value_that_is_no_class(backend, name):
    metric = create(fastcore, name, num_classes=3)
    for side, label in enumerate(["y_pred", "y"]):
        for value in (3.0, -1.0, 0.5, 2.0**40, torch.nan, torch.inf):
            maps = torch.zeros(2, 2, 1, 20, 30, device=backend.device)
            maps[side, 1, 0, 17, 3] = value
            with pytest.raises(ValueError, match=f"^{label} holds the value .*, but with num_classes=3") as error:
                metric(*maps)
            assert str(float(str(error.value).split()[4].rstrip(","))) == str(value)  # from a GPU, 3.0 comes as 3
    assert len(metric) == 0


@needs_recent_monai
def test_an_ignored_value_in_the_prediction_counts_for_no_class(backend):
    y_pred, y = torch.tensor([[[[1, 255, 1]]], [[[1, 1, 255]]]], device=backend.device)
    assert fastcore.metrics.MeanIoU(False, ignore_index=255, num_classes=2)(y_pred, y).item() == 0.5


def score_on_rank(rank, store, cases):
    """Each metric's gathered scores, when the cases are split 2 to 1 and when rank 1 has none."""
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=120), world_size=2, rank=rank)
    results = []
    for name in NAMES:
        for split in (2, 3):
            metric, own = create(fastcore, name), slice(split, None) if rank else slice(split)
            for y_pred, y in zip(*(torch.from_numpy(array[own]) for array in cases), strict=True):
                metric([y_pred], [y])
            results.append((metric.aggregate().numpy(), metric.get_buffer().numpy()))
    dist.destroy_process_group()
    return results


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_ranks_each_get_all_scores(tmp_path):
    cases = masks(3)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        jobs = [(rank, tmp_path / "store", [tensor.numpy() for tensor in cases]) for rank in range(2)]
        ranks = pool.starmap_async(score_on_rank, jobs, chunksize=1).get(300)
    for index, name in enumerate(NAMES):
        metric = create(monai, name)
        metric(*cases)
        for results in ranks:
            for found in results[2 * index : 2 * index + 2]:
                expected = [metric.aggregate(), metric.get_buffer()]
                torch.testing.assert_close(list(map(torch.from_numpy, found)), expected, equal_nan=True)
