"""nnU-Net's sliding window: the weighted mean of the windows' logits, summed in float16 in the windows' order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore._compat.nnunet_prediction import predict_window, predicting_with
from fastcore._ops.blend import add_half_window
from fastcore._targets.compare import compare
from fastcore._targets.nnunet.resampling import require_compiled
from fastcore._targets.target import Reporter, Target, Unsupported

Window = tuple[Any, ...]  # an index into (channel, x, y, z). For a 2D plan, x is a number


class Blending(Target):
    part = "inferers"
    is_repeatable = False  # it calls the network

    def name(self, /, *args: Any, **kwargs: Any) -> str:
        return "sliding window"

    def run(
        self, reporter: Reporter, /, predictor: Any, data: Tensor, slicers: Sequence[Window], do_on_device: bool = True
    ) -> Tensor:
        from tqdm import tqdm

        sums, data = _Sums(predictor, data, slicers), data.cpu()
        for window in tqdm(slicers, disable=not predictor.allow_tqdm):
            sums.predict_next(data[window][None].clone(memory_format=torch.contiguous_format))
        return sums.mean()

    def run_checked(
        self, reporter: Reporter, /, predictor: Any, data: Tensor, slicers: Sequence[Window], do_on_device: bool = True
    ) -> Tensor:
        """Both sides blend the same logits. At a window's corners, float16 would magnify the network's rounding."""
        sums = _Sums(predictor, data, slicers)
        expected = self.original(predicting_with(predictor, sums.predict_next), data, slicers, do_on_device)
        result = sums.mean()
        with reporter.checking() as record:
            record(compare(result, expected))
        return result


class _Sums:
    def __init__(self, predictor: Any, data: Tensor, windows: Sequence[Window]) -> None:
        from nnunetv2.inference.sliding_window_prediction import compute_gaussian

        if predictor.device.type != "cpu":
            raise Unsupported("the network is on a GPU")
        require_compiled("blend")
        size, cpu = tuple(predictor.configuration_manager.patch_size), torch.device("cpu")
        if predictor.use_gaussian:
            self._weights = compute_gaussian(size, sigma_scale=1 / 8, value_scaling_factor=10, device=cpu).float()
        else:
            self._weights = torch.ones(size, dtype=torch.float32, device=cpu)
        self._predictor, self._windows = predictor, iter(windows)
        self._totals = torch.zeros(data.shape[1:], dtype=torch.float16, device=cpu)
        self._sums = self._totals.new_zeros(predictor.label_manager.num_segmentation_heads, *data.shape[1:])

    def predict_next(self, image: Tensor) -> Tensor:
        window, logits = next(self._windows), predict_window(self._predictor, image)
        add_half_window(self._sums[window], logits[0], self._weights)
        self._totals[window[1:]] += self._weights
        return logits

    def mean(self) -> Tensor:
        mean = self._sums.div_(self._totals)
        if not all(bound.isfinite() for bound in mean.aminmax()) and mean.isinf().any():
            raise RuntimeError("Encountered inf in predicted array: the weighted sum of the logits exceeds float16")
        return mean


Blending("nnunetv2.inference.predict_from_raw_data:nnUNetPredictor._internal_predict_sliding_window_return_logits")
