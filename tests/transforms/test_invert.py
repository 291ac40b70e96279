"""`Invertd` gives MONAI's results, alone and between an activation and an argmax."""

import copy
import doctest

import pytest
import torch
from monai import transforms as T
from monai.data import MetaTensor, decollate_batch, list_data_collate

import fastcore.transforms as F
from fastcore._compat import releases
from fastcore._lazy import executor
from fastcore._targets.monai.rules import inverses
from fastcore.transforms import _invert
from tests.lazy.cases.spacing import MODES, scan
from tests.lazy.harness import KEYS, assert_fused, assert_matches
from tests.patch.comparing import same_as_stock

CLASSES = 5


def orientation(rank):
    return T.Orientationd(KEYS, "RAS"[:rank], labels=None)


PIPELINES = {
    "crop, then respace": lambda rank: [
        T.ScaleIntensityd("image"),
        T.CropForegroundd(KEYS, "label", k_divisible=4, allow_smaller=False),
        T.SpatialCropd(KEYS, roi_start=[2] * rank, roi_end=[11] * rank),
        orientation(rank),
        T.Spacingd(KEYS, (1.5, 0.7, 2), mode=MODES),
    ],
    "respace, then crop": lambda rank: [
        orientation(rank),
        T.Spacingd(KEYS, 0.8, mode=MODES, padding_mode="zeros", align_corners=releases.ALIGNS_CORNERS_EXACTLY),
        T.ResizeWithPadOrCropd(KEYS, (8, 40, 9)[:rank]),
    ],
    "resize": lambda rank: [T.DivisiblePadd(KEYS, 8), T.Resized(KEYS, (9, 30, 7)[:rank], mode=("bilinear", "nearest"))],
    "flips and turns": lambda rank: [
        T.Flipd("label", 0),
        T.Flipd(KEYS, 1),
        T.Rotate90d(KEYS, 3),
        T.Compose([T.RandFlipd(KEYS, 0.6, 0), T.RandAxisFlipd(KEYS, 0.6), T.RandRotate90d(KEYS, 0.6)]),
        T.RandSpatialCropd(KEYS, 7),
    ],
    "zoom": lambda rank: [T.Zoomd(KEYS, (0.8, 1.2, 0.9)[:rank]), T.RandZoomd(KEYS, 0.6, 0.7, 1.3, "bilinear")],
    "normalize": lambda rank: [T.NormalizeIntensityd("image"), T.SpatialPadd(KEYS, 20)],
}


def predicted(preprocess, rank=3, seed=0):
    """An item as validation has it: preprocessed, batched and split again, with logits beside the image."""
    preprocess.set_random_state(seed)
    (item,) = decollate_batch(list_data_collate([preprocess(scan(rank, seed))]))
    logits = torch.randn(CLASSES, *item["image"].shape[1:], generator=torch.Generator().manual_seed(seed))
    return item | {"pred": MetaTensor(logits)}


def check(item, *arguments, **options):
    before = copy.deepcopy(item)
    ours = F.Invertd(*arguments, **options)(item)
    assert_matches(item, before)
    assert_matches(ours, T.Invertd(*arguments, **options)(before), 1e-5)
    return ours


@pytest.mark.parametrize("nearest_interp", [True, False])
@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("name", PIPELINES)
def test_known_records_are_undone_by_the_engine(calls, monkeypatch, name, rank, nearest_interp):
    for seed, compose in enumerate([T.Compose, F.Compose]):
        preprocess = compose(PIPELINES[name](rank))
        item = predicted(preprocess, rank, seed)
        expected = T.Invertd("pred", preprocess, "image", nearest_interp=nearest_interp)(copy.deepcopy(item))
        calls.clear()
        with monkeypatch.context() as patch:
            patch.setattr(T.TraceableTransform, "pop_transform", lambda *_, **__: pytest.fail("MONAI's code ran"))
            actual = F.Invertd("pred", preprocess, "image", nearest_interp=nearest_interp)(item)
        assert_matches(actual, expected, 1e-5)
        if name != "normalize" or releases.NORMALIZATION_IS_INVERTIBLE:  # without it there is only a crop to undo
            assert {backend for backend, _ in calls} == {"cpp"}


def test_other_records_are_undone_by_monai_in_their_place():
    steps = [
        T.CenterSpatialCropd(KEYS, 11),
        T.Rotated(KEYS, (0.2, 0, 0)),
        T.Spacingd(KEYS, 1.4, mode=(3, 0)),
        T.Lambdad("image", torch.neg, torch.neg),
        T.Flipd(KEYS, 0),
        T.OneOf([T.Flipd("image", 1), T.Rotate90d("image")]),
    ]
    preprocess = T.Compose(steps)
    check(predicted(preprocess), "pred", preprocess, "image", nearest_interp=False)


