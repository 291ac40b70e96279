"""batchgeneratorsv2's blur, low resolution and gamma, on the lazy engine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._lazy.executor import read_values
from fastcore._lazy.image import LazyImage
from fastcore._lazy.interpolation import interpolate_taps
from fastcore._ops.gather import statistics
from fastcore._ops.gather.spec import ADD, DIVIDE, MULTIPLY, POWER, SUBTRACT, Instruction, Plan, Taps
from fastcore._targets.backends import compiled_backend
from fastcore._targets.nnunet.augmentation import TRANSFORMS, Step
from fastcore._targets.target import Reporter, Unsupported

_SMALLEST_DIVISOR = 1e-7  # gamma's


class ChannelStep(Step):
    def channels(self, transform: Any, image: Tensor, params: dict[str, Any]) -> list[tuple[int, Any]]:
        """Each channel to change, with what `changed` needs for it."""
        raise NotImplementedError

    def changed(self, channel: Tensor, drawn: Any) -> Tensor:
        """The new values of an image of one channel."""
        raise NotImplementedError

    def run(self, reporter: Reporter, transform: Any, /, img: Tensor, **params: Any) -> Tensor:
        self.check(img)
        chosen = self.channels(transform, img, params)
        if len(dict(chosen)) < len(chosen):
            raise Unsupported("a channel is listed twice")
        # Nothing is written until all is computed, so that the stock code can take over after an error.
        for index, values in [(index, self.changed(img[index][None], drawn)) for index, drawn in chosen]:
            img[index] = values[0]
        return img


def _lazy(image: Tensor) -> LazyImage:
    return LazyImage(image, image.dtype, None, compiled_backend("gather"), False)


class Filter(ChannelStep):
    def changed(self, channel: Tensor, drawn: Sequence[Taps | None]) -> Tensor:
        image = _lazy(channel)
        if any(drawn):
            image.resample_separably(drawn)
        return read_values(image)


class Blur(Filter):
    def channels(self, transform: Any, image: Tensor, params: dict[str, Any]) -> list[tuple[int, Any]]:
        chosen = params["apply_to_channel"].nonzero()[:, 0].tolist()
        sigmas = [params["sigmas"]] * len(chosen) if transform.synchronize_channels else params["sigmas"]
        return [
            (index, list(map(_blur_taps, image.shape[1:], each))) for index, each in zip(chosen, sigmas, strict=True)
        ]


def _blur_taps(length: int, sigma: float) -> Taps:
    """A Gaussian whose width is the odd number nearest to 6 sigma + 0.5, on an axis mirrored about its end voxels."""
    radius = math.floor((sigma * 6 + 0.5) / 2)
    if sigma <= 0 or radius >= length:
        raise Unsupported("a sigma that is not positive, or is too large for the image")
    offsets = np.arange(-radius, radius + 1)
    weights = np.exp(-0.5 * (offsets / sigma) ** 2)
    indices = length - 1 - np.abs(length - 1 - np.abs(np.arange(length)[:, None] + offsets))
    return Taps(indices.astype(np.int32), np.tile((weights / weights.sum()).astype(np.float32), (length, 1)))


class LowResolution(Filter):
    def channels(self, transform: Any, image: Tensor, params: dict[str, Any]) -> list[tuple[int, Any]]:
        shape, mode = image.shape[1:], transform.upmodes[image.dim() - 1]
        return [
            (
                int(index),
                [_coarse_taps(len(shape), mode, *axis) for axis in zip(shape, scales, strict=True)],
            )
            for index, scales in zip(params["apply_to_channel"], params["scales"].tolist(), strict=True)
        ]


def _coarse_taps(rank: int, mode: str, length: int, scale: float) -> Taps | None:
    """Shrinking to the nearest voxels and enlarging again, as one step."""
    coarse, others = round(length * scale), (1,) * (rank - 1)
    down = interpolate_taps(length, coarse, others, "nearest-exact", None, torch.float32)
    up = interpolate_taps(coarse, length, others, mode, None, torch.float32)
    if down is None or up is None:  # the taps read each voxel in its place
        if coarse != length:
            raise Unsupported("a scale that keeps only the first voxels of an axis")
        return None
    return Taps(down.indices[up.indices, 0], up.weights)


class Gamma(ChannelStep):
    def channels(self, transform: Any, image: Tensor, params: dict[str, Any]) -> list[tuple[int, Any]]:
        if params["gamma"] is None:
            return []
        drawn = zip(*(params[name].tolist() for name in ("gamma", "invert_image", "retain_stats")), strict=True)
        return list(zip(params["apply_to_channel"].tolist(), drawn, strict=True))

    def changed(self, channel: Tensor, drawn: tuple[float, bool, bool]) -> Tensor:
        gamma, is_inverted, retains_statistics = drawn
        low, high, mean, deviation = _measured(channel)
        if not math.isfinite(deviation) or high - low < _SMALLEST_DIVISOR:
            raise Unsupported("an image that is constant or not finite")
        # Inverting the image before and after is measuring from its maximum downwards.
        start, span = (high, float(np.float32(low - high))) if is_inverted else (low, float(np.float32(high - low)))
        image = _lazy(channel)
        image.apply(Instruction(SUBTRACT, start), Instruction(DIVIDE, span), Instruction(POWER, gamma))
        if retains_statistics:
            *_, new_mean, new_deviation = _measured(read_values(image))
            factor = span * deviation / max(abs(span) * new_deviation, _SMALLEST_DIVISOR)
            image.apply(Instruction(SUBTRACT, new_mean), Instruction(MULTIPLY, factor), Instruction(ADD, mean))
        else:
            image.apply(Instruction(MULTIPLY, span), Instruction(ADD, start))
        return read_values(image)


def _measured(channel: Tensor) -> tuple[float, float, float, float]:
    """The minimum, the maximum, the mean and the unbiased standard deviation."""
    count, low, high, mean, squares = statistics(compiled_backend("gather"), [Plan(channel)], False)[0][0].tolist()
    return low, high, mean, math.sqrt(squares / max(count - 1, 1))


BLUR = Blur(f"{TRANSFORMS}.noise.gaussian_blur:GaussianBlurTransform._apply_to_image")
LOW_RESOLUTION = LowResolution(f"{TRANSFORMS}.spatial.low_resolution:SimulateLowResolutionTransform._apply_to_image")
GAMMA = Gamma(f"{TRANSFORMS}.intensity.gamma:GammaTransform._apply_to_image")
