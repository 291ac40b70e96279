"""The transforms of intensities and labels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._lazy.executor import read_values
from fastcore._lazy.image import LazyImage
from fastcore._ops.gather.spec import Taps
from fastcore._targets.backends import compiled_backend
from fastcore._targets.target import Reporter, Unsupported
from fastcore._targets.torchio.voxels import (
    AUGMENTATION,
    PREPROCESSING,
    Step,
    SubjectStep,
    check_voxels,
)

_MOST_CLASSES = 1024  # for a table of one-hot rows


def _masked(tensor: Tensor, mask: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """A float32 copy of the voxels, and those of them in the mask, which may be the same memory."""
    check_voxels(tensor)
    check_voxels(mask, (torch.bool,))
    if mask.shape != tensor.shape:
        raise Unsupported("a mask of another shape than the image")
    array, chosen = tensor.to(torch.float32, copy=True).numpy(), mask.numpy()
    values = array.ravel("K") if chosen.all() else array[chosen]
    if len(values) < 2:
        raise Unsupported("a mask of fewer than two voxels")
    return array, values


def _percentile(values: np.ndarray, percent: float) -> float:
    """`np.percentile` partitions about several places at once, and so without vector instructions."""
    if percent in (0, 100):
        return float(values.max() if percent else values.min())
    fraction, below = math.modf(percent / 100 * (len(values) - 1))
    parted = np.partition(values, int(below))
    low, high = float(parted[int(below)]), float(parted[int(below) + 1 :].min())
    return low + (high - low) * fraction


class Rescale(Step):
    def run(self, reporter: Reporter, transform: Any, /, tensor: Tensor, mask: Tensor, image_name: str) -> Tensor:
        array, values = _masked(tensor, mask)
        cutoff = np.array([_percentile(values, percent) for percent in transform.percentiles], np.float32)
        np.clip(array, cutoff[0], cutoff[1], out=array)
        low, high = (array.min(), array.max()) if transform.in_min_max is None else transform.in_min_max
        if low == high or not np.isfinite([*cutoff, low]).all():
            raise Unsupported("an image that is constant or not finite")
        array -= low
        array /= high - low
        array *= transform.out_max - transform.out_min
        array += transform.out_min
        return torch.from_numpy(array)


class Standardize(Step):
    def run(self, reporter: Reporter, /, tensor: Tensor, mask: Tensor) -> Tensor | None:
        array, values = map(torch.from_numpy, _masked(tensor, mask))
        mean, deviation = values.mean(), values.std()
        return None if deviation == 0 else array.sub_(mean).div_(deviation)


class BiasField(Step):
    """The polynomial is summed over one axis at a time."""

    def run(self, reporter: Reporter, /, data: Tensor, order: int, coefficients: Sequence[float]) -> np.ndarray:
        table = np.zeros((order + 1,) * 3)
        terms = (term for term in itertools.product(range(order + 1), repeat=3) if sum(term) <= order)
        for index, term in enumerate(terms):
            table[term] = coefficients[index]
        first, second, third = (
            np.vander(np.linspace(-1, 1, length) * (length > 1), order + 1, increasing=True)
            for length in data.shape[1:]
        )
        rows = second @ np.einsum("ia,abc->ibc", first, table)
        field = np.matmul(rows, third.T, dtype=np.float32)
        return np.exp(field, out=field)


class Blur(Step):
    def run(self, reporter: Reporter, /, data: Tensor, spacing: Any, std_physical: Any) -> Tensor:
        check_voxels(data, (torch.float32,))  # SciPy cuts integers off after each axis
        taps = [_gaussian_taps(*axis) for axis in zip(data.shape, np.divide(std_physical, spacing), strict=True)]
        if not any(taps):
            return data.clone(memory_format=torch.contiguous_format)
        image = LazyImage(data[None], data.dtype, None, compiled_backend("gather"), False)
        image.resample_separably(taps)
        return read_values(image)[0]


def _gaussian_taps(length: int, sigma: float) -> Taps | None:
    """SciPy's Gaussian: four sigmas to each side, on an axis mirrored about its ends."""
    if (radius := int(4 * sigma + 0.5)) < 1:
        return None
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    mirrored = np.pad(np.arange(length, dtype=np.int32), radius, "symmetric")
    indices = mirrored[np.arange(length)[:, None] + np.arange(len(weights))]
    return Taps(indices, np.tile((weights / weights.sum()).astype(np.float32), (length, 1)))


class Seed(Step):
    """`torch.manual_seed` formats the whole stack for each kind of accelerator, even in a build with none."""

    def name(self, /, seed: int) -> str | None:
        return None if torch.accelerator.current_accelerator() else self.title

    def run(self, reporter: Reporter, /, seed: int) -> Iterator[None]:
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(int(seed))
        yield
        torch.set_rng_state(state)


class OneHot(SubjectStep):
    def name(self, transform: Any, /, subject: Any) -> str | None:
        return None if transform.invert_transform else self.title

    def changed(self, reporter: Reporter, transform: Any, subject: Any, image: Any) -> dict[str, Any]:
        check_voxels(data := image.data)
        labels = data.numpy()
        highest = int(labels.max())
        classes = highest + 1 if transform.num_classes in (None, -1) else transform.num_classes
        if len(data) > 1 or not 0 <= labels.min() <= highest < classes <= _MOST_CLASSES:
            raise Unsupported(f"labels that are not one channel of at most {_MOST_CLASSES} classes")
        rows = np.eye(classes, dtype=labels.dtype).take(labels[0].astype(np.intp), 0)
        return {"data": torch.from_numpy(rows).permute(3, 0, 1, 2)}  # channels last, as stock's


RESCALE = Rescale(f"{PREPROCESSING}.intensity.rescale:RescaleIntensity.rescale")
STANDARDIZE = Standardize(f"{PREPROCESSING}.intensity.z_normalization:ZNormalization.znorm")
BIAS_FIELD = BiasField(f"{AUGMENTATION}.intensity.random_bias_field:BiasField.generate_bias_field")
BLUR = Blur(f"{AUGMENTATION}.intensity.random_blur:blur", title="Blur")
SEED = Seed("torchio.transforms.transform:Transform._use_seed", title="Noise")
ONE_HOT = OneHot(f"{PREPROCESSING}.label.one_hot:OneHot.apply_transform", "torchio.data.image:Image")
