"""A script may overwrite the logits, the labels and the weights between a loss and its backward pass."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from fastcore import losses
from tests.losses.contract import LAYOUTS, OLD_MONAI, assert_gradient, sample, stock_loss, with_gradient

CLASSES = {"softmax": True, "to_onehot_y": True}
CASES = [
    ("DiceLoss", "masks", {"sigmoid": True}),
    ("DiceLoss", "soft", {"squared_pred": True, "weight": [1.0, 2, 3]}),
    ("DiceLoss", "indices", {**CLASSES, "reduction": "none"}),
    ("TverskyLoss", "one-hot", {"softmax": True, "reduction": "sum"}),
    ("DiceCELoss", "indices", CLASSES),
    ("DiceFocalLoss", "masks", {"sigmoid": True, "reduction": "none"}),
]


def overwritten(criterion):
    """The criterion, after which its inputs change: by a torch op, and through `.data`, which autograd cannot see."""

    def call(pred, label):
        pred, label = pred.clone(), label.clone()
        loss = criterion(pred, label)
        pred.data.gt_(0), pred.detach().neg_(), label.data.zero_(), label.add_(1)
        return loss

    return call


@settings(max_examples=12)
@given(
    case=st.sampled_from(CASES),
    layout=st.sampled_from(sorted(LAYOUTS)),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    width=st.integers(1, 40),
)
def test_the_gradient_is_that_of_the_values_that_the_loss_was_given(backend, case, layout, dtype, width):
    name, kind, options = case
    dtype = torch.float32 if name == "DiceFocalLoss" else dtype  # whose two gradients are each rounded
    pred, label = sample((2, 3, 3, width), kind, backend.device)
    pred, label = LAYOUTS[layout](pred.to(dtype)).detach().requires_grad_(), LAYOUTS[layout](label)
    expected = pred.detach().cpu().double(), label.cpu().double()
    loss = getattr(losses, name)(**options)(pred, label)
    pred.detach().fill_(1), label.fill_(0)
    upstream = 1024 * torch.rand(loss.shape)  # as under a GradScaler
    expected = with_gradient(stock_loss(name, options), *expected, upstream.double())[1]
    for retain_graph in (True, False):
        (gradient,) = torch.autograd.grad(loss, pred, upstream.to(loss.device), retain_graph=retain_graph)
        assert_gradient(gradient.cpu(), expected)
    assert backend.ran() == ["forward", "backward", "backward"]


@pytest.mark.skipif(OLD_MONAI, reason="this MONAI has no ignore_index")
@pytest.mark.parametrize("ignored", [255, 256, -1])
def test_one_label_that_a_byte_cannot_hold(backend, ignored):
    pred, label = sample((2, 3, 1030), "indices", backend.device)
    label, options = label.long(), {**CLASSES, "ignore_index": ignored}
    label[1, 0, -1] = ignored
    expected = with_gradient(stock_loss("DiceLoss", options), pred.cpu().double(), label.cpu().double())[1]
    assert_gradient(with_gradient(overwritten(losses.DiceLoss(**options)), pred, label)[1], expected)


@pytest.mark.parametrize(
    ("dtype", "wrap"),
    [
        (torch.float64, lambda criterion: criterion),
        (torch.float32, lambda criterion: torch.compile(criterion, fullgraph=True, backend="aot_eager")),
        (torch.float32, lambda criterion: lambda x, t: checkpoint(criterion, x + 0, t + 0, use_reentrant=False)),
    ],
    ids=["float64", "compiled", "checkpointed"],
)
def test_on_the_other_paths(dtype, wrap):
    torch.compiler.reset()
    (pred, label), criterion = sample((2, 3, 9), "masks"), losses.DiceBceMultilabelLoss()
    found = with_gradient(overwritten(wrap(criterion)), pred.to(dtype), label.to(dtype))
    torch.testing.assert_close(found, with_gradient(criterion, pred.to(dtype), label))


def test_a_second_derivative_beside_the_first():
    def penalised(criterion):
        def total(pred, label):
            loss = criterion(pred, label)
            return loss + 100 * torch.autograd.grad(loss, pred, create_graph=True)[0].square().sum()

        return total

    pred, label = sample((2, 3, 9), "indices")
    expected = with_gradient(penalised(stock_loss("DiceCELoss", CLASSES)), pred.double(), label.double())[1]
    assert_gradient(with_gradient(penalised(overwritten(losses.DiceCELoss(**CLASSES))), pred, label)[1], expected)


def test_a_weight(backend):
    pred, label = sample((2, 3, 9), "masks", backend.device)
    criterion = losses.DiceBceMultilabelLoss(pos_weight=[1.0, 2, 3]).to(backend.device)
    expected = with_gradient(criterion, pred, label)[1]
    loss = criterion(pred.requires_grad_(), label)
    criterion.pos_weight.zero_()
    assert torch.equal(torch.autograd.grad(loss, pred)[0].cpu(), expected)
