"""Any sequence of a lazy image's methods gives what the same torch ops give, however it is folded into passes."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from fastcore._lazy import executor
from fastcore._lazy.backends import Backends
from fastcore._ops.gather.spec import ADD, BORDER, MULTIPLY, NEAREST, SUBTRACT, Instruction, Taps
from fastcore._targets.monai.sample import lazy_image


def crop(image, values, random):
    starts = [random.randint(length) for length in image.spatial_shape]
    sizes = [random.randint(1, n - start + 1) for n, start in zip(image.spatial_shape, starts, strict=True)]
    image.crop(starts, sizes)
    return values[(slice(None), *(slice(start, start + size) for start, size in zip(starts, sizes, strict=True)))]


def flip(image, values, random):
    image.flip(axis := random.randint(image.ndim - 1))
    return values.flip(axis + 1)


def permute(image, values, random):
    image.permute(order := random.permutation(image.ndim - 1).tolist())
    return values.permute(0, *(axis + 1 for axis in order))


def pad(image, values, random):
    widths, value = random.randint(4, size=(image.ndim - 1, 2)).tolist(), float(random.choice([0, 0, 3]))
    image.pad(widths, value)
    return F.pad(values, [width for pair in reversed(widths) for width in pair], value=value)


def look_up(image, values, random):
    indices = [None if random.rand() < 0.3 else random.randint(n, size=random.randint(1, 9)) for n in values.shape[1:]]
    image.look_up(indices)
    for axis, chosen in enumerate(indices, 1):
        values = values if chosen is None else values.index_select(axis, torch.from_numpy(chosen))
    return values


def blend(image, values, random):
    axis = random.randint(image.ndim - 1)
    indices = random.randint(image.spatial_shape[axis], size=(random.randint(1, 9), 2)).astype(np.int32)
    taps = Taps(indices, np.full(indices.shape, 0.5, np.float32))
    image.resample_separably([taps if other == axis else None for other in range(image.ndim - 1)])
    return sum(0.5 * values.float().index_select(axis + 1, torch.from_numpy(column)) for column in indices.T.copy())


def warp(image, values, random):
    rank, shift = image.ndim - 1, random.randint(2)
    steps = [np.outer(np.eye(rank)[axis], np.arange(n)[::-1]) for axis, n in enumerate(image.spatial_shape)]
    displacement = torch.zeros(rank, *image.spatial_shape)
    displacement[0] = shift
    image.warp(steps, NEAREST, BORDER, displacement if shift else None)
    rows = (torch.arange(values.shape[1]) + shift).clamp(max=values.shape[1] - 1)
    return values.float()[:, rows].flip(list(range(1, rank + 1)))


def scale_and_shift(image, values, random):
    image.apply(Instruction(MULTIPLY, 0.5), Instruction(ADD, 2.0))
    return (values * 0.5 + 2).to(values.dtype)


def subtract_minimum(image, values, random):
    image.apply(image.reduce(lambda found: [Instruction(SUBTRACT, found[:, 1].min().float())]))
    return values - values.min()


def add_buffer(image, values, random):
    image.add_buffer(buffer := torch.from_numpy(random.randint(3, size=image.shape)).float())
    return (values + buffer).to(values.dtype)


def fill_box(image, values, random):
    starts = [random.randint(length) for length in image.spatial_shape]
    image.fill_box(starts, [min(start + 2, n) for start, n in zip(starts, image.spatial_shape, strict=True)], 7.0)
    values = values.clone()
    values[(slice(None), *(slice(start, start + 2) for start in starts))] = 7
    return values


def cast(image, values, random):
    image.cast(dtype := [torch.float32, torch.float64, torch.int16, torch.int64, torch.uint8][random.randint(5)])
    return values.to(dtype)


def argmax(image, values, random):
    image.argmax(torch.float32)
    return values.argmax(0, keepdim=True).float()


def flush(image, values, random):
    executor.flush([image])
    return values


STEPS = [crop, crop, flip, permute, pad, pad, look_up, blend, warp, scale_and_shift, subtract_minimum, add_buffer]
STEPS += [fill_box, cast, argmax, flush]


@given(
    steps=st.lists(st.sampled_from(STEPS), max_size=8),
    shape=st.lists(st.integers(1, 9), min_size=2, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.uint8, torch.int64]),
    is_fortran=st.booleans(),
    seed=st.integers(0, 2**16),
)
@settings(max_examples=300)
def test_any_sequence_of_steps(calls, steps, shape, dtype, is_fortran, seed):
    """Halves of small whole numbers are exact in float32, so the results must be equal. Siblings share stages."""
    random = np.random.RandomState(seed)
    source = torch.from_numpy(random.randint(50, size=(2, *shape)).copy("F" if is_fortran else "C")).to(dtype)
    image, values, before = lazy_image(source, False, Backends()), source, source.clone()
    images, expected = [], []
    for step in steps:
        if random.rand() < 0.3:
            images, expected = [*images, image.copy()], [*expected, values]
        values = step(image, values, random)
        assert (image.shape, image.dtype) == (values.shape, values.dtype)
    results = executor.materialize([*images, image])
    torch.testing.assert_close(results, [*expected, values], rtol=0, atol=0)
    assert len({result.untyped_storage().data_ptr() for result in results}) == len(results)
    assert torch.equal(source, before)
