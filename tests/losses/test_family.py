"""The values and gradients of MONAI's four losses, on every backend, against MONAI in float64."""

import inspect

import monai.losses
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastcore.losses
from fastcore._compat import releases
from tests.losses.contract import LAYOUTS, OLD_MONAI, TOLERANCE, check, sample, stock_loss, with_gradient

NAMES = ["DiceLoss", "DiceCELoss", "DiceFocalLoss", "TverskyLoss"]
CLASSES = {"softmax": True, "to_onehot_y": True}
WEIGHT = torch.tensor([0.5, 0.0, 3.0])
ignores = pytest.mark.skipif(OLD_MONAI, reason="this MONAI lacks ignore_index")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("activation", ["sigmoid", "softmax", None])
@pytest.mark.parametrize("labels", ["indices", "masks", "soft"])
def test_activations_and_labels(backend, name, activation, labels):
    pred, label = sample((2, 3, 13, 11), labels, backend.device)
    options = {"to_onehot_y": labels == "indices"} | ({activation: True} if activation else {})
    check(backend, name, pred if activation else pred.sigmoid(), label, **options)


SHARED = [
    {"include_background": False},
    {"batch": True},
    {"reduction": "sum"},
    {"smooth_nr": 0.0, "smooth_dr": 1.0},
]
DICE = [*SHARED, {"squared_pred": True}, {"jaccard": True}, {"weight": WEIGHT}]
NONE = [{"reduction": "none"}, {"reduction": "none", "batch": True, "include_background": False}]
OPTIONS = {
    "DiceLoss": [*DICE, *NONE, {"soft_label": True}, {"weight": 2}, {"weight": [1, 4], "include_background": False}],
    "DiceCELoss": [
        *DICE,
        {"lambda_dice": 0.0, "lambda_ce": 2.0},
        {"label_smoothing": 0.2},
        {"label_smoothing": 0.2, "weight": WEIGHT, "include_background": False},
        {"weight": WEIGHT, "reduction": "sum"},
    ],
    "DiceFocalLoss": [
        *DICE,
        *NONE,
        {"reduction": "none", "weight": WEIGHT, "alpha": 0.25, "lambda_focal": 3.0, "lambda_dice": 0.5},
        {"gamma": 0.0, "lambda_dice": 0.0},
        {"gamma": 1.5, "alpha": 0.25, "lambda_dice": 0.0},
        {"alpha": [0.25, 2.0], "weight": [1.0, 3.0], "include_background": False},
        {"weight": 2.0},
    ],
    "TverskyLoss": [*SHARED, *NONE, {"alpha": 0.2, "beta": 0.9}, {"alpha": 0.2, "beta": 0.9, "soft_label": True}],
}


@pytest.mark.parametrize(("name", "options"), [(name, o) for name in NAMES for o in OPTIONS[name]], ids=str)
def test_options(backend, name, options):
    if isinstance(options.get("alpha"), list) and not releases.SINCE_1_6_0:
        pytest.skip("this MONAI takes only one alpha")
    check(backend, name, *sample((2, 3, 9, 7), "indices", backend.device), **CLASSES, **options)
    check(backend, name, *sample((2, 3, 9, 7), "soft", backend.device), sigmoid=True, **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(1, 2, 1), (3, 2, 5), (1, 14, 9, 10, 11), (1, 130, 37), (1, 2, 130, 131)], ids=str)
def test_shapes(backend, name, shape):
    check(backend, name, *sample(shape, "indices", backend.device), **CLASSES)


@pytest.mark.parametrize("name", NAMES)
def test_one_channel(backend, name):
    weight = {"DiceCELoss": {"weight": torch.tensor([3.0])}, "TverskyLoss": {}}.get(name, {"weight": 3.0})
    check(backend, name, *sample((2, 1, 45), "masks", backend.device), sigmoid=True, **weight)


@pytest.mark.parametrize("name", NAMES)
def test_other_act(backend, name):
    passes = 2 if name in ("DiceCELoss", "DiceFocalLoss") else 1
    pred, label = sample((2, 3, 45), "indices", backend.device)
    check(backend, name, pred, label, passes, to_onehot_y=True, other_act=torch.nn.functional.softplus)


def test_soft_labels_beside_negative_predictions(backend):
    pred, label = sample((2, 3, 45), "soft", backend.device)
    pred[0, 0, :9], label[0, 0, 3:12] = 0, 0
    check(backend, "TverskyLoss", pred, 2 * label - 0.5 * (label > 0) * (label < 0.2), soft_label=True, alpha=0.2)


