"""Activations, argmax, one-hot and threshold of one image, a plain tensor of shape (channel, ...).

On a CPU, faulting in a large result costs more than computing it, so the cpp backend asks for huge pages. That is all
that it adds to torch's sigmoid and comparison. None of these records gradients.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._ops.memory import readable
from fastcore._ops.select import extension, implementation, select, threads
from fastcore._ops.volume import FLOATS, READABLE

EXACT_IN_FLOAT32 = (*FLOATS, torch.uint8, torch.int8, torch.int16)
_CPP_LABELS = (torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32)


def label_dtype(classes: int) -> torch.dtype:
    """The narrowest integer dtype that holds every class."""
    return torch.uint8 if classes <= 2**8 else torch.int16 if classes <= 2**15 else torch.int32


def argmax(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Each voxel's largest channel, as (1, ...), by default in `label_dtype`. Ties and NaN fall as in torch."""
    dtype = dtype or label_dtype(len(values))
    return _backend(values, EXACT_IN_FLOAT32).argmax(values.detach(), dtype)


def softmax_argmax(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """`argmax(softmax(logits), dtype)`. Rounding can make two probabilities equal, and then the first wins."""
    return _backend(logits, FLOATS).softmax_argmax(logits.detach(), dtype)


def one_hot(labels: Tensor, classes: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Masks of shape (classes, ...) from labels of shape (1, ...), whose fractions are cut off."""
    backend = _backend(labels, READABLE, None if dtype in READABLE else f"{dtype} masks")
    masks = backend.one_hot(labels.detach(), classes, dtype)
    if masks is None:
        low, high = (bound.item() for bound in labels.double().aminmax())
        raise RuntimeError(
            f"the label {high if low > -1 else low:g} is out of bounds for {classes} classes; "
            f"labels must run from 0 to {classes - 1}, so count the background among the classes"
        )
    return masks


def softmax(logits: Tensor) -> Tensor:
    """The softmax over the channels, as float32."""
    return _backend(logits, FLOATS).softmax(logits.detach())


def sigmoid(logits: Tensor) -> Tensor:
    """The sigmoid of each value, as float32."""
    return _backend(logits, FLOATS).sigmoid(logits.detach())


def threshold(values: Tensor, level: float, dtype: torch.dtype = torch.float32) -> Tensor:
    """1 where a value is at least `level`, and 0 elsewhere."""
    return _backend(values, READABLE).threshold(values.detach(), level, dtype)


def _backend(image: Tensor, cpp_dtypes: tuple[torch.dtype, ...], fallback_reason: str | None = None) -> Any:
    if image.dtype not in cpp_dtypes:
        fallback_reason = f"{image.dtype} images"
    elif not image.numel():
        fallback_reason = "empty images"
    return implementation("channels", select("channels", image.device, fallback_reason))


def reference_argmax(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.argmax(0, keepdim=True).to(dtype)


def reference_softmax_argmax(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return reference_argmax(reference_softmax(logits), dtype)


def reference_one_hot(labels: Tensor, classes: int, dtype: torch.dtype) -> Tensor | None:
    """None if a label is not a class. On a GPU, where looking would need a sync, torch asserts instead."""
    indices = labels.long()
    if labels.is_cpu and ((indices < 0) | (indices >= classes) | labels.isnan()).any():
        return None
    return labels.new_zeros((classes, *labels.shape[1:]), dtype=dtype).scatter_(0, indices, 1)


def reference_softmax(logits: Tensor) -> Tensor:
    return logits.float().softmax(0)


def reference_sigmoid(logits: Tensor) -> Tensor:
    return logits.float().sigmoid()


def reference_threshold(values: Tensor, level: float, dtype: torch.dtype) -> Tensor:
    return (values >= level).to(dtype)


def cpu_argmax(values: Tensor, dtype: torch.dtype) -> Tensor:
    labels = values.new_empty((1, *values.shape[1:]), dtype=dtype if dtype in _CPP_LABELS else torch.int32)
    extension().channel_argmax(_volume(values), _volume(labels), False, threads())
    return labels.to(dtype)


def cpu_softmax_argmax(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Only a voxel whose probabilities might tie, or be NaN, needs its softmax."""
    labels = logits.new_empty((1, *logits.shape[1:]), dtype=dtype if dtype in _CPP_LABELS[1:] else torch.int32)
    volume, flat = _volume(logits), labels.view(-1)
    extension().channel_argmax(volume, _volume(labels), True, threads())
    if len(unclear := (flat < 0).nonzero()[:, 0]):
        flat[unclear] = reference_softmax_argmax(volume[0][:, unclear], labels.dtype)[0]
    return labels.to(dtype)


def cpu_one_hot(labels: Tensor, classes: int, dtype: torch.dtype) -> Tensor | None:
    shape = (classes, *labels.shape[1:])
    # NumPy leaves the zeroing to the system, so a page that gets no one costs neither time nor memory.
    masks = torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)
    if labels.dtype == torch.float64:  # C++ reads labels as float32, which could round one up to the next class
        labels = labels.trunc()
    return masks if extension().channel_one_hot(_volume(labels), _volume(masks), threads()) else None


def cpu_softmax(logits: Tensor) -> Tensor:
    probabilities = logits.new_empty(logits.shape, dtype=torch.float32)
    extension().channel_softmax(_volume(logits), _volume(probabilities), threads())
    return probabilities


def cpu_sigmoid(logits: Tensor) -> Tensor:
    if logits.dtype == torch.float32:
        return torch.sigmoid(logits, out=_empty_on_huge_pages(logits, torch.float32))
    return _empty_on_huge_pages(logits, torch.float32).copy_(logits).sigmoid_()


def cpu_threshold(values: Tensor, level: float, dtype: torch.dtype) -> Tensor:
    masks = _empty_on_huge_pages(values, dtype)
    # Into another dtype, torch would compare into a temporary as wide as the values.
    return torch.ge(values, level, out=masks) if dtype == values.dtype else masks.copy_(values >= level)


def _volume(image: Tensor) -> Tensor:
    """As (1, channel, voxel): a view, unless the voxels have no single stride."""
    return readable(image).reshape(1, len(image), -1)


def _empty_on_huge_pages(like: Tensor, dtype: torch.dtype) -> Tensor:
    empty = torch.empty_like(like, dtype=dtype)
    extension().advise_huge_pages(empty)
    return empty
