"""nnU-Net's resampling and export, stock against patched."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastcore._targets.nnunet import export, resampling
from tests.nnunet.plans import LABELS, REGIONS, make_predictor
from tests.patch.comparing import same_as_stock

# isort: split
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape as convert
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg

NAME = "resample_data_or_seg"
shapes = st.tuples(*[st.sampled_from([1, 2, 3, 4, 6, 9, 18])] * 3)
KINDS = {  # the dtype, whether it holds labels, the order, and the tolerance
    "image": ("f4", False, 3, 1e-7),
    "double": ("f8", False, 3, 1e-12),
    "linear": ("f4", False, 1, 1e-7),
    "nearest": ("f4", False, 0, 0),
    "logits": ("f2", False, 1, 0),
    "labels": ("f4", True, 1, 0),
    "mask": ("i1", True, 1, 0),
    "nearest labels": ("i2", True, 0, 0),
}


@pytest.mark.parametrize("kind", KINDS)
@given(shapes, shapes, st.sampled_from([None, 0, 1, 2]), st.integers(0, 999))
def test_resampling(kind, shape, new_shape, axis, seed):
    (dtype, is_seg, order, tolerance), rng = KINDS[kind], np.random.default_rng(seed)
    size = (2, *shape[::-1])
    data = (rng.integers(-1, 3, size) if is_seg else rng.normal(size=size)).astype(dtype).transpose(0, 3, 2, 1)
    arguments = (data, new_shape, is_seg, axis, order, axis is not None)
    report = same_as_stock(lambda: resample_data_or_seg(*arguments), tolerance, check=True)
    assert (report.replaced, report.fallbacks) == ({NAME: 1} if shape != new_shape else {}, {})


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (np.float32, {"order": 2}, "the order is 2"),
        (np.float16, {}, "the order is 3, for float16"),
        (np.int16, {"is_seg": True}, "the order is 3, for labels"),
        (np.int16, {}, "integer dtype"),
        (np.float32, {"is_seg": True, "order": 1}, "not a whole number"),
        (np.float32, {"do_separate_z": True, "axis": 0, "order_z": 1}, "order_z is 1"),
        (np.float32, {"dtype_out": np.float64}, "dtype_out"),
        (lambda data: np.where(data > 2, np.nan, data), {"order": 1}, "NaN"),
        (lambda data: np.where(data > 2, np.nan, data).astype("f2"), {"order": 1}, "NaN"),
    ],
)
def test_what_is_left_to_stock(change, options, reason):
    data = change(np.random.default_rng(0).uniform(0, 3, (1, 3, 4, 5)))
    report = same_as_stock(lambda: resample_data_or_seg(data, (4, 6, 7), **options), 0)
    assert (report.replaced, reason in report.fallbacks[NAME][0]) == ({}, True)


def test_only_labels_depend_on_the_release_of_batchgenerators(monkeypatch):
    monkeypatch.setattr(resampling.LABEL_RESIZING, "reason", "it has changed")
    data = np.arange(24, dtype="f4").reshape(1, 2, 3, 4)
    report = same_as_stock(lambda: [resample_data_or_seg(data, (3, 3, 3), is_seg, order=1) for is_seg in (False, True)])
    assert (report.replaced, report.fallbacks) == ({NAME: 1}, {NAME: ["it has changed"]})


def conversion(predictor, logits, shape=(9, 23, 40), spacing=(2.5, 1.0, 1.1), **options):
    properties = {
        "spacing": spacing,
        "shape_after_cropping_and_before_resampling": shape,
        "shape_before_cropping": [size + 3 for size in shape],
        "bbox_used_for_cropping": [[1, size + 1] for size in shape],
    }
    managers = predictor.plans_manager, predictor.configuration_manager, predictor.label_manager
    return lambda: convert(logits, *managers, properties, **options, num_threads_torch=1)


def logits_for(predictor, shape=(7, 12, 15)):
    """Many are tied, or within a rounding of each other or of 0."""
    rng, size = np.random.default_rng(0), (predictor.label_manager.num_segmentation_heads, *shape)
    return (rng.integers(-1, 2, size) * 3 + rng.integers(-1, 2, size) / 512).astype(np.float16)


@pytest.mark.parametrize("labels", [LABELS, REGIONS], ids=["labels", "regions"])
@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize(
    ("plan", "scan"),
    [
        ({}, {}),
        ({"transpose": (2, 0, 1)}, {"spacing": (5.0, 1.0, 1.0)}),
        ({"spacing": (6.0, 1.5, 1.5)}, {"shape": (5, 7, 8)}),
        ({"spacing": (1.5, 1.5), "patch_size": (8, 8)}, {"shape": (7, 23, 40)}),
        ({}, {"shape": (7, 12, 15)}),
    ],
    ids=["plain", "thick and transposed", "shrinking", "2d", "same shape"],
)
def test_export_changes_no_label(monkeypatch, labels, has_probabilities, plan, scan):
    monkeypatch.setattr(export, "_SLAB", 8000)
    predictor = make_predictor(labels, **plan)
    logits = torch.from_numpy(logits_for(predictor))
    program = conversion(predictor, logits, **scan, return_probabilities=has_probabilities)
    report = same_as_stock(program, 2e-7, check=True)
    assert (report.replaced, report.fallbacks) == ({"convert_predicted_logits": 1}, {})


def test_export_of_many_classes_never_holds_the_resampled_logits(calls):
    predictor = make_predictor({"labels": {"background": 0} | {str(label): label for label in range(1, 300)}})
    logits = np.random.default_rng(0).normal(size=(300, 2, 3, 4)).astype(np.float16)
    program = conversion(predictor, logits, shape=(3, 5, 9))
    same_as_stock(program, 0)
    assert calls == [("cpp", "argmax")]
    assert program().max() > 255


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda predictor, logits: logits.astype("f4"), "torch.float32"),
        (lambda predictor, logits: np.where(logits > 3, np.nan, logits), "NaN"),
        (lambda predictor, logits: setattr(predictor.label_manager, "inference_nonlin", torch.tanh), "activation"),
        (lambda p, logits: p.configuration_manager.resampling_fn_probabilities.keywords.update(order=3), "linearly"),
    ],
)
def test_an_export_that_is_left_to_stock(change, reason):
    predictor = make_predictor()
    changed = change(predictor, logits := logits_for(predictor))
    report = same_as_stock(conversion(predictor, logits if changed is None else changed), 0)
    assert reason in report.fallbacks["convert_predicted_logits"][0]
    assert report.replaced["LabelManager"] == 1
