"""Cross-entropy, its binary form, the focal loss and Novograd give the stock results under the patch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.losses import FocalLoss
from monai.optimizers import Novograd
from torch import nn
from torch.nn import functional as F

from fastcore._ops import select
from fastcore._targets.torch import entropy
from tests.patch.comparing import patched, same_as_stock

pytestmark = pytest.mark.skipif(not select.extension(), reason="it tests the C++ backend")
SHAPE, WEIGHT = (2, 3, 17, 16), torch.tensor([0.2, 1.0, 3.0])
reductions = st.sampled_from(["mean", "sum"])
few = settings(max_examples=12, deadline=None)


@pytest.fixture(autouse=True, scope="module")
def small_input_is_replaced():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(entropy, "MIN_LOGITS", 0)
        yield


def indices():
    return torch.randint(3, (2, *SHAPE[2:]))


def masks():
    return torch.rand(SHAPE).mul(2).sub(0.5).clamp(0, 1)


def trained(loss, labels, wrap=torch.as_tensor):
    def program():
        logits = (4 * torch.randn(SHAPE)).requires_grad_()
        value = loss(wrap(logits), wrap(labels()))
        gradient = torch.autograd.grad(value.sum(), logits)[0].as_subclass(torch.Tensor)
        return value.detach(), gradient / gradient.abs().max(), gradient.norm()

    return program


@few
@given(st.sampled_from([indices, masks]), st.sampled_from([None, WEIGHT]), reductions, st.sampled_from([0, 0.1]))
def test_cross_entropy(labels, weight, reduction, smoothing):
    loss = nn.CrossEntropyLoss(weight, reduction=reduction, label_smoothing=smoothing)
    assert same_as_stock(trained(loss, labels), check=True).replaced == {"cross_entropy": 1}


@few
@given(*[st.sampled_from([None, torch.tensor(2.0), WEIGHT.view(3, 1, 1)])] * 2, reductions)
def test_binary_cross_entropy(weight, positive, reduction):
    loss = nn.BCEWithLogitsLoss(weight, reduction=reduction, pos_weight=positive)
    assert same_as_stock(trained(loss, masks), check=True).replaced == {"binary_cross_entropy_with_logits": 1}


@few
@given(
    st.booleans(), st.booleans(), st.sampled_from([0, 2.5]), st.sampled_from([None, 0.25]), st.booleans(), reductions
)
def test_focal_loss(background, one_hot, gamma, alpha, is_weighted, reduction):
    weight = WEIGHT[1 - background :] if is_weighted else None
    loss = FocalLoss(background, one_hot, gamma, alpha, weight, reduction)
    program = trained(loss, (lambda: indices()[:, None]) if one_hot else masks, MetaTensor)
    assert same_as_stock(program, check=True).replaced == {"FocalLoss": 1}


def test_keywords_metadata_and_autocast():
    by_name = trained(lambda x, y: F.cross_entropy(target=y, input=x, ignore_index=255), indices, MetaTensor)
    assert same_as_stock(by_name, check=True).replaced == {"cross_entropy": 1}
    halved = torch.autocast("cpu")(lambda x, y: F.binary_cross_entropy_with_logits(x.bfloat16(), y))
    assert same_as_stock(trained(halved, masks), 1e-2).replaced


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (nn.CrossEntropyLoss(ignore_index=1), indices),
        (nn.CrossEntropyLoss(), lambda: (indices() - 1).clamp(max=0) * 100),
        (nn.CrossEntropyLoss(reduction="none"), indices),
        (nn.BCEWithLogitsLoss(pos_weight=torch.arange(16.0)), masks),
        (lambda x, y: F.cross_entropy(x[:, :, 0, 0], y[:, 0, 0]), indices),
        (FocalLoss(use_softmax=True), masks),
    ],
)
def test_other_calls_run_the_stock_code(loss, labels):
    assert not same_as_stock(trained(loss, labels)).replaced


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.BCEWithLogitsLoss(), FocalLoss(include_background=False)])
@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
def test_a_logit_that_is_not_finite(loss, value):
    logits, labels = torch.randn(SHAPE), masks()
    logits[0, 0, 0, 0], labels[0, 0, 0, 0] = value, 0

    def program():
        result = loss(logits.requires_grad_(), labels)
        return result, *torch.autograd.grad(result, logits)

    torch.testing.assert_close(patched(program)[0], program(), equal_nan=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"weight": WEIGHT, "ignore_index": 1, "label_smoothing": 0.1}, {"reduction": "none"}, {"reduce": False}],
    ids=str,
)
@pytest.mark.parametrize("kind", [torch.as_tensor, MetaTensor])
@pytest.mark.filterwarnings("ignore:size_average")
def test_a_classifiers_scores_get_torchs_own_result(options, kind):
    scores, labels = torch.randn(5, 3), kind(torch.tensor([0, 1, 2, 1, 0]))
    loss = nn.CrossEntropyLoss(**options)
    expected, found = loss(scores, labels), patched(lambda: [loss(scores, labels) for _ in range(2)])[0]
    assert all(type(each) is type(expected) and torch.equal(each, expected) for each in found)


def test_a_missing_argument_gets_torchs_error():
    with pytest.raises(TypeError, match=r"^cross_entropy\(\) missing 1 required"):
        patched(lambda: F.cross_entropy(WEIGHT))


def test_a_class_out_of_range_gets_torchs_error():
    with pytest.raises(IndexError, match="out of bounds"):
        patched(trained(F.cross_entropy, lambda: indices() + 1))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert",
    [torch.jit.script, torch.fx.symbolic_trace, lambda loss: torch.compile(loss, backend="eager", fullgraph=True)],
)
def test_torchs_compilers_still_take_the_function(convert):
    same_as_stock(trained(lambda *pair: convert(nn.CrossEntropyLoss())(*pair), indices))


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "grad_averaging": True}, {"amsgrad": True}])
def test_novograd(options):
    def program():
        params = [nn.Parameter(each) for each in (torch.randn(()), torch.randn(30, 7).T, torch.randn(3))]
        optimizer = Novograd(params, 0.1, **options)
        for step in range(4):
            optimizer.zero_grad()
            optimizer.step(lambda step=step: (params[0].sin() * (step > 1) + params[1].cos().sum()).backward())
        return [p.detach() for p in params], [p.grad for p in params], optimizer.state_dict()

    assert same_as_stock(program, check=True).replaced == ({} if "amsgrad" in options else {"Novograd": 3})
