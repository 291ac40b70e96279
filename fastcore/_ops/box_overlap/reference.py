"""IoU, GIoU and area, in MONAI's order of operations."""

from __future__ import annotations

import functools
import operator

import torch
from torch import Tensor

from fastcore._ops.box_overlap.spec import AREA, EPSILON, IOU, invalid_boxes_error


def overlap(first: Tensor, second: Tensor, measure: int, paired: bool) -> Tensor:
    first, second = first.detach(), second.detach()
    if first.is_cpu and first.numel() and second.numel():  # checking boxes on a GPU would sync
        sides = _sides(torch.cat([first, second], 1))
        if (inverted := bool((sides < 0).any())) or not _product(sides).isfinite().all():
            raise invalid_boxes_error(inverted)
    return definition(first, second, measure, paired)


def gradient(first: Tensor, second: Tensor, measure: int, paired: bool, grad_output: Tensor) -> Tensor:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        first = first.view_as(first)  # a separate autograd node, in case both arguments are one tensor
        return torch.autograd.grad(
            definition(first, second, measure, paired), first, grad_output, create_graph=create_graph
        )[0]


def definition(first: Tensor, second: Tensor, measure: int, paired: bool) -> Tensor:
    """The measure, through ordinary autograd. It is NaN for a box that is inverted or not finite."""
    a, b = first.unsqueeze(2), second.unsqueeze(2 if paired else 1)
    if measure == AREA:
        return _area(a)
    (a_low, a_high), (b_low, b_high) = a.chunk(2, -1), b.chunk(2, -1)
    intersection = _product((torch.minimum(a_high, b_high) - torch.maximum(a_low, b_low)).clamp(min=0))
    union = _area(a) + _area(b) - intersection
    iou = intersection / (union + EPSILON)
    if measure == IOU:
        return iou
    enclosing = _product(torch.maximum(a_high, b_high) - torch.minimum(a_low, b_low))
    return iou - (enclosing - union) / (enclosing + EPSILON)


def _sides(boxes: Tensor) -> Tensor:
    low, high = boxes.chunk(2, -1)
    return high - low


def _product(sides: Tensor) -> Tensor:
    return functools.reduce(operator.mul, sides.unbind(-1))  # the backward pass of torch.prod syncs


def _area(boxes: Tensor) -> Tensor:
    sides = _sides(boxes)
    area = _product(sides)
    return torch.where((sides >= 0).all(-1) & area.isfinite(), area, torch.nan)
