"""The contract of DiceBceMultilabelLoss, on every backend, against MONAI and torch in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.losses import DiceLoss
from monai.utils import LossReduction
from torch.autograd import forward_ad

from fastcore.losses import DiceBceMultilabelLoss
from tests.losses.contract import LAYOUTS, TOLERANCE, assert_gradient, with_gradient
from tests.support import using_threads

DEFAULTS = {"squared_pred": True, "batch": True, "smooth_nr": 0.01, "smooth_dr": 0.01}


def stock(pred, label, w_dice=0.5, w_bce=0.5, pos_weight=None, **dice):
    if pos_weight is not None:
        pos_weight = torch.as_tensor(pos_weight).double().view(-1, *[1] * (pred.dim() - 2))
    entropy = F.binary_cross_entropy_with_logits(pred, label, pos_weight=pos_weight)
    return w_dice * DiceLoss(sigmoid=True, **DEFAULTS | dice)(pred, label) + w_bce * entropy


def sample(shape, device="cpu", scale=3.0):
    return scale * torch.randn(shape, device=device), (torch.rand(shape, device=device) < 0.3).float()


def check(backend, pred, label, **options):
    loss, gradient = with_gradient(DiceBceMultilabelLoss(**options), pred, label)
    assert backend.ran() == ["forward", "backward"]
    expected = with_gradient(lambda x, t: stock(x, t, **options), pred.cpu().double(), label.cpu().double())
    assert (loss.dtype, gradient.dtype) == (torch.float32, pred.dtype)
    torch.testing.assert_close(loss.double(), expected[0], rtol=TOLERANCE, atol=0)
    assert_gradient(gradient, expected[1])
    return gradient, expected[1]


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (3, 2), (2, 3, 37), (2, 1, 33, 31), (2, 3, 16, 16, 8), (1, 2, 27, 29, 43), (1, 130, 5)],
    ids=str,
)
def test_shapes(backend, shape):
    check(backend, *sample(shape, backend.device))


@pytest.mark.parametrize(
    "options",
    [
        {"w_dice": 1.0, "w_bce": 0.0},
        {"w_dice": 0.0, "w_bce": 2.0},
        {"squared_pred": False},
        {"squared_pred": False, "soft_label": True},
        {"jaccard": True},
        {"batch": False},
        {"smooth_nr": 0.0, "smooth_dr": 1.0},
        {"include_background": False},
        {"include_background": False, "weight": [2.0, 0.5]},
        {"weight": [0.0, 1.0, 3.0]},
        {"weight": 2.0},
        {"pos_weight": 4.0},
        {"pos_weight": [0.0, 1.0, 30.0]},
        {"pos_weight": torch.tensor([0.5, 2.0, 3.0]).view(3, 1, 1)},
    ],
    ids=str,
)
@pytest.mark.parametrize("soft", [False, True], ids=["mask", "soft"])
def test_options(backend, options, soft):
    pred, label = sample((2, 3, 19, 21), backend.device)
    check(backend, pred, torch.rand_like(label) if soft else label, **options)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float64"]
)
def test_label_dtypes(backend, dtype):
    pred, label = sample((2, 2, 1101), backend.device)
    check(backend, pred, label.to(getattr(torch, dtype)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_logits(backend, dtype):
    pred, label = sample((2, 2, 1101), backend.device)
    check(backend, pred.to(dtype), label)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    pred, label = sample((2, 3, 33, 35), backend.device)
    check(backend, LAYOUTS[layout](pred), label)
    check(backend, pred, LAYOUTS[layout](label))
    gradient, _ = check(backend, LAYOUTS[layout](pred), LAYOUTS[layout](label))
    assert gradient.is_contiguous(memory_format=torch.channels_last) == (layout == "channels last")


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(2, 4), st.integers(1, 40), st.integers(1, 40)),
    layouts=st.tuples(*[st.sampled_from(sorted(LAYOUTS))] * 2),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    scale=st.sampled_from([0.01, 1.0, 4.0]),
    options=st.fixed_dictionaries(
        dict.fromkeys(("squared_pred", "soft_label", "jaccard", "batch", "include_background"), st.booleans()),
        optional={"pos_weight": st.sampled_from([0.25, 9.0])},
    ),
    seed=st.integers(0, 1000),
)
def test_any_input(backend, shape, layouts, dtype, scale, options, seed):
    torch.manual_seed(seed)
    pred, label = sample(shape, backend.device, scale)
    check(backend, LAYOUTS[layouts[0]](pred.to(dtype)), LAYOUTS[layouts[1]](label), **options)


@pytest.mark.parametrize("confidence", [8.0, 17.0])
@pytest.mark.parametrize("options", [{}, {"squared_pred": False}, {"pos_weight": 3.0}], ids=str)
def test_a_nearly_perfect_prediction_keeps_its_digits(backend, confidence, options):
    noise, label = sample((1, 2, 5000), backend.device, scale=0.2)
    gradient, expected = check(backend, (2 * label - 1) * confidence + noise, label, **options)
    torch.testing.assert_close(gradient.double(), expected, rtol=TOLERANCE, atol=0)


@pytest.mark.parametrize("foreground", [0, 1])
def test_constant_logits_over_a_nearly_empty_mask(backend, foreground):
    """Equal terms are the worst case for rounding in a long sum."""
    side = 40 if backend.is_interpreted else 128
    label = torch.zeros(1, 1, side, side, side, device=backend.device)
    label[0, 0, 5, 6, 7] = foreground
    check(backend, torch.full_like(label, -2.3), label)


def test_huge_logits_stay_finite(backend):
    pred, label = sample((2, 2, 300), backend.device)
    check(backend, pred.sign() * 1e4, label)


@pytest.mark.parametrize("where", [0, 700, 1029])
@pytest.mark.parametrize("options", [{}, {"w_dice": 0.0}, {"squared_pred": False, "soft_label": True}], ids=str)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_logit_reaches_the_loss_and_gradient(backend, where, options):
    pred, label = sample((1, 2, 1030), backend.device)
    pred[0, 1, where] = torch.nan
    loss, gradient = with_gradient(DiceBceMultilabelLoss(**options), pred, label)
    assert loss.isnan()
    assert gradient[0, 1, where].isnan()
    assert gradient[0, 0].isfinite().all()


@pytest.mark.parametrize("batch", [True, False])
def test_reductions_act_on_one_loss_per_channel(backend, batch):
    pred, label = sample((2, 3, 50), backend.device)
    upstream = torch.tensor([1.0, 9.0, -2.0, 9.0, 0.5, 9.0], device=backend.device)[::2]

    def by_channel(x, t):
        return torch.stack([stock(x[:, c : c + 1], t[:, c : c + 1], batch=batch) for c in range(3)])

    expected, slope = with_gradient(by_channel, pred.cpu().double(), label.cpu().double(), upstream.cpu().double())
    losses, gradient = with_gradient(DiceBceMultilabelLoss(reduction="none", batch=batch), pred, label, upstream)
    torch.testing.assert_close(losses.double(), expected, rtol=TOLERANCE, atol=0)
    assert_gradient(gradient, slope)
    for reduction, value in ((LossReduction.SUM, expected.sum()), (LossReduction.MEAN, expected.mean())):
        loss = DiceBceMultilabelLoss(0.5, 0.5, reduction, batch=batch)(pred, label)
        assert loss.item() == pytest.approx(value.item(), rel=TOLERANCE)
    assert backend.ran() == ["forward", "backward", "forward", "forward"]


def test_inputs_are_unchanged_and_backward_repeats(backend):
    pred, label = sample((2, 2, 1500), backend.device)
    before = pred.clone(), label.clone()
    loss = DiceBceMultilabelLoss()(pred.requires_grad_(), label)
    first, second = (torch.autograd.grad(loss, pred, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(pred, before[0])
    assert torch.equal(label, before[1])


def test_only_copies_of_the_inputs_and_a_few_numbers_are_saved(backend):
    pred, label = sample((2, 3, 40, 40), backend.device)
    label, saved = label.bool(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        DiceBceMultilabelLoss()(pred.requires_grad_(), label)
    assert [t.nbytes for t in saved] == [pred.nbytes, label.nbytes, 3 * 3 * 4]


@pytest.mark.parametrize("layout", ["contiguous", "channels last"])
def test_the_gradient_and_a_byte_per_label_are_the_only_large_allocations(backend, layout):
    if backend.name == "cuda":
        pytest.skip("this reads the CPU allocator's records, which the interpreter fills with its own copies")
    pred, label = (LAYOUTS[layout](t) for t in sample((2, 3, 512, 512)))
    label = label.bool()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        DiceBceMultilabelLoss()(pred.requires_grad_(), label).backward()
    sizes = [e.nbytes() for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    assert [size for size in sizes if size > pred.nbytes / 8] == [pred.nbytes, label.numel()]


def test_meta_tensors_and_autocast(backend):
    pred, label = sample((2, 2, 9, 9), backend.device)
    expected = with_gradient(DiceBceMultilabelLoss(), pred, label)
    with torch.autocast(backend.device, torch.bfloat16):
        loss, gradient = with_gradient(DiceBceMultilabelLoss(), MetaTensor(pred), MetaTensor(label))
    assert backend.ran() == ["forward", "backward"] * 2
    assert torch.equal(loss, expected[0])
    assert torch.equal(gradient, expected[1])


def test_compiles_without_a_graph_break(backend):
    torch.compiler.reset()
    criterion = DiceBceMultilabelLoss(pos_weight=2.0).to(backend.device)
    compiled = torch.compile(lambda x, t: criterion(2 * x, t), fullgraph=True, backend="aot_eager")
    for shape in ((2, 2, 5, 6), (3, 2, 7, 9)):
        pred, label = sample(shape, backend.device)
        actual = with_gradient(compiled, pred, label)
        assert backend.ran() == ["forward", "backward"]
        torch.testing.assert_close(actual, with_gradient(lambda x, t: criterion(2 * x, t), pred, label))
        backend.ran()


def test_the_same_bits_on_any_number_of_threads(calls):
    pred, label = sample((2, 3, 50, 50, 21))
    results = []
    for count in (1, 2, 5):
        with using_threads(count):
            results.append(with_gradient(DiceBceMultilabelLoss(), pred, label))
    assert {name for name, _ in calls} == {"cpp"}
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"squared_pred": False, "soft_label": True, "pos_weight": 2.0}], ids=str)
def test_float64_and_labels_that_need_a_gradient(options):
    pred = torch.randn(2, 2, 7, dtype=torch.float64, requires_grad=True)
    label = torch.rand_like(pred).requires_grad_()
    criterion = DiceBceMultilabelLoss(**options)
    torch.testing.assert_close(criterion(pred, label), stock(pred, label, **options), rtol=1e-12, atol=0)
    assert torch.autograd.gradcheck(criterion, (pred, label))


def test_double_backward():
    pred, label = sample((2, 2, 30))

    def penalty(criterion):
        return lambda x, t: torch.autograd.grad(criterion(x, t), x, create_graph=True)[0].square().sum()

    actual = with_gradient(penalty(DiceBceMultilabelLoss()), pred, label)[1]
    assert_gradient(actual, with_gradient(penalty(stock), pred.double(), label.double())[1])


def test_torch_func():
    pred, label = sample((2, 2, 30))
    actual = torch.func.grad(DiceBceMultilabelLoss())(pred, label)
    assert_gradient(actual, with_gradient(stock, pred.double(), label.double())[1])


def test_forward_mode():
    pred, label = sample((2, 2, 30))
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(DiceBceMultilabelLoss()(forward_ad.make_dual(pred, pred), label)).tangent
    expected = (with_gradient(stock, pred.double(), label.double())[1] * pred).sum()
    assert slope.item() == pytest.approx(expected.item(), rel=TOLERANCE)


def test_an_empty_batch_is_nan_as_in_torch():
    pred, label = sample((0, 2, 4))
    loss, gradient = with_gradient(DiceBceMultilabelLoss(), pred, label)
    assert loss.isnan()
    assert stock(pred, label).isnan()
    assert gradient.shape == pred.shape


def test_a_lone_channel_is_not_background():
    pred, label = sample((2, 1, 9))
    with pytest.warns(UserWarning, match="single channel"):
        assert DiceBceMultilabelLoss(include_background=False)(pred, label) == DiceBceMultilabelLoss()(pred, label)


@pytest.mark.parametrize(
    ("options", "pred", "label", "error", "message"),
    [
        ({}, torch.ones(2, 3, 4), torch.ones(2, 1, 4), ValueError, r"\(2, 1, 4\) but pred has shape \(2, 3, 4\)"),
        ({}, torch.ones(4), torch.ones(4), ValueError, "batch, channels"),
        ({}, torch.ones(1, 2), torch.ones(1, 2, device="meta"), ValueError, "meta but pred is on cpu"),
        ({}, torch.ones(1, 2).long(), torch.ones(1, 2), TypeError, "floating-point logits"),
        ({}, torch.ones(1, 2), torch.ones(1, 2).numpy(), TypeError, "label must be a tensor; got ndarray"),
        ({"reduction": "median"}, None, None, ValueError, "'mean', 'sum' or 'none'; got 'median'"),
        ({"weight": [1, -1]}, None, None, ValueError, "weight must not be negative"),
        ({"pos_weight": torch.ones(2, 2)}, None, None, ValueError, "one per channel"),
        ({"pos_weight": [1, 2, 3]}, torch.ones(1, 2, 3), torch.ones(1, 2, 3), ValueError, "3 values but pred has 2"),
    ],
)
def test_bad_input(options, pred, label, error, message):
    with pytest.raises(error, match=message):
        DiceBceMultilabelLoss(**options)(pred, label)
