"""Lays a tensor's values out in memory in any way that torch allows."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from fastcore import backend as backends
from fastcore._ops import select

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
ALL = [*FLOATS, torch.float64, torch.uint8, torch.bool, torch.int8, torch.int16, torch.int32, torch.int64]
POISON = 0xFF  # NaN in every float type

_ISAS = select.extension().supported_isas() if select.extension() else ["missing"]
on_each_isa = pytest.mark.parametrize("backend", [f"cpp-{isa}" for isa in _ISAS], indirect=True)
on_the_best_isa = pytest.mark.parametrize("backend", [f"cpp-{_ISAS[-1]}"], indirect=True)


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...] = (0, 1, 2, 3, 4)  # of the axes, outermost first
    gaps: tuple[int, ...] = (0,) * 5  # elements added to each axis's stride
    offset: int = 0  # within the storage, in elements
    shift: int = 0  # of the storage, in bytes
    negated: bool = False  # as the imaginary part of a conjugate is

    def __call__(self, values):
        """The last element ends its allocation, so that the sanitizer sees any overrun. Gaps hold POISON."""
        negated = self.negated and values.is_floating_point()
        strides, extent = [0] * values.dim(), 2 if negated else 1
        for axis in reversed([axis for axis in self.order if axis < values.dim()]):
            strides[axis] = extent + self.gaps[axis]
            extent = strides[axis] * max(values.shape[axis], 1)
        last = sum(max(size - 1, 0) * stride for size, stride in zip(values.shape, strides, strict=True))
        memory = np.full(self.shift + (self.offset + last + 1) * values.itemsize, POISON, np.uint8)
        laid = torch.frombuffer(memory, dtype=values.dtype, offset=self.shift)
        laid = laid.as_strided(values.shape, strides, self.offset)
        return (torch._neg_view(laid) if negated else laid).copy_(values)


_ORDERS = st.sampled_from([(0, 1, 2, 3, 4), (0, 2, 3, 4, 1)]) | st.permutations(range(5)).map(tuple)
layouts = st.builds(
    Layout,
    order=_ORDERS,
    gaps=st.just((0,) * 5) | st.tuples(*[st.sampled_from([0, 0, 1, 3])] * 5),
    offset=st.sampled_from([0, 1, 3, 16]),
    shift=st.sampled_from([0, 0, 0, 1, 2, 4]),
    negated=st.sampled_from([False] * 5 + [True]),
)


def lengths(*edges):
    """Small ones, and those around the widths of a vector and the given block sizes."""
    return st.integers(1, 40) | st.sampled_from([edge + by for edge in (16, 64, *edges) for by in (-1, 0, 1)])


def as_array(values, layout, flipped=False, swapped=False):
    """A NumPy array, which can also run backwards and have the other byte order."""
    layout = Layout(layout.order, layout.gaps, layout.offset, layout.shift)
    array = np.flip(layout(values.flip(list(range(values.dim())))).numpy()) if flipped else layout(values).numpy()
    return array.byteswap(inplace=True).view(array.dtype.newbyteorder()) if swapped else array


def gaps_are_untouched(tensor):
    whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).clone().view(-1, tensor.itemsize)
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    whole.as_strided((*tensor.shape, tensor.itemsize), (*strides, 1), tensor.storage_offset() * tensor.itemsize).fill_(
        POISON
    )
    return bool((whole == POISON).all())


def split(length, axes):
    """A shape with that many axes and elements."""
    first = math.gcd(length, 6) if axes > 1 else length
    return (first, *split(length // first, axes - 1)) if axes > 1 else (length,)


def by_reference(backend, function, *arguments, **options):
    with backends.use("reference"):
        result = function(*arguments, **options)
    backend.calls.clear()
    return result
