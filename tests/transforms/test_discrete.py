import monai.transforms
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import set_track_meta

from fastcore.transforms import Activations, AsDiscrete
from tests.transforms.post_cases import CONTAINERS, assert_same, compare, containers

sizes = st.lists(st.integers(1, 9), min_size=2, max_size=3)
CLOSE = {"rtol": 2e-6, "atol": 0}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("name", "options", "entry_points"),
    [
        ("Activations", {"softmax": True}, ["softmax"]),
        ("Activations", {"sigmoid": True}, ["sigmoid"]),
        ("AsDiscrete", {"argmax": True}, ["argmax"]),
        ("AsDiscrete", {"argmax": True, "to_onehot": 6}, ["argmax", "one_hot"]),
        ("AsDiscrete", {"threshold": 0.5}, ["threshold"]),
    ],
)
def test_the_usual_options_run_the_op(calls, name, options, entry_points, container):
    compare(name, options, torch.randn(4, 5, 6, 7), container, **CLOSE)
    assert calls == [("cpp", each) for each in entry_points]


@given(
    sizes,
    containers,
    st.sampled_from([torch.float32, torch.float16, torch.float64, torch.int64, torch.uint8]),
    st.sampled_from(
        [{"argmax": True}, {"argmax": True, "to_onehot": 4}, {"to_onehot": 5}, {"threshold": 1}, {"threshold": 1.5}]
    ),
    st.sampled_from([torch.float32, torch.uint8, torch.bool, torch.int64, torch.float16, torch.float64]),
)
def test_as_discrete_is_monais(size, container, given_dtype, options, dtype):
    image = torch.randint(4, (1 if options == {"to_onehot": 5} else 3, *size)).to(given_dtype)
    compare("AsDiscrete", options | {"dtype": dtype}, image, container)


def test_float64_scores_are_not_rounded():
    assert AsDiscrete(argmax=True)(torch.tensor([[1], [1 + 1e-12]], dtype=torch.float64)).item() == 1


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_activations_keep_a_narrow_dtype(dtype, activation):
    compare("Activations", {activation: True}, torch.randn(3, 4, 5).to(dtype), rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Activations", {}),
        ("Activations", {"softmax": True, "dim": 1}),
        ("Activations", {"softmax": True, "sigmoid": True}),
        ("Activations", {"sigmoid": True, "other": torch.tanh}),
        ("AsDiscrete", {}),
        ("AsDiscrete", {"argmax": True, "dim": 1}),
        ("AsDiscrete", {"argmax": True, "keepdim": False}),
        ("AsDiscrete", {"argmax": True, "threshold": 1}),
        ("AsDiscrete", {"argmax": True, "dtype": None}),
        ("AsDiscrete", {"threshold": torch.tensor([0.0, 1, 2]).view(3, 1, 1)}),
        ("AsDiscrete", {"rounding": "torchrounding"}),
    ],
)
def test_rare_options_run_monais_code(calls, name, options):
    compare(name, options, torch.randn(3, 4, 5))
    assert not calls


def test_a_calls_options_replace_the_transforms():
    logits = torch.randn(3, 4, 5)
    for options in ({"argmax": False, "threshold": 0.1}, {"to_onehot": 4}):
        assert_same(*(kind(argmax=True)(logits, **options) for kind in (AsDiscrete, monai.transforms.AsDiscrete)))


def test_gradients_pass_through_an_activation():
    logits = torch.randn(3, 4, 5, requires_grad=True)
    found, expected = (
        torch.autograd.grad(p[0].sum(), logits) for p in (Activations(softmax=True)(logits), logits.softmax(0))
    )
    torch.testing.assert_close(found, expected)


def test_without_tracking_the_result_is_a_plain_tensor():
    image = CONTAINERS["MetaTensor"](torch.randn(3, 4, 5))
    set_track_meta(False)
    try:
        assert_same(AsDiscrete(argmax=True)(image), monai.transforms.AsDiscrete(argmax=True)(image))
    finally:
        set_track_meta(True)


def test_a_wrong_shape_or_class_count_is_named():
    with pytest.raises(AssertionError, match=r"one channel.*got \(3, 4, 5\).*argmax=True"):
        AsDiscrete(to_onehot=3)(torch.rand(3, 4, 5))
    with pytest.raises(RuntimeError, match="label 2 is out of bounds for 2 classes"):
        AsDiscrete(argmax=True, to_onehot=2)(torch.eye(3))
    with pytest.raises(ValueError, match="to_onehot=num_classes"):
        AsDiscrete()(torch.zeros(1, 4), to_onehot=True)


@pytest.mark.slow
def test_torch_compile_takes_the_transforms_into_one_graph():
    set_track_meta(False)
    logits, activate, decide = torch.randn(3, 4, 5), Activations(softmax=True), AsDiscrete(argmax=True)
    compiled = torch.compile(lambda image: decide(activate(image)), backend="eager", fullgraph=True)
    assert_same(compiled(logits), logits.argmax(0, keepdim=True).float())
