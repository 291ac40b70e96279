"""What the launch code must get right on a GPU, as far as a CPU can show it."""

import pytest
import torch
from torch.testing import assert_close

from fastcore import backend as backends
from fastcore import boxes as fast
from fastcore.losses import DiceBceMultilabelLoss
from fastcore.metrics import DiceMetric
from fastcore.optim import SGD
from tests.boxes.samples import corners
from tests.losses.contract import with_gradient

only_cuda = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


@only_cuda
@pytest.mark.parametrize(
    "function",
    [
        fast.xyxy2xywh,
        lambda x: fast.box_iou(x, x.flip(0)),
        lambda x: fast.box_pair_giou(x, x.flip(0)),
        lambda x: DiceBceMultilabelLoss()(x[None, None], x[None, None] > 5),
    ],
    ids=["convert", "all pairs", "paired", "dice"],
)
def test_a_gradient_of_zeros_may_have_no_memory(backend, function):
    boxes = corners(3).to(backend.device).requires_grad_()
    function(boxes).sgn().sum().backward()  # the gradient of sgn has a null pointer
    assert_close(boxes.grad, torch.zeros_like(boxes))


@only_cuda
def test_a_lazily_negated_view_keeps_its_sign(backend):
    logits = torch.randn(1, 2, 9, device=backend.device)
    view, label = torch.complex(logits, -logits).conj().imag, logits > 0.5
    assert view.is_neg()
    assert_close(*(with_gradient(DiceBceMultilabelLoss(), x, label) for x in (view, logits)))
    assert_close(*(DiceMetric(from_logits="sigmoid")(x, label) for x in (view, logits)), equal_nan=True)


@only_cuda
def test_a_step_without_the_extension_reads_no_null_gradient(backend, monkeypatch):
    from fastcore._ops.step import tables as step_tables

    monkeypatch.setattr(step_tables, "extension", lambda: None)
    param = torch.ones(3, device=backend.device, requires_grad=True)
    param.sgn().sum().backward()
    SGD([param], lr=0.5, weight_decay=0.5).step()
    assert param.tolist() == [0.75] * 3


@only_cuda
@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("count", [256, 513])
def test_boxes_in_whole_blocks_and_in_a_last_one(backend, axes, count):
    first, second = (corners(count, axes=axes, extent=9).to(backend.device).double().requires_grad_() for _ in range(2))
    upstream, mode = torch.randn_like(first[:, 0]), "xywh" if axes == 2 else "xyzwhd"

    def work():
        values = fast.box_pair_giou(fast.convert_box_to_standard_mode(first, mode), second) + fast.box_area(second)
        return values, torch.autograd.grad(values, (first, second), upstream)

    actual = work()
    assert set(backend.ran()) == {"convert", "overlap", "gradient"}
    with backends.use("reference"):
        assert_close(actual, work(), rtol=1e-10, atol=1e-12)
