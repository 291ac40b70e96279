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
import fastcore.metrics
import fastcore.transforms
from fastcore._ops import select
from fastcore._targets.monai import components, discrete, metrics, sliding_window
from tests.patch.comparing import assert_same, patched, same_as_stock, seeded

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
    assert (report.replaced.keys() - {"list_data_collate", "decollate_batch"}, report.fallbacks) == ({name}, {})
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
    def program(library=M):
        metric = library.DiceMetric()
        owner(metric).include_background = False
        return metric(*masks())

    assert same_as_stock(program).replaced == {"DiceMetric": 1}
    torch.testing.assert_close(seeded(lambda: program(fastcore.metrics)), seeded(program))


def test_a_changed_dice_helper_runs_as_it_is():
    def program(library=M):
        metric = library.DiceMetric()
        metric.dice_helper.threshold = True
        return metric(torch.rand(2, 3, 9, 10), masks()[0])

    assert same_as_stock(program, 0).fallbacks == {"DiceMetric": ["its dice_helper was changed"]}
    torch.testing.assert_close(seeded(lambda: program(fastcore.metrics)), seeded(program))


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
    assert report.fallbacks == {"Compose(Activations)": ["Activations is not fused, as postprocessing is switched off"]}


@pytest.mark.parametrize(
    "infer",
    [
        lambda image, net: sliding_window_inference(image, 6, 2, net, mode="gaussian"),
        lambda image, net: sliding_window_inference(predictor=net, inputs=image, roi_size=6, sw_batch_size=2),
        lambda image, net: sliding_window_inference(image, 6, 2, lambda x: {"a": net(x), "b": x}),
        inferers.SlidingWindowInferer(6, 3),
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
    assert list(report.fallbacks if has_gradient else report.replaced) == ["sliding_window_inference"]
    assert has_gradient or "sliding_window_inference" in report.differences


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


def test_buffered_windows_are_monais():
    inferer = inferers.SlidingWindowInferer(6, 3, buffer_steps=1)
    report = same_as_stock(lambda: inferer(torch.rand(1, 1, 9, 11), torch.sin), 0, check=True)
    assert report.fallbacks == {"sliding_window_inference": ["it has a process_fn or buffer_steps"]}


def reusing_its_output():
    buffer = torch.empty(3, 1, 6, 6)
    return lambda windows: torch.sin(windows, out=buffer[: len(windows)])


@pytest.mark.parametrize("size", [(9, 11), (4, 11)])  # the second is padded
@pytest.mark.parametrize("sw_batch_size", [1, 3])
@pytest.mark.parametrize(
    "make",
    [
        reusing_its_output,
        lambda: lambda windows: windows.add_(1).sin(),
        lambda: lambda windows: windows.add_(1).double(),  # MONAI's code takes over after the first batch
    ],
)
def test_a_predictor_may_write_into_its_windows_and_its_last_output(make, sw_batch_size, size):
    def program(infer=sliding_window_inference):
        images = [torch.rand(1, 1, *size), torch.rand(1, 1, *size[::-1]).mT]
        return [infer(image, 6, sw_batch_size, make(), 0.5, "gaussian") for image in images], images

    is_ours = make()(torch.zeros(1, 1, 6, 6)).dtype == torch.float32
    assert same_as_stock(program, 0, check=True).replaced == ({"sliding_window_inference": 2} if is_ours else {})
    assert_same(seeded(lambda: program(fastcore.inferers.sliding_window_inference)), seeded(program), 0)


def label_map():
    return MetaTensor(torch.randint(3, (1, 12, 13)).float())


def score(name, library=M, **options):
    return getattr(library, name)(**METRICS[name] | options)(
        *masks(), **{"spacing": [1.5, 2.0]} if "Surf" in name else {}
    )


def post_process(name, library=T, **options):
    image = MetaTensor(torch.randn(3, 12, 13)) if name in ("Activations", "AsDiscrete") else label_map()
    return getattr(library, name)(**options)(image)


def infer(name, library=inferers, **options):
    inferer = getattr(library, name)(**{"roi_size": [6, -1], "sw_batch_size": 2} | options)
    return inferer(torch.rand(1, 1, 9, 11), torch.sin)


DROP_INS = {score: fastcore.metrics, post_process: fastcore.transforms, infer: fastcore.inferers}
CALLS = [
    (metrics.DICE, score, "DiceMetric", {}),
    (metrics.IOU, score, "MeanIoU", {}),
    (metrics.HAUSDORFF, score, "HausdorffDistanceMetric", {}),
    (metrics.SURFACE_DISTANCE, score, "SurfaceDistanceMetric", {}),
    (metrics.SURFACE_DICE, score, "SurfaceDiceMetric", {}),
    (discrete.ACTIVATIONS, post_process, "Activations", {"softmax": True}),
    (discrete.AS_DISCRETE, post_process, "AsDiscrete", {"argmax": True}),
    (sliding_window.SLIDING_WINDOWS, infer, "SlidingWindowInferer", {}),
    (components.FILL_HOLES, post_process, "FillHoles", {}),
    (components.KEEP_LARGEST, post_process, "KeepLargestConnectedComponent", {}),
    (components.REMOVE_SMALL, post_process, "RemoveSmallObjects", {}),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("target", "call", "name", "options"), CALLS)
def test_changed_upstream_code_runs_for_the_patch_and_the_drop_in(monkeypatch, target, call, name, options):
    monkeypatch.setattr(target.upstream, "reason", "it has changed")
    monkeypatch.setattr(target, "run", None)
    assert same_as_stock(lambda: call(name, **options), 0).fallbacks == {target.title: ["it has changed"]}
    assert_same(seeded(lambda: call(name, DROP_INS[call], **options)), seeded(lambda: call(name, **options)), 0)


@pytest.mark.parametrize(("target", "call", "name", "options"), CALLS[:5])
def test_with_changed_upstream_code_a_metric_still_takes_logits_and_label_maps(
    monkeypatch, target, call, name, options
):
    logits, labels = torch.randn(2, 3, 9, 10), torch.randint(3, (2, 1, 9, 10))
    y_pred, more = (logits, {"from_logits": True}) if name == "DiceMetric" else (logits.argmax(1, True), {})
    metric = getattr(fastcore.metrics, name)(**METRICS[name], **more, num_classes=3)
    expected = metric(y_pred, labels)
    monkeypatch.setattr(target.upstream, "reason", "it has changed")
    monkeypatch.setattr(target, "run", None)
    torch.testing.assert_close(metric(y_pred, labels), expected)


@pytest.mark.parametrize(("target", "call", "name", "options"), CALLS[:8])
def test_without_a_kernel_monais_code_runs_and_not_the_reference(monkeypatch, calls, target, call, name, options):
    monkeypatch.setattr(select, "_load_errors", {(op, "cpp"): "missing" for op in select.OPS})
    monkeypatch.setattr(select, "_warned", {"cpp"})
    report = same_as_stock(lambda: call(name, **options), 0)
    assert (calls, report.fallbacks) == ([], {target.title: ["there is no compiled kernel for cpu tensors"]})


def test_a_classifiers_scores_go_straight_to_monai(monkeypatch):
    monkeypatch.setattr(discrete.ACTIVATIONS, "run", None)
    report = same_as_stock(lambda: T.Activations(softmax=True)(img=torch.randn(6)), 0)
    assert (report.replaced, report.fallbacks) == ({}, {})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("call", "name", "options"),
    [
        (score, "DiceMetric", {"include_background": "False", "ignore_empty": "False", "reduction": "mean_batch"}),
        (score, "DiceMetric", {"include_background": None, "ignore_empty": 0}),
        (score, "MeanIoU", {"include_background": "True", "ignore_empty": "False"}),
        (score, "HausdorffDistanceMetric", {"include_background": "True", "directed": "False", "percentile": 95.0}),
        (score, "SurfaceDistanceMetric", {"include_background": 0, "symmetric": "False"}),
        (score, "SurfaceDiceMetric", {"include_background": "True", "class_thresholds": [1, 2, 1.5]}),
        (post_process, "Activations", {"softmax": "True"}),
        (post_process, "Activations", {"sigmoid": "False", "softmax": 0}),
        (post_process, "AsDiscrete", {"argmax": "True", "to_onehot": 3}),
        (post_process, "AsDiscrete", {"argmax": "", "threshold": True}),
        (post_process, "KeepLargestConnectedComponent", {"applied_labels": [1.0, 2], "independent": "False"}),
        (post_process, "KeepLargestConnectedComponent", {"applied_labels": [0], "is_onehot": "False"}),
        (post_process, "KeepLargestConnectedComponent", {"applied_labels": [], "independent": 0}),
        (post_process, "RemoveSmallObjects", {"min_size": 50.0, "independent_channels": "False", "by_measure": "True"}),
        (post_process, "RemoveSmallObjects", {"min_size": 0, "independent_channels": 0}),
        (post_process, "FillHoles", {"applied_labels": [2.0, 1], "connectivity": 1}),
        (post_process, "FillHoles", {"applied_labels": [], "connectivity": 1}),
        (infer, "SlidingWindowInferer", {"overlap": [0.5, 0], "mode": "gaussian", "sigma_scale": [0.1, 0.2]}),
        (infer, "SlidingWindowInferer", {"roi_size": [12, None], "padding_mode": "replicate", "device": "cpu"}),
        (infer, "SlidingWindowInferer", {"roi_size": [6, 6], "cache_roi_weight_map": "True", "buffer_steps": 0}),
    ],
)
def test_options_as_a_configuration_file_spells_them(call, name, options):
    report = same_as_stock(lambda: call(name, **options), check=True)
    assert (len(report.replaced), report.fallbacks) == (1, {})
    assert_same(seeded(lambda: call(name, DROP_INS[call], **options)), seeded(lambda: call(name, **options)))


@pytest.mark.parametrize("include_background", [True, False])
def test_the_dice_of_empty_labels_has_monais_type(include_background):
    def program():
        prediction, labels = MetaTensor(masks()[0]), MetaTensor(torch.zeros(2, 1, 9, 10))
        return M.DiceMetric(include_background)(prediction, labels)

    assert list(same_as_stock(program, check=True).replaced) == ["DiceMetric"]
