"""Calls of the real launch code on CPU tensors. Triton specialises on them as it would on CUDA tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fastcore._ops.blend import cuda_add_windows
from fastcore._ops.box_convert import cuda as box_convert
from fastcore._ops.box_convert.spec import Plan
from fastcore._ops.box_overlap import cuda as box_overlap
from fastcore._ops.box_overlap.spec import AREA, GIOU, IOU
from fastcore._ops.dice import allocate_outputs
from fastcore._ops.dice import cuda as dice
from fastcore._ops.dice import spec as op
from fastcore._ops.dice_metric import cuda as dice_metric
from fastcore._ops.dice_metric.spec import ARGMAX, INDICES, MASKS, THRESHOLD
from fastcore._ops.norm import cuda as norm
from fastcore._ops.norm.spec import LEAKY, RELU, NormSpec, Parameters, Running
from fastcore._ops.step import cuda as step
from fastcore._ops.step.schedule import Schedule
from fastcore._ops.step.spec import GradientScaling, Group
from fastcore._targets.monai.boxes.formats import MONAI_PLANS, PLANS


def _dice_on_masks(logits: Tensor, labels: Tensor, weighted: bool = False, **fields: Any) -> None:
    fields = {"indices": labels.shape[1] < logits.shape[1], "form": op.SQUARED, "term": op.BINARY} | fields
    spec = op.DiceSpec(**fields)
    loss, sum_grads = allocate_outputs(logits, spec)
    weights = op.Weights(*[torch.ones(logits.shape[1])] * 3 * weighted)
    copies = op.Copies(torch.empty_like(logits), labels.new_empty(labels.shape))
    with mock.patch.object(dice, "assert_without_sync"):  # no kernel runs to write what it reads
        dice.forward(logits, labels, weights, spec, loss, sum_grads, copies)
    dice.backward(logits, labels, weights.positive, spec, sum_grads, loss, torch.empty_like(logits))


def _dice_on_indices(logits: Tensor, **fields: Any) -> None:
    labels = torch.empty_like(logits[:, :1], dtype=torch.uint8, memory_format=torch.contiguous_format)
    fields = {"activation": op.SOFTMAX, "form": op.PLAIN, "term": op.CATEGORICAL} | fields
    _dice_on_masks(logits, labels, **fields)


def _step(dtype: torch.dtype, adam: bool, rescales: bool = False) -> None:
    param, moments = torch.empty(5001, dtype=dtype), ("a", "b", "c") if adam else ("a",)
    param.grad = torch.empty_like(param)
    state = {param: {key: torch.empty_like(param) for key in moments} | {"step": torch.zeros(())}}
    schedule, scaling = None, GradientScaling()
    if rescales:
        schedule = Schedule({"kind": "cosine", "period": 10, "floor": 0.0}, [0.1], 0)
        schedule.bind([{}])
        scaling = GradientScaling(torch.ones(()), torch.zeros(()), 1.0, torch.zeros(()))
    step.step([Group([param], moments, 0.1, adam)], state, schedule, scaling, param.device)


def _overlap(first: Tensor, second: Tensor, measure: int, paired: bool = False) -> None:
    values = box_overlap.overlap(first, second, measure, paired)
    box_overlap.gradient(first, second, measure, paired, values)


def _norm(input: Tensor, spec: NormSpec, parameter_count: int) -> None:
    per_channel = torch.empty(input.shape[1])
    parameters = Parameters(*[per_channel] * parameter_count)
    statistics = norm.measure(input, spec, Running(per_channel, per_channel, 0.1) if spec.over_batch else Running())
    output = norm.normalize(input, statistics, spec, parameters)
    norm.backward(input, statistics, spec, parameters, output, [index <= parameter_count for index in range(4)])


def _blend(predictions: Tensor) -> None:
    channels, *size = predictions.shape[1:]
    origin = [0] * len(size)
    cuda_add_windows(torch.empty(channels, *size), origin, predictions, torch.empty(size), [[0]] * len(size), [origin])


def _volume(channels: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(2, channels, 4096, dtype=dtype)


_odd, _even, _channels_last = torch.empty(2, 3, 5001), _volume(3), torch.empty(2, 5001, 3).mT
_boxes_2d, _boxes_3d = torch.empty(1, 1001, 4), torch.empty(1, 1001, 6)
_centre, _size = PLANS["xyxy", "ccwh"], (640.0, 480.0) * 2
_fractions = Plan(*_centre[:5], low=(0.0,) * 4, high=_size, divisor=_size)
_pixels = Plan(*PLANS["ccwh", "xyxy"][:5], factor=_size, offset=(0.0, 3.1) * 2)
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp64": torch.float64}

CASES: dict[str, Callable[[], object]] = {
    "Dice: fp32, odd length": partial(_dice_on_masks, _odd, _odd),
    "Dice: fp16, bool, weighted": partial(
        _dice_on_masks, _even.half(), _even.bool(), True, form=op.PLAIN, reduce=False
    ),
    "Dice: bf16, uint8, odd length": partial(_dice_on_masks, _odd.bfloat16(), _odd.byte()),
    "Dice: soft, int64, odd length": partial(_dice_on_masks, _odd, _odd.long(), form=op.SOFT),
    "Dice: focal, odd length": partial(_dice_on_masks, _odd, _odd, True, term=op.FOCAL),
    "Dice: ignored mask": partial(
        _dice_on_masks, _even, _even, activation=op.IDENTITY, term=op.NO_TERM, ignore_index=1
    ),
    "Dice: channels last": partial(_dice_on_masks, _channels_last, _odd),
    "Dice: one voxel": partial(_dice_on_masks, _odd[:, :, :1], _odd[:, :, :1]),
    "softmax: 2 classes": partial(_dice_on_indices, _volume(2)),
    "softmax: 14 classes, weighted": partial(_dice_on_indices, _volume(14), weighted=True, weighted_mean=True),
    "softmax: 14 classes, fp16, one-hot": partial(
        _dice_on_masks, _volume(14, torch.float16), _volume(14), activation=op.SOFTMAX, term=op.CATEGORICAL
    ),
    "softmax: 128 classes, fp16": partial(_dice_on_indices, _volume(128, torch.float16)),
    "softmax: focal": partial(_dice_on_indices, _volume(5), term=op.FOCAL),
    "softmax: 14 classes, focal": partial(_dice_on_indices, _volume(14), weighted=True, term=op.FOCAL),
    "softmax: ignored index": partial(_dice_on_indices, _volume(5), term=op.NO_TERM, ignore_index=255),
    "softmax: odd length": partial(_dice_on_indices, _odd),
    "softmax: 32 classes, bf16, channels last": partial(
        _dice_on_indices, torch.empty(2, 4096, 32, dtype=torch.bfloat16).mT
    ),
    "metric: masks, odd length": partial(dice_metric.count, _odd, _odd.bool(), MASKS, 3, None),
    "metric: threshold": partial(dice_metric.count, _even, _even, THRESHOLD, 3, 0),
    "metric: argmax, fp16": partial(dice_metric.count, _even.half(), _volume(1, torch.int64), ARGMAX, 3, 255),
    "metric: indices of 100 classes": partial(dice_metric.count, _volume(1), _volume(1), INDICES, 100, None),
    **{f"Adam: {name}, odd length": partial(_step, dtype, True) for name, dtype in _DTYPES.items()},
    **{f"SGD: {name}, odd length": partial(_step, dtype, False) for name, dtype in _DTYPES.items()},
    **{f"Adam: {name}, scheduled, clipped": partial(_step, dtype, True, True) for name, dtype in _DTYPES.items()},
    "SGD: fp32, scheduled, clipped": partial(_step, torch.float32, False, True),
    "norm: instance, PReLU": partial(_norm, _volume(14), NormSpec(14, False, activation=LEAKY), 3),
    "norm: batch, fp16, channels last": partial(
        _norm, torch.empty(2, 4096, 32, dtype=torch.float16).mT, NormSpec(32, True, activation=RELU), 2
    ),
    "norm: running statistics, bf16": partial(_norm, _volume(8, torch.bfloat16), NormSpec(8, True, True), 0),
    "norm: group, odd length": partial(_norm, _odd, NormSpec(1, False, activation=RELU), 2),
    "blend: 3D, fp16": partial(_blend, torch.empty(1, 14, 16, 16, 16, dtype=torch.float16)),
    "blend: 2D, channels last": partial(_blend, torch.empty(1, 33, 35, 3).movedim(-1, 1)),
    "convert: 2D, odd length": partial(box_convert.convert, _boxes_2d, _centre),
    "convert: 2D, clipped fractions": partial(box_convert.convert, _boxes_2d, _fractions),
    "convert: 2D, fp64, to pixels": partial(box_convert.convert, _boxes_2d.double(), _pixels),
    "convert: 2D, one box": partial(box_convert.convert, _boxes_2d[0, 0], _centre),
    "convert: 3D, odd length": partial(box_convert.convert, _boxes_3d, MONAI_PLANS["cccwhd", "xyzxyz"]),
    "convert: 85 columns": partial(box_convert.convert, torch.empty(1001, 85), _centre),
    "area: 2D, odd length": partial(_overlap, _boxes_2d, _boxes_2d, AREA, True),
    "paired GIoU: 2D, odd length": partial(_overlap, _boxes_2d, _boxes_2d, GIOU, True),
    "paired GIoU: 3D, odd length": partial(_overlap, _boxes_3d, _boxes_3d, GIOU, True),
    "IoU: 2D": partial(_overlap, _boxes_2d, _boxes_2d, IOU),
    "IoU: 2D, 1024 columns": partial(_overlap, _boxes_2d, torch.empty(1, 1024, 4), IOU),
    "IoU: 2D, one box each": partial(_overlap, _boxes_2d[:, :1], _boxes_2d[:, :1], IOU),
    "GIoU: 3D": partial(_overlap, _boxes_3d, _boxes_3d, GIOU),
    "GIoU: 3D, fp64": partial(_overlap, _boxes_3d.double(), _boxes_3d.double(), GIOU),
}
