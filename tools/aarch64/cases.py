"""For each loop of csrc/simd: its input as runner.cpp takes it, and the comparison with `reference`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.testing import assert_close

from fastcore._ops.box_convert.spec import Plan
from fastcore._ops.box_overlap import spec as measures
from fastcore._ops.dice import spec as family
from fastcore._ops.dice_metric import spec as kinds
from fastcore._ops.gather import spec as plans
from fastcore._ops.gather.spec import OUTPUTS as CODES
from fastcore._ops.gather.tables import tables
from fastcore._ops.select import implementation
from fastcore._ops.step.spec import GradientScaling, Group
from fastcore._targets.monai.boxes.formats import MONAI_PLANS, PLANS

Call = Callable[[Sequence[Any], Sequence[Tensor]], None]

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
WIDE = (torch.float32, torch.float64)
VOXELS = 1003  # several tiles and a partial vector
NMS_BLOCK = 16  # as in csrc/nms.h


def _labels(classes: int, indices: bool, dtype: torch.dtype) -> Tensor:
    return (torch.randint(classes, (1, 1, VOXELS)) if indices else torch.rand(1, classes, VOXELS) < 0.3).to(dtype)


def _slab(values: Tensor, labels: Tensor, classes: int, ignore_index: int | None) -> list[Any]:
    rows = [number for t in (values, labels) for number in (CODES[t.dtype], t.shape[1], *t.stride()[1:])]
    return [*rows, labels.shape[1] == 1, ignore_index is not None, ignore_index or 0, classes, VOXELS]


def dice(call: Call, spec: family.DiceSpec, types: tuple[torch.dtype, torch.dtype], channels_last: int) -> None:
    """`channels_last` is a number of channels, or 0 for five in the usual order."""
    reference, classes = implementation("dice", "reference"), channels_last or 5
    logits = (3 * torch.randn(1, VOXELS, classes)).to(types[0]).mT
    logits, labels = logits if channels_last else logits.contiguous(), _labels(classes, spec.indices, types[1])
    weights, exact = family.Weights(positive=torch.rand(classes) + 0.5), logits.double().requires_grad_()
    loss, sum_grads = reference.finalize(reference.sums(exact, labels, weights.positive, spec)[0][None], weights, spec)
    (expected,) = torch.autograd.grad(loss, exact)
    sums, gradient = torch.zeros(1, classes, 4, dtype=torch.float64), torch.zeros_like(logits)
    numbers = [spec.activation, spec.form, spec.term, spec.fp_weight, spec.fn_weight, spec.smoothing, spec.gamma]
    call(
        [*_slab(logits, labels, classes, spec.ignore_index), *numbers, spec.alpha_negative, spec.alpha_positive],
        [logits, labels, weights.positive, sum_grads.detach().float(), sums, gradient],  # type: ignore[list-item]
    )
    assert_close(reference.finalize(sums, weights, spec)[0], loss, rtol=2e-5, atol=0)
    # As in the tests: 2e-5 of the largest element, plus the rounding to the gradient's dtype.
    info = torch.finfo(gradient.dtype)
    floor = 2e-5 * expected.abs().max().item() + info.smallest_normal * info.eps
    assert_close(gradient.double(), expected, rtol=info.eps / 2, atol=floor)


def dice_metric(call: Call, kind: int, dtype: torch.dtype, indices: bool, ignore_index: int | None) -> None:
    discrete = kind in (kinds.MASKS, kinds.INDICES)
    prediction = _labels(4, kind == kinds.INDICES, dtype) if discrete else torch.randn(1, 4, VOXELS)
    labels, counts = _labels(4, indices, dtype), torch.zeros(1, 4, 3, dtype=torch.float64)
    call([*_slab(prediction, labels, 4, ignore_index), kind], [prediction, labels, counts])
    expected = implementation("dice_metric", "reference").count(prediction, labels, kind, 4, ignore_index)
    assert_close(counts, expected, rtol=0, atol=0)


def step(call: Call, moments: tuple[str, ...], dtype: torch.dtype) -> None:
    """The third step, with weight decay."""
    adam, rate, beta1, beta2, eps, decay = len(moments) > 1, 0.1, 0.9, 0.99, 1e-8, 0.05
    ours = [torch.randn(VOXELS).to(dtype) for _ in range(2)] + [(torch.rand(VOXELS) + 0.1).to(dtype) for _ in moments]
    theirs = [tensor.clone() for tensor in ours]
    theirs[0].grad = theirs[1]
    nesterov = len(moments) == 1
    group = Group(theirs[:1], moments, rate, adam, False, False, nesterov, beta1 * bool(moments), beta2, eps, decay)
    state = {theirs[0]: dict(zip(moments, theirs[2:], strict=True)) | {"step": torch.tensor(2.0)}}
    implementation("adam", "reference").step([group], state, None, GradientScaling(), theirs[0].device)
    rate, share = (rate / (1 - beta1**3), 1 - beta1) if adam else (rate, 1)
    scalars = [1, 1, decay, 1, rate, beta1, share, beta2, eps, (1 - beta2**3) ** -0.5, nesterov]
    squared = torch.zeros((), dtype=torch.float64)
    call([CODES[dtype], VOXELS, *scalars], [*ours, *[torch.empty(0)] * (3 - len(moments)), squared])
    assert_close(ours, theirs)
    assert_close(squared, theirs[1].double().square().sum(), rtol=1e-5, atol=0)


def gather(call: Call, mode: int, padding: int, dtype: torch.dtype, result: torch.dtype) -> None:
    """A window that is flipped along its rows, with a program."""
    source = torch.rand(2, 3, 5, 37) * (1 if dtype.is_floating_point else 2)
    plan = plans.Plan(source := source.to(dtype))
    plan.offset, plan.strides = 36, (*plan.strides[:2], -1)
    plan.mode, plan.padding = mode, padding
    if result is not torch.float64:  # which the loops only copy to
        plan.program = (
            plans.Instruction(plans.MULTIPLY, np.array([2.0, 1.0])),
            plans.Instruction(plans.ADD, np.array([1.0, 0.0])),
            plans.Instruction(plans.FILL_BOX, (1, 1, 3), (2, 4, 20), np.array([7.0, 8.0])),
        )
    if mode == plans.SEPARABLE:
        indices = [(np.arange(n)[:, None] + [0, 2]) % n for n in plan.size]
        plan.taps = tuple(plans.Taps(i.astype(np.int32), np.full(i.shape, 0.5, np.float32)) for i in indices)
    elif mode != plans.COPY:
        # Multiples of a quarter, and an eighth in one axis only: no sum is rounded, and none is a tie.
        quarters = [np.eye(3)[:, [a]] * np.arange(n) * 1.25 + np.arange(n) % 3 / 4 for a, n in enumerate(plan.size)]
        plan.steps = (quarters[0] - 2.125, *quarters[1:])
    out = torch.zeros(1, *source.shape, dtype=result)
    expected = torch.zeros_like(out)
    implementation("gather", "reference").gather([plan], expected)
    # The bytes added are the slack that the driver leaves after the numbers.
    packed = [torch.frombuffer(bytearray(table + bytes(64)), dtype=torch.uint8) for table in tables([plan], out)[:3]]
    call([plan.offset * source.itemsize], [source, *packed, out])
    assert_close(out, expected, rtol=0, atol=1e-4 if plans.interpolates(plan) else 0)


def _corners(count: int, axes: int, dtype: torch.dtype) -> Tensor:
    low = torch.rand(count, axes, dtype=dtype) * 40
    return torch.cat([low, low + torch.rand_like(low) * 30 + 1], 1)


def box_convert(call: Call, plan: Plan, dtype: torch.dtype, extra: int) -> None:
    width = len(plan.first)
    boxes = torch.rand(37, width + extra, dtype=dtype) * 100 - 10
    out, inverted = torch.zeros_like(boxes), torch.zeros((), dtype=torch.bool)
    fields: list[Sequence[float]] = [plan.first, plan.second, plan.high_corner or range(width), *plan[2:4]]
    fields += [given or [n] * width for given, n in zip(plan[5:], (-math.inf, math.inf, 1, 1, -0.0), strict=True)]
    rows = [dtype is torch.float64, *boxes.shape, *boxes.stride()]
    call([*rows, width, any(plan[4:]), *(number for field in fields for number in field)], [boxes, out, inverted])
    assert_close((out, inverted.item()), implementation("box_convert", "reference").convert(boxes, plan))


def box_overlap(call: Call, measure: int, paired: bool, axes: int, dtype: torch.dtype) -> None:
    first, second = _corners(37, axes, dtype), _corners(37 if paired else 531, axes, dtype)
    exact = first.double().requires_grad_()
    expected = implementation("box_overlap", "reference").definition(
        exact[None], second.double()[None], measure, paired
    )[0]
    values, grad_output = torch.zeros(expected.shape, dtype=dtype), torch.rand(expected.shape, dtype=dtype)
    numbers = [number for t in (first, second, values) for number in (len(t), *t.stride())]
    numbers += [measure, axes, paired, dtype is torch.float64]
    call(numbers, [first, second, values, torch.empty(0)])
    call(numbers, [first, second, grad_output, gradient := torch.zeros_like(first)])
    assert_close(values, expected.to(dtype))
    assert_close(gradient, torch.autograd.grad(expected, exact, grad_output.double())[0].to(dtype))


def nms(call: Call, axes: int, iou_threshold: float) -> None:
    """Whether each of 200 candidates is suppressed by 37 kept boxes."""
    boxes, labels = _corners(237, axes, torch.float32), torch.randint(2, (237, 1), dtype=torch.int32)
    areas = (boxes[:, axes:] - boxes[:, :axes]).prod(1, keepdim=True)
    rows = torch.cat([boxes, areas, labels.view(torch.float32)], 1)
    blocks = torch.full((3 * NMS_BLOCK, rows.shape[1]), torch.nan)
    blocks[:37] = rows[200:]
    found = torch.zeros(200, dtype=torch.bool)
    call([axes, 37, iou_threshold], [rows, blocks.view(3, NMS_BLOCK, -1).mT.contiguous(), found])
    iou = implementation("box_overlap", "reference").definition(
        boxes[None, :200], boxes[None, 200:], measures.IOU, False
    )[0]
    assert_close(found, ((iou > iou_threshold) & (labels[:200] == labels[200:].T)).any(1))


_BASE = family.DiceSpec(batch=True, smooth_nr=1e-5, smooth_dr=1e-5, term_scale=1 / VOXELS)
_SPECS = [
    _BASE._replace(form=family.SQUARED, term=family.BINARY),
    _BASE._replace(form=family.SOFT, fp_weight=0.6, fn_weight=1.4),
    _BASE._replace(term=family.FOCAL, gamma=2.0, alpha_negative=0.25),
    _BASE._replace(activation=family.SOFTMAX, indices=True, term=family.CATEGORICAL),
    _BASE._replace(activation=family.SOFTMAX, term=family.CATEGORICAL, smoothing=0.1),
    _BASE._replace(activation=family.SOFTMAX, indices=True, ignore_index=1),
]
_TYPES = list(zip(FLOATS, (torch.float32, torch.uint8, torch.int64), strict=True))
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_SOURCES = (*FLOATS, torch.uint8, torch.int8, torch.int16)
_PLANS = [
    PLANS["xyxy", "ccwh"],
    PLANS["cccwhd", "xxyyzz"],
    MONAI_PLANS["xywh", "xyxy"],
    MONAI_PLANS["xyzxyz", "cccwhd"],
]
_PLANS += [_PLANS[0]._replace(low=(0.0,) * 4, high=(64.0,) * 4, divisor=(64.0, 32.0) * 2, offset=(0.5,) * 4)]
_MEASURES = [(measures.IOU, False), (measures.GIOU, False), (measures.GIOU, True), (measures.AREA, True)]

CASES: dict[Callable[..., None], list[tuple[Any, ...]]] = {
    dice: list(product(_SPECS, _TYPES, (0, 3, 6))),
    dice_metric: [(r, dtype, r % 2 == 1, ignored) for r, dtype, ignored in product(range(4), CODES, (None, 1))],
    step: list(product([(), ("momentum_buffer",), _MOMENTS[:2], _MOMENTS], (*FLOATS, torch.float64))),
    gather: [(*how, torch.float32) for how in product((plans.NEAREST, plans.LINEAR), range(3), _SOURCES)]
    + [(plans.SEPARABLE, plans.ZEROS, dtype, torch.float32) for dtype in _SOURCES]
    + [(plans.COPY, plans.ZEROS, *types) for types in product(_SOURCES, CODES) if types[1] is not torch.bool],
    box_convert: list(product(_PLANS, WIDE, (0, 1))),
    box_overlap: [(*measure, axes, dtype) for measure, axes, dtype in product(_MEASURES, (2, 3), WIDE)],
    nms: list(product((2, 3), (0.0, 0.1, 0.3))),
}
