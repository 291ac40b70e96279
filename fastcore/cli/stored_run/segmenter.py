"""Applies a network to a prepared image, and decides each voxel's class. Validation and `predict` both use it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai import inferers as stock_inferers
from torch import Tensor, nn

from fastcore import inferers
from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.placement import Placement

# Scores that would take more than this are never held. Classes are then decided before they are resampled.
MAX_SCORE_BYTES = 2**31
MAX_BATCH_VOXELS = 4 * 64**3  # of the windows that the network gets at once


class Segmenter:
    """Every decision rule is an argmax over one score per class.

    With a softmax, the scores are the logits. With sigmoids, a class scores the sum of the logits of the regions that
    it belongs to, which is its log-likelihood up to a constant. So where the regions with positive logits are exactly
    those of some class, that class wins, and the background wins where no logit is positive.

    Args:
        network: in evaluation mode, on the device where it is to run.
        labels: the run's.
        patch_size: the size of a window.
        softmax: whether channel i of the network is class i. Otherwise it is region i.
        mirror_axes: each window's logits are averaged over its mirror images along these axes.
        stock: whether to use MONAI's own sliding windows and transforms.
    """

    def __init__(
        self,
        network: nn.Module,
        labels: Labels,
        patch_size: Sequence[int],
        softmax: bool = False,
        mirror_axes: Sequence[int] = (),
        stock: bool = False,
    ) -> None:
        self._network, self._patch_size, self._softmax, self._stock = network, tuple(patch_size), softmax, stock
        self._device = next(network.parameters()).device
        self._classes = np.array(predictable := labels.predictable(), np.min_scalar_type(len(labels.values)))
        self._membership = None if labels.exclusive else labels.membership()[:, predictable].float().to(self._device)
        self._mirrorings = [
            [axis + 2 for axis in axes]
            for count in range(1, len(mirror_axes) + 1)
            for axes in itertools.combinations(mirror_axes, count)
        ]

    def __call__(self, image: np.ndarray, placement: Placement) -> np.ndarray:
        """The classes (1, x, y, z) on the scan's own grid, for what `Plan.prepare` returned."""
        return self.restore(self.infer(image, placement), placement)

    @torch.no_grad()
    def infer(self, image: np.ndarray, placement: Placement | None = None) -> Tensor:
        """The half of a call that runs the network. Its result, on the CPU, is for `restore`."""
        images = torch.from_numpy(image)[None]
        batch_size = min(4, max(1, MAX_BATCH_VOXELS // math.prod(self._patch_size)))
        arguments = (images, self._patch_size, batch_size, self._scores)
        options: dict[str, Any] = {"mode": "gaussian", "sw_device": self._device}
        score_bytes = 4 * len(self._classes) * image[0].size
        interpolates = placement is not None and placement.resizes and score_bytes <= MAX_SCORE_BYTES
        result: Any
        if self._stock:
            result = stock_inferers.sliding_window_inference(*arguments, **options)
            return result[0] if interpolates else result[0].max(0, keepdim=True).indices.int()
        windows: Any = inferers.sliding_window_inference if interpolates else inferers.sliding_window_labels
        return windows(*arguments, **options)[0]

    def restore(self, inferred: Tensor, placement: Placement | None = None) -> np.ndarray:
        """The half of a call that needs no network. Without a placement, the classes stay on the network's grid."""
        if placement is None:
            best = inferred.numpy()
        elif inferred.is_floating_point():
            best = placement.scores_to_scan(inferred, self._stock)
        else:
            best = placement.labels_to_scan(inferred.numpy())
        return best if self._classes[-1] == len(self._classes) - 1 else self._classes[best]

    def _scores(self, windows: Tensor) -> Tensor:
        logits = self._network(windows)
        for axes in self._mirrorings:
            logits = logits + self._network(windows.flip(axes)).flip(axes)
        if not logits.sum(dtype=torch.float32).isfinite():
            raise UserError("makes the network's output NaN or infinite")
        if self._softmax:
            return logits
        if self._membership is None:
            return torch.cat([torch.zeros_like(logits[:, :1]), logits], 1)
        return torch.einsum("br...,rc->bc...", logits, self._membership).contiguous()
