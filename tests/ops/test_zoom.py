"""The zoom against scipy's, in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fastcore._ops import select, zoom
from tests.faults.case import FaultCase


def all_zooms(volume):
    new_shape = [size * 3 // 2 for size in volume.shape]
    grid, out = zoom.make_grid(volume.shape, new_shape), volume.new_empty(new_shape)
    zoom.interpolate(volume, grid, range(3), out)
    halves = torch.stack([volume, volume.flip(0)]).half()
    return [out, zoom.interpolate_halves(halves, grid), zoom.argmax(halves, grid), zoom.vote(halves[0].short(), grid)]


FAULT_CASE = FaultCase(lambda length: [torch.randn(6, 8, length)], all_zooms, large=400)

shapes = st.tuples(st.integers(1, 5), st.integers(1, 7), st.sampled_from([1, 2, 6, 12, 17, 36, 51]))
seeds = st.integers(0, 999)
LOGITS = {
    "noise": lambda rng, shape: 8 * rng.normal(size=shape),
    "close": lambda rng, shape: 9 + rng.integers(3, size=shape) / 128,
    "whole": lambda rng, shape: rng.integers(-2, 3, size=shape),
    "subnormal": lambda rng, shape: rng.integers(-3, 4, size=shape) * 2.0**-24,
    "any size": lambda rng, shape: rng.uniform(-1, 1, shape) * 65504 * 2.0 ** -rng.integers(40, size=shape),
}


def scipy_zoom(volume, new_shape, order):
    factors = np.divide(new_shape, volume.shape)
    return ndimage.zoom(volume.astype(float), factors, order=order, mode="nearest", grid_mode=True)


def check_halves(backend, logits, new_shape):
    expected = np.stack([scipy_zoom(channel, new_shape, 1) for channel in logits]).astype(np.float16)
    channels, grid = torch.from_numpy(logits).to(backend.device), zoom.make_grid(logits.shape[1:], new_shape)
    np.testing.assert_array_equal(zoom.interpolate_halves(channels, grid).cpu(), expected)
    np.testing.assert_array_equal(zoom.argmax(channels, grid).cpu(), expected.argmax(0))
    np.testing.assert_array_equal(zoom.argmax(channels, [grid[0][-1:], *grid[1:]]).cpu(), expected.argmax(0)[-1:])
    assert {"interpolate_halves", "argmax"} == set(backend.ran())


@pytest.mark.parametrize("kind", LOGITS)
@given(shapes, shapes, st.integers(1, 5), seeds)
def test_float16_values_and_their_argmax_are_scipys_to_the_bit(backend, kind, shape, new_shape, channels, seed):
    check_halves(backend, LOGITS[kind](np.random.default_rng(seed), (channels, *shape)).astype(np.float16), new_shape)


@pytest.mark.parametrize(("shape", "new_shape"), [((9, 2, 70, 21), (3, 263, 67)), ((300, 2, 3, 4), (3, 4, 9))])
def test_many_rows_and_many_channels(backend, shape, new_shape):
    check_halves(backend, np.random.default_rng(0).normal(size=shape).astype(np.float16), new_shape)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_float16_values_that_are_not_finite_are_declined(backend, value):
    channels, grid = torch.ones(2, 3, 4, 5, device=backend.device).half(), zoom.make_grid((3, 4, 5), (4, 4, 9))
    channels[1, -1, -1, -1] = value
    assert (zoom.argmax(channels, grid), zoom.interpolate_halves(channels, grid)) == (None, None)


@given(shapes, shapes, st.sampled_from([0, 1, 3]), st.sampled_from([torch.float32, torch.float64]), seeds)
def test_splines(backend, shape, new_shape, order, dtype, seed):
    volume = torch.from_numpy(np.random.default_rng(seed).normal(size=shape)).to(dtype)
    out = torch.empty(new_shape, dtype=dtype, device=backend.device)
    grid = zoom.make_grid(shape, new_shape, range(3) if order == 0 else ())
    zoom.interpolate(volume.to(backend.device), grid, range(3) if order == 3 else (), out)
    expected = torch.from_numpy(scipy_zoom(volume.numpy(), new_shape, order))
    torch.testing.assert_close(out.cpu().double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-12)
    assert backend.ran() == ["interpolate_axis"] * sum(np.not_equal(shape, new_shape))


@given(shapes, shapes, st.sampled_from(["u1", "i1", "i2", "i4"]), seeds)
def test_the_vote_and_its_ties(backend, shape, new_shape, dtype, seed):
    labels = np.random.default_rng(seed).integers(-1, 3, size=shape).astype(dtype)
    present = np.unique(labels)
    scores = np.stack([scipy_zoom(labels == label, new_shape, 1) for label in present])
    nearest = present.searchsorted(scipy_zoom(labels, new_shape, 0))
    nearest_wins = np.take_along_axis(scores, nearest[None], 0)[0] == scores.max(0)
    found = zoom.vote(torch.from_numpy(labels).to(backend.device), zoom.make_grid(shape, new_shape)).cpu().numpy()
    np.testing.assert_array_equal(found, present[np.where(nearest_wins, nearest, scores.argmax(0))], strict=True)
    assert backend.ran() == ["vote"]


@pytest.mark.parametrize("coordinates", [[1.0, 0.0], [0.0, 2.0], [-1.0, 0.0], [0.0, float("nan")], [0.0]])
def test_the_extension_refuses_coordinates_that_would_read_outside(coordinates):
    pytest.importorskip("fastcore._C")
    volume, grid = torch.zeros(2, 2, 2), [torch.tensor(coordinates, dtype=torch.float64)] * 3
    with pytest.raises(ValueError, match="coordinate"):
        select.extension().zoom_axis(volume, grid[0], True, volume.clone(), 1)
    with pytest.raises(ValueError, match="coordinate"):
        select.extension().zoom_labels(volume.short(), grid, volume.short(), 1)
