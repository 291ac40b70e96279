"""The input of the ops `iou` and `surface`: a prediction and its labels, each as masks or as a label map."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcore._ops.memory import readable

MAX_CLASSES = 2**24 - 1  # class indices are compared in float32


class Segmentation(NamedTuple):
    values: Tensor  # (batch, scored classes, *spatial) masks, or a (batch, 1, *spatial) label map
    is_label_map: bool

    def masks(self, classes: range) -> Tensor:
        """The (batch, scored classes, *spatial) masks, where `classes` are the scored ones."""
        if not self.is_label_map:
            return self.values
        indices = torch.arange(classes.start, classes.stop, device=self.values.device)
        return self.values.float() == indices.view(-1, *[1] * (self.values.dim() - 2))


class SegmentationPair(NamedTuple):
    prediction: Segmentation
    labels: Segmentation
    classes: range  # those to score. A label map may hold any class below `classes.stop`, or `ignore_index`
    ignore_index: int | None
    keep: Tensor | None  # (batch, 1, *spatial): 1 where a voxel counts, and 0 where it is ignored

    def map(self, function: Callable[[Tensor], Tensor]) -> SegmentationPair:
        """The pair with `function` applied to each of its tensors."""
        return self._replace(
            prediction=self.prediction._replace(values=function(self.prediction.values)),
            labels=self.labels._replace(values=function(self.labels.values)),
            keep=None if self.keep is None else function(self.keep),
        )

    def in_memory_order(self) -> tuple[SegmentationPair, list[int]]:
        """The pair with its spatial axes sorted by stride, so that flattening them copies nothing; and their order."""
        strides = max(self.prediction.values, self.labels.values, key=lambda tensor: tensor.nbytes).stride()[2:]
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        if order == sorted(order):
            return self, order
        return self.map(lambda tensor: tensor.permute(0, 1, *(axis + 2 for axis in order))), order


def check_label_maps(pair: SegmentationPair) -> None:
    """Raise if a label map holds a value that is neither a class nor `ignore_index`."""
    for name, (values, is_label_map) in (("y_pred", pair.prediction), ("y", pair.labels)):
        if not is_label_map:
            continue
        indices = values.float()
        wrong = indices != indices.clamp(0, pair.classes.stop - 1).floor()
        if pair.ignore_index is not None:
            wrong &= indices != pair.ignore_index
        if wrong.any():
            raise ValueError(
                f"{name} holds the value {values[wrong][0].item()}, but with num_classes={pair.classes.stop} a label "
                f"map holds whole numbers from 0 to {pair.classes.stop - 1}. Correct num_classes, pass class indices "
                "and not probabilities, or give the value as ignore_index"
            )


def extension_samples(pair: SegmentationPair) -> Iterator[tuple[Any, ...]]:
    """Each sample in the form that csrc/packed_masks.cpp reads, with (channel, voxel) tensors."""
    prediction, labels = pair.prediction, pair.labels
    for index in range(len(labels.values)):
        tensors = [
            None if tensor is None else readable(tensor[index].flatten(1))
            for tensor in (prediction.values, labels.values, pair.keep)
        ]
        kinds = (prediction.is_label_map, labels.is_label_map)
        yield (*tensors[:2], *kinds, tensors[2], pair.classes.start, pair.classes.stop, pair.ignore_index)
