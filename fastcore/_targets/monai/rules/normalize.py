"""Normalisation by an image's mean and deviation, or by its percentiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from torch import Tensor

from fastcore._compat import releases
from fastcore._lazy import executor
from fastcore._lazy.image import LazyImage
from fastcore._lazy.stages import Reduce
from fastcore._ops.gather.spec import DIVIDE, NORMALIZE_NONZERO, SUBTRACT, Instruction
from fastcore._targets.monai.rules import dtypes
from fastcore._targets.monai.rules.forms import array_form
from fastcore._targets.monai.rules.intensity import map_unit_range
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.rules.voxels import Statistics, measure, numpy_on_cpu
from fastcore._targets.monai.sample import Sample
from fastcore._tree import copied, map_leaves

_TORCH_QUANTILE_LIMIT = 1_000_000  # voxels, above which MONAI takes percentiles with NumPy


@rule(T.NormalizeIntensity, T.NormalizeIntensityd, unsupported_options=dtypes.plain_options("dtype"))
def normalize_intensity(transform: Any, images: Images, sample: Sample) -> None:
    normalizer = array_form(transform)
    for image in images.values():
        dtype = image.dtype
        _Normalization(normalizer, image).apply(image)
        if normalizer.channel_wise and dtype in dtypes.HALF_FLOATS:
            image.cast(dtype)  # MONAI writes each channel back into the image
        image.cast(dtypes.of(normalizer.dtype, dtype))


class _Normalization:
    """Of one image, with the record by which MONAI inverts it. A part is a channel if `channel_wise`, or else all."""

    found: Statistics  # once the image has been measured

    def __init__(self, normalizer: Any, image: LazyImage) -> None:
        self.normalizer, self.nonzero, self.channel_wise = normalizer, normalizer.nonzero, normalizer.channel_wise
        self.subtrahends = self._given(normalizer.subtrahend, image)
        divisors = self._given(normalizer.divisor, image)
        self.divisors: list[Any] = [d.masked_fill(d == 0, 1) if isinstance(d, Tensor) else d or 1.0 for d in divisors]
        self.extra_info: dict[str, Any] = {}

    def apply(self, image: LazyImage) -> None:
        reductions: list[Reduce] = []  # not an attribute: they refer to this object, and a cycle would hold the image
        self.holds_integers = not image.narrow_dtype.is_floating_point
        dtypes.compute_in(image, torch.float32)
        records_zeros = self.nonzero and image.metadata.is_tracked and releases.NORMALIZATION_IS_INVERTIBLE
        if self.subtrahends and self.divisors and not records_zeros:
            image.apply(*self._instructions(_operand(self.subtrahends), _operand(self.divisors)))
        else:
            reductions = [measure(image, self._derive, self.channel_wise, self.nonzero)]
            if records_zeros:
                self.original = image.snapshot()
            image.apply(*reductions)
        if releases.NORMALIZATION_IS_INVERTIBLE:
            image.metadata.defer_record(self.normalizer, image.spatial_shape, lambda: self._recorded(reductions))

    def _given(self, option: Any, image: LazyImage) -> list[Any]:
        """Each part's subtrahend or divisor as MONAI records it. The list is empty if they are to be measured."""
        if option is None:
            return []
        if not self.channel_wise:
            return [self._given_for_part(option, image.ndim, image.channels)]
        is_sequence = isinstance(option, list | tuple) or (type(option) in (np.ndarray, Tensor) and option.ndim)
        if not is_sequence or len(option) != image.channels:
            raise UnsupportedSample("its subtrahend or divisor has not one entry for each channel")
        return [self._given_for_part(entry, image.ndim - 1, 1) for entry in option]

    def _given_for_part(self, value: Any, ndim: int, channels: int) -> Any:
        if dtypes.is_number(value):
            return value
        if type(value) in (np.ndarray, Tensor) and not self.nonzero and value.ndim <= ndim:
            shape, ones = (1,) * (ndim - value.ndim) + tuple(value.shape), (1,) * (ndim - 1)
            if shape in ((1, *ones), (channels, *ones)) and not getattr(value, "requires_grad", False):
                return torch.asarray(value, dtype=torch.float32, device="cpu", copy=True)
        raise UnsupportedSample("its subtrahend or divisor is not a number, or one for each channel")

    def _instructions(self, subtrahend: Any, divisor: Any) -> Sequence[Instruction]:
        if self.nonzero:
            return (Instruction(NORMALIZE_NONZERO, subtrahend, divisor),)
        return Instruction(SUBTRACT, subtrahend), Instruction(DIVIDE, divisor)

    def _derive(self, found: Statistics) -> Sequence[Instruction]:
        deviation = found.deviation()
        self.found, self.deviation = found, np.where(deviation == 0, 1.0, deviation)
        subtrahend = _operand(self.subtrahends) if self.subtrahends else found.mean
        return self._instructions(subtrahend, _operand(self.divisors) if self.divisors else self.deviation)

    def _recorded(self, reductions: list[Reduce]) -> dict[str, Any]:
        """The record's `extra_info`. Each copy of the image gets its own."""
        self.extra_info = self.extra_info or self._find_extra_info(reductions)
        return map_leaves(copied, self.extra_info)

    def _find_extra_info(self, reductions: list[Reduce]) -> dict[str, Any]:
        executor.run_reductions(reductions)
        subtrahends, divisors = self.subtrahends or self.found.mean.tolist(), self.divisors or self.deviation.tolist()
        info = {"sub": subtrahends, "div": divisors, "channel_wise": self.channel_wise, "nonzero": self.nonzero}
        if self.nonzero:
            for part, count in enumerate(self.found.count.tolist()):
                if not count:
                    subtrahends[part], divisors[part] = 0.0, 1.0
            info["zeroed_idx"] = [self._zeroed(part, np.float32(each)) for part, each in enumerate(subtrahends)]
            del self.original
        return info

    def _zeroed(self, part: int, subtrahend: np.float32) -> Tensor:
        """The flat indices of the voxels that became 0, which the inverse could not tell from the background."""
        if subtrahend == 0 or not np.isfinite(subtrahend) or (self.holds_integers and subtrahend % 1):
            return torch.empty(0, dtype=torch.int64)
        values = numpy_on_cpu(executor.read_values(self.original).float())
        is_zeroed = ((values[part] if self.channel_wise else values) == float(subtrahend)).ravel()
        indices = is_zeroed.nonzero()
        return indices[:, 0].cpu() if isinstance(indices, Tensor) else torch.from_numpy(indices[0])


