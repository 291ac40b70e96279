"""fastcore.handlers in MONAI's evaluator, against MONAI's handlers."""

import inspect

import monai.handlers
import pytest
import torch
from monai.engines import SupervisedEvaluator
from monai.transforms import AsDiscreted

import fastcore.handlers
from tests.support import python

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

OPTIONS = {
    "MeanDice": {"include_background": False},
    "HausdorffDistance": {"percentile": 95, "directed": True, "reduction": "mean_batch"},
    "SurfaceDistance": {"symmetric": True, "include_background": True, "reduction": "sum"},
}
TO_ONE_HOT = AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=3)


def evaluate(library, postprocessing, names=tuple(OPTIONS), **extra):
    """The engine's state after two epochs, so that a handler that does not reset would show."""
    torch.manual_seed(0)
    cases = [{"image": torch.randn(2, 7, 8, 6), "label": torch.randint(3, (1, 7, 8, 6)).float()} for _ in range(3)]
    picked = monai.handlers.from_engine(["pred", "label"])
    handlers = {
        name: getattr(library.handlers, name)(**OPTIONS[name], **extra, output_transform=picked) for name in names
    }
    evaluator = SupervisedEvaluator(
        "cpu",
        torch.utils.data.DataLoader(cases, batch_size=2),
        torch.nn.Conv3d(2, 3, 1, bias=False),
        postprocessing=postprocessing,
        key_val_metric={names[0]: handlers.pop(names[0])},
        additional_metrics=handlers,
    )
    evaluator.run(1), evaluator.run(2)
    return evaluator.state


def assert_same_results(found, expected, names=tuple(OPTIONS)):
    for name in names:
        for part in ("metrics", "metric_details"):
            pair = (
                torch.as_tensor(getattr(state, part)[name]).as_subclass(torch.Tensor) for state in (found, expected)
            )
            torch.testing.assert_close(*pair)
    assert found.best_metric == pytest.approx(expected.best_metric)


@pytest.fixture(scope="module")
def expected():
    pytest.importorskip("ignite")
    return evaluate(monai, TO_ONE_HOT)


def test_from_one_hot_masks(expected, calls):
    assert_same_results(evaluate(fastcore, TO_ONE_HOT), expected)
    assert sorted(calls) == [("cpp", "count")] * 6 + [("cpp", "distances")] * 12


def test_from_label_maps(expected):
    assert_same_results(evaluate(fastcore, AsDiscreted("pred", argmax=True), num_classes=3), expected)


def test_dice_from_logits(expected):
    assert_same_results(evaluate(fastcore, None, ["MeanDice"], from_logits=True), expected, ["MeanDice"])


def defaults(handler):
    _, *parameters = inspect.signature(handler.__init__).parameters.values()
    return [(p.name, p.default("output") if p.name == "output_transform" else p.default) for p in parameters]


@pytest.mark.parametrize("name", OPTIONS)
def test_the_signature_is_monais(name):
    ours, theirs = (getattr(library.handlers, name) for library in (fastcore, monai))
    assert issubclass(ours, theirs)
    assert defaults(ours)[: len(defaults(theirs))] == defaults(theirs)


@pytest.mark.slow
def test_the_module_imports_without_ignite():
    code = "import sys; sys.modules['ignite'] = None; import fastcore.handlers as h; print('imported'); h.MeanDice()"
    done = python(code, check=False)
    assert done.stdout == "imported\n"
    assert "OptionalImportError" in done.stderr
