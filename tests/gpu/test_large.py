"""Tensors of more than 2^31 elements, which need about 20 GiB of GPU memory.

Each repeats a short pattern, so the result is known from the pattern's own. Its length is prime, so that an offset
that wraps at a power of two reads other numbers.
"""

import monai
import pytest
import torch
from torch.testing import assert_close

from fastcore import boxes, losses, optim
from fastcore._ops.gather.cuda import gather
from fastcore._ops.gather.spec import Plan
from fastcore.metrics import DiceMetric
from tests.boxes.samples import corners
from tests.losses.contract import TOLERANCE, assert_gradient, sample, stock_loss, with_gradient

PERIOD = 251


def repeats(gpu, pattern):
    """How many times it takes for one whole repeat to lie past the limit."""
    return gpu.large // pattern.numel() + 2


def repeated(gpu, pattern, count, axis):
    """Each copy lies whole along `axis`."""
    shape = (*pattern.shape[:axis], count, *pattern.shape[axis:])
    return pattern.to(gpu.device).unsqueeze(axis).expand(shape).contiguous().flatten(axis, axis + 1)


def pattern_of(tensor, count, axis):
    """The inverse of `repeated`. The copies must be equal."""
    rows = tensor.detach().unflatten(axis, (count, -1))
    # One reduction each: a comparison would need as much memory again.
    low, high = rows.amin(axis).cpu(), rows.amax(axis).cpu()
    assert_close(low, high)
    return low


@pytest.mark.parametrize(
    ("shape", "labels", "last", "options"),
    [
        ((1, 1), "masks", False, {"sigmoid": True}),
        ((2, 3), "indices", False, {"softmax": True, "to_onehot_y": True}),
        ((1, 3), "indices", True, {"softmax": True, "to_onehot_y": True}),
    ],
    ids=["one row", "classes", "channels last"],
)
def test_the_loss_and_the_metric(gpu, shape, labels, last, options):
    options = options | {"smooth_nr": 0.0, "smooth_dr": 0.0}  # which makes the loss the same for any number of repeats
    pred, label = sample((*shape, PERIOD), labels)
    pred, label, count = pred.bfloat16(), label.byte(), repeats(gpu, pred)
    logits = repeated(gpu, pred.mT, count, 1).mT if last else repeated(gpu, pred, count, 2)
    target = repeated(gpu, label, count, 2)
    assert logits.numel() > gpu.large

    loss = losses.DiceCELoss(**options)(logits.requires_grad_(), target)
    (gradient,) = torch.autograd.grad(loss, logits, torch.full_like(loss, count))
    expected = with_gradient(stock_loss("DiceCELoss", options), pred.double(), label.double())
    assert_close(loss.cpu().double(), expected[0], rtol=TOLERANCE, atol=0)
    assert_gradient(pattern_of(gradient, count, 2), expected[1])

    discrete = (pred >= 0) if shape[1] == 1 else pred.argmax(1, keepdim=True)
    scores = monai.metrics.DiceMetric(num_classes=shape[1])(discrete.float(), label.float())
    assert_close(DiceMetric(from_logits=True)(logits.detach(), target).cpu(), scores)


def test_a_clipped_step(gpu):
    start, slope = torch.randn(2, PERIOD).bfloat16()
    count = repeats(gpu, start)
    param = repeated(gpu, start, count, 0).requires_grad_()
    param.grad = repeated(gpu, slope, count, 0)
    norm = slope.double().norm().item() * count**0.5
    optimizer = optim.SGD([param], lr=0.5, momentum=0.9, max_grad_norm=norm / 2)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-5)
    assert_close(pattern_of(optimizer.state[param]["momentum_buffer"], count, 0), slope / 2)
    assert_close(pattern_of(param, count, 0), (start.double() - slope.double() / 4).bfloat16())


def test_box_conversion_and_area(gpu):
    pattern = corners(PERIOD)
    given = repeated(gpu, pattern, count := repeats(gpu, pattern), 0)
    low, high = pattern.chunk(2, 1)
    assert_close(pattern_of(boxes.box_area(given), count, 0), (high - low).prod(1))
    torch.cuda.empty_cache()
    assert_close(pattern_of(boxes.xyxy2xywh(given), count, 0), torch.cat([(low + high) / 2, high - low], 1))


def test_all_pairs_of_boxes(gpu):
    pattern, others = corners(7), corners(PERIOD)
    expected = monai.data.box_utils.box_iou(pattern, others)
    given = repeated(gpu, pattern, count := repeats(gpu, expected), 0)
    assert_close(pattern_of(boxes.box_iou(given, others.to(gpu.device)), count, 0), expected)


def test_a_gathered_batch(gpu):
    pattern = torch.randint(256, (1, 1, PERIOD), dtype=torch.uint8)
    count = repeats(gpu, pattern) // 8 + 1
    source = repeated(gpu, pattern, count, 1).unsqueeze(1)
    batch = source.new_zeros((9, *source.shape))
    gather([Plan(source) for _ in batch], batch)
    assert batch[:-1].numel() > gpu.large
    assert torch.equal(pattern_of(batch.view(-1), len(batch) * count, 0), pattern.view(-1))
