"""Every rule gives MONAI's results for the same seed: values, types, metadata, and records that invert."""

import contextlib
import copy

import monai.data
import pytest
import torch
from monai import transforms as T

from fastcore._compat.transforms import stock_class
from fastcore._targets.monai.fusing.planning import COMPOSES, flattened, plan_steps
from fastcore._targets.monai.rules import RULES
from fastcore._tree import map_leaves
from fastcore.transforms import Compose
from tests.lazy.cases import CASES
from tests.lazy.harness import KEYS, SHAPES, assert_fused, assert_matches, run_both, volume

pytestmark = pytest.mark.filterwarnings("ignore:.*(foregrounds|no available indices|no invertible transforms)")
ROWS = [pytest.param(case, rank, id=f"{name}, {rank}-D") for name, case in CASES.items() for rank in case.ranks]


def test_every_rule_has_a_case():
    steps = [step for case in CASES.values() for rank in case.ranks for step in plan_steps(case.transforms(rank))]
    assert {*RULES, *COMPOSES} - {stock_class(step.transform) for step in flattened(steps)} == set()


@pytest.mark.parametrize(("case", "rank"), ROWS)
def test_a_rule_gives_monais_results(calls, case, rank):
    compose, ours, theirs = run_both(case.transforms(rank), [case.input(rank, seed) for seed in range(4)])
    assert_fused(compose)
    assert {backend for backend, _ in calls} <= {"cpp"}
    assert_matches(ours, theirs, case.atol, case.ties)
    if case.is_invertible:
        for actual, expected in zip(ours, theirs, strict=True):
            assert_matches(compose.inverse(actual), compose.inverse(expected), case.atol, case.ties, "the inverse")


def as_tensor(leaf):
    return leaf.as_tensor() if isinstance(leaf, monai.data.MetaTensor) else leaf


def as_array(leaf):
    return leaf.as_tensor().numpy() if isinstance(leaf, monai.data.MetaTensor) else leaf


@pytest.mark.parametrize(("wrap", "tracked"), [(as_array, True), (as_tensor, False), (copy.copy, False)])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.filterwarnings("ignore")
def test_a_rule_on_input_without_metadata(request, case, wrap, tracked):
    """Here a rule may decline."""
    rank = case.ranks[-1]
    items = [map_leaves(wrap, case.input(rank, seed)) for seed in range(2)]
    request.addfinalizer(lambda: monai.data.set_track_meta(True))
    monai.data.set_track_meta(tracked)
    transforms = case.transforms(rank)
    try:
        list(map(T.Compose(transforms).set_random_state(0), copy.deepcopy(items)))
    except RuntimeError:
        pytest.skip("MONAI needs the metadata")
    assert_matches(*run_both(transforms, items)[1:], case.atol, case.ties)


def test_every_rule_on_each_backend(backend):
    def moved(leaf):
        return leaf.to(backend.device) if isinstance(leaf, torch.Tensor) and leaf.dim() > 2 else leaf

    for name, case in CASES.items():
        rank = case.ranks[-1]
        for transform in (transforms := case.transforms(rank)):
            for own in vars(transform).keys() & {"weight_map", "label", "image"}:
                setattr(transform, own, moved(getattr(transform, own)))
            if backend.device != "cpu" and getattr(transform, "mask_data", None) is not None:
                transform.mask_data = torch.as_tensor(transform.mask_data, device=backend.device)
        compose, ours, theirs = run_both(transforms, [map_leaves(moved, case.input(rank, 0))])
        if backend.device == "cpu" or not name.startswith("reading"):  # a file's image is on the host
            assert_fused(compose)
        assert_matches(ours, theirs, case.atol, case.ties, name)
    assert (backend.name, "gather") in backend.calls


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_rule_leaves_its_input_alone(calls, case):
    rank = case.ranks[-1]
    item = case.input(rank, 0)
    before = copy.deepcopy(item)
    compose = run_both(case.transforms(rank), [])[0]
    for _ in range(3):
        compose(item)
    assert_matches(item, before)


@pytest.mark.parametrize("mode", ["constant", "mean"])
def test_a_users_select_fn_is_called_once_even_if_monai_must_pad(calls, mode):
    seen = []
    crop = T.CropForegroundd(KEYS, "image", lambda image: seen.append(1) or image > 0.5, margin=3, mode=mode)
    assert_matches(*run_both([crop], [volume(SHAPES[2])])[1:])
    assert len(seen) == 2  # for us, and for MONAI


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (T.EnsureTyped(("image", "mask")), "the sample has no 'mask'"),
        (T.ToTensord(("image", "id", "image")), "its keys name 'image' twice"),
        (T.ShiftIntensityd("image", torch.tensor(1.0)), "its offset is a Tensor, and not a number"),
        (T.Flipd("image", (0, 2)), "its axes, (0, 2), are not distinct axes of a 2-D image"),
        (T.RandRotated(KEYS, prob=0, align_corners="True"), "its align_corners is 'True', and not a bool"),
    ],
)
def test_a_reason_names_the_option_or_the_key(calls, transform, reason):
    compose = Compose([transform])
    with contextlib.suppress(RuntimeError):  # MONAI's own, for some
        compose(volume(SHAPES[2]))
    assert compose.explain()[0].reason == reason