def _operand(parts: list[Any]) -> np.ndarray:
    return np.array([part.flatten().tolist() if isinstance(part, Tensor) else [part] for part in parts], float).ravel()


@rule(
    T.ScaleIntensityRangePercentiles,
    T.ScaleIntensityRangePercentilesd,
    unsupported_options=dtypes.plain_options("lower", "upper", "b_min", "b_max", "dtype"),
)
def scale_intensity_range_percentiles(transform: Any, images: Images, sample: Sample) -> None:
    scaler = array_form(transform)
    percents, bounds = (scaler.lower, scaler.upper), (scaler.b_min, scaler.b_max)
    if scaler.relative:
        bounds = tuple((scaler.b_max - scaler.b_min) * (percent / 100.0) + scaler.b_min for percent in percents)
    for image in images.values():
        dtypes.require(image.dtype)
        values = executor.read_values(image)
        parts = values if scaler.channel_wise else [values]
        low, high = np.array([_percentiles(part, percents, image.dtype) for part in parts]).T
        if not (np.isfinite(low).all() and np.isfinite(high).all() and (low != high).all()):
            raise UnsupportedSample("an image's two percentiles are equal, or not finite")
        dtypes.compute_in(image, image.dtype)
        image.apply(Instruction(SUBTRACT, low), Instruction(DIVIDE, high - low))
        map_unit_range(image, bounds[0], bounds[1], scaler.clip)
        image.cast(dtypes.of(scaler.dtype, image.dtype))


def _percentiles(values: Tensor, percents: Sequence[float], dtype: torch.dtype) -> list[Any]:
    """As NumPy scalars of `dtype`, between the two nearest voxels in order of value."""
    count, scalar = values.numel(), np.float32 if dtype == torch.float32 else np.float64
    rank_type = scalar if count <= _TORCH_QUANTILE_LIMIT else np.float64  # torch rounds a rank to the image's dtype
    ranks = [float(rank_type(percent / 100) * rank_type(count - 1)) for percent in percents]
    wanted = sorted({count - 1, *map(math.floor, ranks), *map(math.ceil, ranks)})
    found = dict(zip(wanted, _order_statistics(values, wanted, dtype), strict=True))
    if not np.isfinite(list(found.values())).all():  # NaN sorts last
        return [scalar(np.nan)] * len(ranks)
    pairs = [(found[math.floor(rank)], found[math.ceil(rank)], rank % 1) for rank in ranks]
    return [scalar(below + (above - below) * weight) for below, above, weight in pairs]


def _order_statistics(values: Tensor, ranks: list[int], dtype: torch.dtype) -> list[float]:
    """The values that a sort would put at those ascending indices."""
    if not values.is_cpu:
        return values.flatten().sort().values[ranks].double().tolist()
    found: list[float] = []
    rest, start = values.to(dtype, copy=True).numpy().ravel("K"), 0
    for rank in ranks:
        # NumPy vectorises a partition at one index, but not one at several.
        if rank == start + len(rest) - 1:
            return [*found, float(rest.max())]
        rest.partition(rank - start)
        found.append(float(rest[rank - start]))
        rest, start = rest[rank - start + 1 :], rank + 1
    return found
