"""Sliding windows, post-processing, metrics and their handlers."""

import monai.metrics as M
import pytest
import torch
from ignite.engine import Engine
from monai import handlers, inferers
from monai import transforms as T
from monai.data import MetaTensor, list_data_collate
from monai.inferers import sliding_window_inference

import fastcore.inferers
from tests.patch.comparing import patched, same_as_stock

METRICS = {
    "DiceMetric": {"include_background": False},
    "MeanIoU": {"ignore_empty": False},
    "HausdorffDistanceMetric": {"percentile": 95},
    "SurfaceDistanceMetric": {"symmetric": True},
    "SurfaceDiceMetric": {"class_thresholds": [1.0, 2.0]},
}


def masks():
    return [(torch.rand(2, 3, 9, 10) > 0.6).float() for _ in range(2)]


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("wrap", [torch.clone, list, lambda batch: list_data_collate([MetaTensor(x) for x in batch])])
def test_a_metric(calls, name, wrap):
    def program():
        metric = getattr(M, name)(**METRICS[name])
        return [metric(*map(wrap, masks())) for _ in range(2)], metric.aggregate(), metric.aggregate("none")[3]

    report = same_as_stock(program, check=True)
    assert (list(report.replaced), report.fallbacks) == ([name], {})
    assert {backend for backend, _ in calls} == {"cpp"}


def test_monais_handlers_use_the_replaced_metrics():
    def program():
        engine = Engine(lambda engine, batch: batch)
        for kind in (handlers.MeanDice, handlers.HausdorffDistance, handlers.SurfaceDistance, handlers.MeanIoUHandler):
            kind().attach(engine, kind.__name__)
        return engine.run([masks()]).metrics

    assert same_as_stock(program).replaced.keys() == METRICS.keys() - {"SurfaceDiceMetric"}


def test_a_metrics_option_that_needs_monais_code():
    report = same_as_stock(lambda: M.HausdorffDistanceMetric(distance_metric="taxicab")(*masks()), 0)
    assert report.fallbacks == {"HausdorffDistanceMetric": ["distance_metric='taxicab'"]}


@pytest.mark.parametrize("owner", [lambda metric: metric, lambda metric: metric.dice_helper])
def test_dice_options_that_are_set_later_count_as_in_monai(owner):
    def program():
        metric = M.DiceMetric()
        owner(metric).include_background = False
        return metric(*masks())

    assert same_as_stock(program).replaced == {}


def test_a_subclass_may_use_the_name_of_a_drop_ins_option():
    class Counting(M.MeanIoU):
        def __init__(self):
            super().__init__()
            self.num_classes = 3

    assert same_as_stock(lambda: Counting()(*(mask[:, :1] for mask in masks()))).replaced == {"Counting": 1}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Activations", {"sigmoid": True}),
        ("AsDiscrete", {"threshold": 0.5}),
        ("FillHoles", {}),
        ("KeepLargestConnectedComponent", {"connectivity": 1}),
        ("RemoveSmallObjects", {"min_size": 3}),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_post_processing_in_both_forms(name, options):
    def program():
        first, second = (MetaTensor(mask[0, :1]) for mask in masks())
        return getattr(T, name)(**options)(first), getattr(T, f"{name}d")("pred", **options)({"pred": second})

    assert same_as_stock(program, check=True).replaced == {name: 2}


def test_post_processing_in_a_compose_is_not_reported_as_a_fallback():
    report = same_as_stock(lambda: T.Compose([T.AsDiscrete(argmax=True), T.FillHoles()])(torch.rand(2, 6, 6)))
    assert (report.replaced["FillHoles"], report.fallbacks) == (1, {})


def test_post_processing_falls_back():
    report = same_as_stock(lambda: T.Activations(other=torch.tanh)(torch.rand(2, 4, 4)), 0)
    assert (report.replaced, list(report.fallbacks)) == ({}, ["Activations"])


def test_switching_post_processing_off_reaches_into_a_compose(calls):
    report = same_as_stock(
        lambda: T.Compose([T.Activations(softmax=True)])(torch.rand(2, 4, 4)), 0, disable="postprocessing"
    )
    assert calls == []
    assert report.fallbacks == {"Compose(Activations)": ["none of its transforms has a rule"]}


@pytest.mark.parametrize(
    "infer",
    [
        lambda image, net: sliding_window_inference(image, 6, 2, net, mode="gaussian"),
        lambda image, net: sliding_window_inference(predictor=net, inputs=image, roi_size=6, sw_batch_size=2),
        lambda image, net: sliding_window_inference(image, 6, 2, lambda x: {"a": net(x), "b": x}),
        inferers.SlidingWindowInferer(6, 3),
        inferers.SlidingWindowInferer(6, 3, buffer_steps=1),
        inferers.SlidingWindowInfererAdapt(6, 3),
    ],
)
@pytest.mark.parametrize("has_gradient", [False, True])
def test_sliding_windows_run_the_network_as_often_as_monai(infer, has_gradient):
    def program():
        net = torch.nn.Sequential(torch.nn.Conv2d(1, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.Dropout())
        with torch.set_grad_enabled(has_gradient):
            return infer(MetaTensor(torch.rand(1, 1, 9, 11)), net), dict(net.state_dict()), torch.rand(1)

    report = same_as_stock(program, check=True, disable=["models"])
    assert report.replaced == {"sliding_window_inference": 1}
    assert "sliding_window_inference" in report.differences


def test_the_drop_in_still_reaches_monais_sliding_windows():
    same_as_stock(
        lambda: fastcore.inferers.sliding_window_inference(torch.rand(1, 1, 9, 9).double(), 6, 1, torch.sin), 0
    )


def test_a_predictors_error_is_not_run_twice():
    seen = []

    def predictor(window):
        seen.append(window)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        patched(lambda: sliding_window_inference(torch.rand(1, 1, 9, 9), 6, 1, predictor))
    assert len(seen) == 1