@ignores
@pytest.mark.parametrize("name", ["DiceLoss", "TverskyLoss"])
@pytest.mark.parametrize("ignored", [1, 255, -1])
@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_ignore_index(backend, name, ignored, activation):
    options = {"ignore_index": ignored, activation: True}
    pred, label = sample((2, 3, 45), "indices", backend.device)
    label[:, :, 20:30] = ignored
    gradient, _ = check(backend, name, pred, label, to_onehot_y=True, **options)
    assert not gradient[:, :, 20:30].any()
    for labels in ("masks", "soft"):
        check(backend, name, *sample((2, 3, 45), labels, backend.device), soft_label=True, **options)
    check(backend, name, pred[:, :1], torch.where(label == 2, 0, label), ignore_index=ignored, sigmoid=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64", "float16", "float64"])
def test_index_dtypes(backend, dtype):
    pred, label = sample((2, 5, 601), "indices", backend.device)
    check(backend, "DiceCELoss", pred, label.to(getattr(torch, dtype)), **CLASSES)


def test_fractional_indices_are_truncated(backend):
    pred, label = sample((2, 3, 45), "indices", backend.device)
    check(backend, "DiceCELoss", pred, label + 0.75, **CLASSES)


@pytest.mark.parametrize("classes", [2, 3, 4, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_channels_last(backend, classes, dtype):
    pred, label = map(LAYOUTS["channels last"], sample((2, classes, 33, 35), "one-hot", backend.device))
    gradient, _ = check(backend, "DiceCELoss", pred.to(dtype), label.long(), softmax=True)
    assert gradient.is_contiguous(memory_format=torch.channels_last)


@given(
    name=st.sampled_from(NAMES),
    shape=st.tuples(st.integers(1, 3), st.integers(3, 9), st.integers(1, 25), st.integers(1, 25)),
    labels=st.sampled_from(["indices", "one-hot", "masks", "soft"]),
    layouts=st.tuples(*[st.sampled_from(sorted(LAYOUTS))] * 2),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    activation=st.sampled_from(["sigmoid", "softmax"]),
    scale=st.sampled_from([0.01, 1.0, 4.0]),
    data=st.data(),
)
def test_any_input(backend, name, shape, labels, layouts, dtype, activation, scale, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    known = inspect.signature(getattr(monai.losses, name)).parameters
    switches = ("include_background", "squared_pred", "soft_label", "jaccard", "batch")
    options = {key: data.draw(st.booleans()) for key in switches if key in known}
    pred, label = sample(shape, labels, backend.device, scale)
    pred, label = LAYOUTS[layouts[0]](pred.to(dtype)), LAYOUTS[layouts[1]](label)
    check(backend, name, pred, label, to_onehot_y=labels == "indices", **{activation: True}, **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("confidence", [8.0, 16.0])
def test_a_nearly_perfect_softmax_keeps_its_digits(backend, name, confidence):
    noise, label = sample((1, 4, 900), "one-hot", backend.device, scale=0.2)
    gradient, expected = check(backend, name, (label - 0.5) * confidence + noise, label, softmax=True)
    torch.testing.assert_close(gradient.cpu().double(), expected, rtol=TOLERANCE, atol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_huge_equal_and_nan_logits(backend, name, activation):
    pred, label = sample((2, 3, 70), "indices", backend.device)
    options = {activation: True, "to_onehot_y": True}
    check(backend, name, pred.sign() * 1e4, label, **options)
    check(backend, name, torch.zeros_like(pred), torch.zeros_like(label), **options)
    pred[1, 2, 69] = torch.nan
    loss, gradient = with_gradient(getattr(fastcore.losses, name)(**options), pred, label)
    assert loss.isnan()
    assert gradient[1, 2, 69].isnan()


@pytest.mark.parametrize("name", ["DiceFocalLoss", "DiceLoss", "TverskyLoss"])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_a_background_that_is_left_out_need_not_be_finite(backend, name, value):
    logits, labels = sample((2, 3, 5, 7), "masks", backend.device)
    logits[0, 0, 1, 2] = value
    check(backend, name, logits, labels, include_background=False, sigmoid=True)


def test_a_logit_of_minus_infinity_rules_a_class_out(backend):
    pred, label = sample((2, 3, 70), "indices", backend.device)
    pred[:, 2] = -torch.inf
    check(backend, "DiceCELoss", pred, label.clamp(max=1), **CLASSES)


def side(backend, real):
    return 32 if backend.is_interpreted else real


def test_float16_logits_over_many_voxels(backend):
    pred, label = sample((1, 2, 64, 64, 64), "masks", backend.device)
    stock = with_gradient(monai.losses.DiceLoss(sigmoid=True), pred.half(), label.half())
    assert stock[0].isnan() or (stock[0] == 1 and not stock[1].any())
    assert check(backend, "DiceLoss", pred.half(), label.half(), sigmoid=True)[0].any()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.int64], ids=str)
def test_integer_masks_with_squared_pred(backend, dtype):
    pred, label = sample((2, 2, 70), "masks", backend.device)
    with pytest.raises(RuntimeError):
        monai.losses.DiceLoss(sigmoid=True, squared_pred=True)(pred, label.to(dtype))
    check(backend, "DiceLoss", pred, label.to(dtype), sigmoid=True, squared_pred=True)


def test_one_foreground_voxel_with_squared_pred(backend):
    label = torch.zeros(1, 1, *[side(backend, 128)] * 3, device=backend.device)
    label[0, 0, 5, 6, 7] = 1
    pred = torch.randn_like(label)
    gradient, expected = check(backend, "DiceLoss", pred, label, sigmoid=True, squared_pred=True)
    # The background's gradient is proportional to the intersection.
    torch.testing.assert_close(gradient.cpu().double(), expected, rtol=TOLERANCE, atol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_float64_double_backward_and_labels_that_need_a_gradient(name, activation):
    pred, label = (t.double().requires_grad_() for t in sample((2, 3, 4), "soft"))
    criterion = getattr(fastcore.losses, name)(**{activation: True})
    stock = stock_loss(name, {activation: True})
    torch.testing.assert_close(criterion(pred, label), stock(pred, label), rtol=1e-12, atol=0)
    assert torch.autograd.gradcheck(criterion, (pred, label))
    assert torch.autograd.gradgradcheck(criterion, (pred, label))

    def penalty(x, t):
        return torch.autograd.grad(criterion(x, t), x, create_graph=True)[0].square().sum()

    single, double = (with_gradient(penalty, pred.to(d), label.detach().to(d))[1] for d in (torch.float32, pred.dtype))
    torch.testing.assert_close(single.double(), double, rtol=0, atol=TOLERANCE * double.abs().max().item())