def test_each_key_has_its_own_options():
    preprocess = T.Compose(PIPELINES["crop, then respace"](3))
    item = predicted(preprocess) | {"image_meta_dict": {}}
    options = {"nearest_interp": (False, True, True), "device": "cpu", "post_func": (torch.abs, None, None)}
    keys, orig_keys = ["pred", "label", "absent"], ["image", "label", "image"]
    ours = check(item, keys, preprocess, orig_keys, **options, allow_missing_keys=True)
    assert ours["pred"].min() >= 0


@pytest.mark.parametrize("align_corners", [False, True])
def test_one_dictionary_transform_is_undone(align_corners):
    spacing = T.Spacingd(KEYS, 1.4, mode=MODES, align_corners=align_corners)
    check(predicted(T.Compose([spacing])), "pred", spacing, "image")
    check(predicted(T.Compose([spacing])), "pred", spacing, "image", nearest_interp=False)


def test_the_records_of_another_pipeline_raise_monais_error():
    item = predicted(used := T.Compose([T.Flipd(KEYS, 0)]))
    with pytest.raises(RuntimeError, match="applying transform") as raised:
        F.Invertd("pred", copy.deepcopy(used), "image")(item)
    assert "most recently applied" in str(raised.value.__cause__)


def test_a_prediction_without_metadata_gets_monais_warning():
    preprocess = T.Compose([T.Flipd(KEYS, 0)])
    item = predicted(preprocess)
    item["pred"] = item["pred"].as_tensor()
    with pytest.warns(UserWarning, match="not available"):
        assert F.Invertd("pred", preprocess, "image")(item)["pred"] is item["pred"]


@pytest.mark.parametrize("package", [T, F])
@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize("nearest_interp", [True, False])
@pytest.mark.parametrize("name", ["crop, then respace", "respace, then crop", "resize"])
def test_the_resampled_channels_are_not_stored_for_an_argmax(monkeypatch, name, nearest_interp, softmax, package):
    def steps(package):
        return [
            *[package.Activationsd("pred", softmax=True)] * softmax,
            package.Invertd("pred", preprocess, "image", nearest_interp=nearest_interp),
            package.AsDiscreted("pred", argmax=True),
        ]

    preprocess, channels, allocate = T.Compose(PIPELINES[name](3)), [], executor.allocate
    item = predicted(preprocess)
    monkeypatch.setattr(executor, "allocate", lambda shape, *rest: channels.append(shape[0]) or allocate(shape, *rest))
    compose = F.Compose(steps(package))
    assert_matches(compose(item), T.Compose(steps(T))(item))
    assert_fused(compose)
    assert set(channels) == {1}


def test_a_threshold_after_a_resampling_keeps_monais_edge_cases():
    values = torch.tensor([float("nan"), -float("inf"), -1.0, -0.0, 0.0, 1e-30, 0.1, float("inf")]).view(1, 2, 4)
    for level in (0, 0.1, -1):
        steps = [T.Flip(0), T.AsDiscrete(threshold=level)]
        assert_matches(F.Compose(steps)(values), T.Compose(steps)(values))


def test_the_example_runs():
    assert doctest.testmod(_invert) == (0, 7)


def test_the_patch_runs_the_drop_ins_target_on_the_stock_object(calls):
    preprocess = T.Compose(PIPELINES["resize"](3))
    item = predicted(preprocess)
    report = same_as_stock(lambda: T.Invertd("pred", preprocess, "image")(item), check=True)
    assert (list(report.replaced), report.fallbacks) == (["Invertd"], {})
    with pytest.warns(UserWarning, match="not available"):
        report = same_as_stock(lambda: T.Invertd("pred", preprocess, "mask")(item))
    assert report.fallbacks == {"Invertd": ["the sample has no 'mask'"]}


@pytest.mark.parametrize("changed", [T.Resized, T.Resize, T.Pad])
def test_an_inverse_that_was_not_compared_is_monais(calls, monkeypatch, changed):
    preprocess = T.Compose(PIPELINES["resize"](3))
    item = predicted(preprocess)
    monkeypatch.setattr(inverses._UPSTREAM[changed.inverse], "reason", "its code is new")
    check(item, "pred", preprocess, "image")
    assert calls == []
    assert F.Compose([F.Invertd("pred", preprocess, "image")]).explain()[0].reason == "its code is new"


def test_a_subclass_of_an_array_form_is_undone_by_its_own_code():
    class Marking(T.Rotate90):
        def inverse_transform(self, data, transform):
            return super().inverse_transform(data, transform) + 1

    preprocess = T.Compose([turn := T.Rotate90d(KEYS)])
    turn.rotator = Marking()
    check(predicted(preprocess), "pred", preprocess, "image")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["respace, then crop", "resize", "flips and turns", "zoom"])
@pytest.mark.parametrize("lazy", [True, None])
def test_the_records_of_a_lazy_compose(name, lazy):
    preprocess = T.Compose(PIPELINES[name](3), lazy=lazy)
    for step in preprocess.flatten().transforms:
        step.lazy = lazy is None
    check(predicted(preprocess, seed=1), "pred", preprocess, "image", nearest_interp=False)
