"""DiceMetric on every backend, against MONAI's."""

import inspect

import monai.metrics
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor, decollate_batch
from monai.transforms import Activations, AsDiscrete, Compose

from fastcore._compat import releases
from fastcore.metrics import DiceMetric
from tests.losses.contract import LAYOUTS, sample

IGNORES = "ignore_index" in inspect.signature(monai.metrics.DiceMetric).parameters


def check(backend, pred, label, discrete=None, from_logits=False, **options):
    actual = DiceMetric(from_logits=from_logits, **options)(pred, label)
    assert backend.ran() == ["count"]
    discrete = pred if discrete is None else discrete
    expected = monai.metrics.DiceMetric(**options)(discrete.cpu().double(), label.cpu().double())
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.cpu().double(), expected.double(), rtol=1e-6, atol=0, equal_nan=True)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(2, 9), st.integers(1, 30), st.integers(1, 30)),
    reading=st.sampled_from(["masks", "indices", "sigmoid", "softmax"]),
    labels=st.sampled_from(["indices", "one-hot", "masks", "soft"]),
    layouts=st.tuples(*[st.sampled_from(sorted(LAYOUTS))] * 2),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    options=st.fixed_dictionaries(
        {"include_background": st.booleans(), "ignore_empty": st.booleans()},
        optional={"ignore_index": st.sampled_from([0, 1, 255])} if IGNORES else {},
    ),
    seed=st.integers(0, 1000),
)
def test_any_input(backend, shape, reading, labels, layouts, dtype, options, seed):
    torch.manual_seed(seed)
    logits, label = sample(shape, labels, backend.device)
    logits, label = LAYOUTS[layouts[0]](logits.round().to(dtype)), LAYOUTS[layouts[1]](label)
    discrete = logits.argmax(1, keepdim=True) if reading in ("indices", "softmax") else logits >= 0
    given_as = (discrete, False) if reading in ("masks", "indices") else (logits, reading)
    check(backend, given_as[0], label, discrete, given_as[1], num_classes=shape[1], **options)


@pytest.mark.parametrize("classes", [1, 3, 130])
@pytest.mark.parametrize("ignore_empty", [True, False])
def test_empty_classes_and_values_that_name_none(backend, classes, ignore_empty):
    pred, label = (torch.randint(2, (3, 1, 37), device=backend.device).float() for _ in range(2))
    pred[0], label[:2], pred[2, 0, :4], label[2, 0, 2:7] = 0, 0, 1.5, 255
    check(backend, pred, label, num_classes=classes, ignore_empty=ignore_empty, include_background=False)


def test_many_voxels(backend):
    logits, label = sample((1, 2, 30, 31, 41), "indices", backend.device)
    check(backend, logits, label.byte(), logits.argmax(1, keepdim=True), True, num_classes=2)
    check(backend, logits > 0, logits > 1)


@pytest.mark.parametrize("classes", [1, 2])
def test_fewer_classes_than_channels(backend, classes):
    logits, label = sample((2, 4, 37), "one-hot", backend.device)
    check(backend, logits > 0, label, num_classes=classes)


@pytest.mark.parametrize("classes", [None, 2])
def test_one_channel_of_logits(backend, classes):
    logits, label = sample((2, 1, 37), "masks", backend.device)
    check(backend, logits, label, logits >= 0, True, num_classes=classes)


def test_nan_and_infinite_logits_win_as_in_argmax(backend):
    logits, label = sample((2, 3, 37), "indices", backend.device)
    logits[0, 1:, :9], logits[0, 0, 5:14], logits[1, :, :9] = torch.nan, torch.inf, -torch.inf
    check(backend, logits, label, logits.argmax(1, keepdim=True), "softmax", num_classes=3)


@pytest.mark.parametrize("reduction", ["mean", "sum", "mean_batch", "mean_channel", "none"])
@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_a_validation_loop(calls, reduction, kind):
    """From logits, on lists of MetaTensors, it equals MONAI's usual post-processing and metric."""
    steps = {"softmax": {"argmax": True, "to_onehot": 3}, "sigmoid": {"threshold": 0.5}}[kind]
    post = Compose([Activations(**{kind: True}), AsDiscrete(**steps)])
    options = {"reduction": reduction, "get_not_nans": True, "include_background": False}
    ours, theirs = DiceMetric(from_logits=kind, **options), monai.metrics.DiceMetric(**options)
    for size in (3, 9):
        logits, label = (decollate_batch(MetaTensor(t)) for t in sample((2, 3, size, 2), "one-hot"))
        ours(logits, label), theirs([post(x) for x in logits], label)
    torch.testing.assert_close(ours.aggregate(), theirs.aggregate())
    assert calls == [("cpp", "count")] * 4


@pytest.mark.skipif(not releases.SINCE_1_6_0, reason="this MONAI lacks per_component")
def test_per_component_is_monais():
    logits, label = sample((2, 2, 9, 9), "one-hot")
    discrete = torch.zeros_like(label).scatter_(1, logits.argmax(1, keepdim=True), 1)
    expected = monai.metrics.DiceMetric(per_component=True)(discrete, label)
    torch.testing.assert_close(DiceMetric(per_component=True, from_logits=True)(logits, label), expected)


def test_the_signature_is_monais():
    ours, theirs = (list(inspect.signature(c).parameters.values()) for c in (DiceMetric, monai.metrics.DiceMetric))
    assert [(p.name, p.default) for p in ours[: len(theirs)]] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize(
    ("options", "pred", "label", "message"),
    [
        ({}, torch.ones(2, 3), torch.ones(2, 3), "at least 3 dimensions"),
        ({}, torch.ones(2, 3, 4), torch.ones(2, 3, 5), r"\(2, 3, 5\) but y_pred has shape \(2, 3, 4\)"),
        ({}, torch.ones(2, 3, 4), torch.ones(2, 2, 4), r"\(2, 2, 4\) but y_pred has shape \(2, 3, 4\)"),
        ({"num_classes": 4}, torch.ones(2, 3, 4), torch.ones(2, 1, 4), "for 4 classes"),
        ({}, torch.ones(2, 3, 4), torch.ones(2, 3, 4, device="meta"), "meta but y_pred is on cpu"),
        ({"from_logits": "softmax"}, torch.ones(2, 1, 4), torch.ones(2, 1, 4), "two channels or more"),
        ({"from_logits": "argmax"}, None, None, "'sigmoid' or 'softmax'; got 'argmax'"),
    ],
)
def test_bad_input(options, pred, label, message):
    with pytest.raises(ValueError, match=message):
        DiceMetric(**options)(pred, label)
