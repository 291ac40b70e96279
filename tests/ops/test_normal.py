"""`draw_normal` against NumPy, bit for bit."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastcore._ops import normal
from fastcore._ops.normal import draw_normal
from tests.faults.case import FaultCase
from tests.faults.memory import on_each_isa, on_the_best_isa

# It reads no tensor.
FAULT_CASE = FaultCase(
    lambda n: [], lambda: [torch.from_numpy(draw_normal(np.random.RandomState(0), 0, 1, (70_001,)))], 0
)


@pytest.fixture
def compiled(backend):
    if not normal._rounds_as_numpy_does():
        pytest.skip("this NumPy fuses multiplications and additions")
    return backend


def check(ours, theirs, mean, std, shape):
    actual, expected = draw_normal(ours, mean, std, shape), theirs.normal(mean, std, size=shape).astype(np.float32)
    assert actual.dtype == np.float32
    assert np.array_equal(actual.view(np.uint32), expected.view(np.uint32))
    np.testing.assert_equal(ours.get_state(legacy=False), theirs.get_state(legacy=False))


@on_each_isa
@given(
    seed=st.integers(0, 2**32 - 1),
    words=st.integers(0, 630),
    held=st.booleans(),
    mean=st.sampled_from([0, 0.0, 0.3, -1000.0]),
    std=st.sampled_from([1, 0.1, np.float32(0.0137), 1e-9, 250.0]),
    shape=st.sampled_from([(8192,), (1, 91, 91), (32768,), (32769,), (32770,), (3, 21, 33, 35)]),
)
def test_the_deviates_and_the_state_are_those_of_numpy(backend, compiled, seed, words, held, mean, std, shape):
    pair = np.random.RandomState(seed), np.random.RandomState(seed)
    for generator in pair:
        generator.normal(size=int(held))
        generator.bytes(4 * words)
    check(*pair, mean, std, shape)
    assert backend.ran() == ["draw"]


@on_the_best_isa
def test_values_next_to_a_rounding_boundary_are_those_of_numpy(backend, compiled):
    """A mean that nearly cancels a deviate leaves only its last bits, which the fast logarithm gets wrong."""
    for deviate in np.random.RandomState(0).normal(size=20):
        check(np.random.RandomState(0), np.random.RandomState(0), -deviate, 1.0, (8192,))
    assert backend.ran() == ["draw"] * 20


def test_the_check_of_numpy_passes_on_x86():
    if pytest.importorskip("fastcore._C").supported_isas() == ["neon"]:
        pytest.skip("NumPy may fuse multiplications and additions here")
    assert normal._rounds_as_numpy_does()


@pytest.mark.parametrize(
    ("bits", "mean", "std", "size"),
    [
        (np.random.PCG64, 0.0, 1.0, 9000),
        (np.random.MT19937, 0.0, 1.0, 10),
        (np.random.MT19937, 1.0, 0.0, 9000),
        (np.random.MT19937, np.inf, 1.0, 9000),
        (np.random.MT19937, np.arange(9000), 1.0, 9000),
    ],
)
def test_other_draws_are_left_to_numpy(calls, bits, mean, std, size):
    check(np.random.RandomState(bits(1)), np.random.RandomState(bits(1)), mean, std, (size,))
    assert ("cpp", "draw") not in calls


def test_a_negative_deviation_raises_what_numpy_does():
    with pytest.raises(ValueError, match="scale < 0"):
        draw_normal(np.random.RandomState(0), 0.0, -1.0, (9000,))


def test_threads_that_share_a_generator_draw_different_noise():
    shared = np.random.RandomState(0)
    with ThreadPoolExecutor(4) as pool:
        firsts = list(pool.map(lambda _: draw_normal(shared, 0.0, 1.0, (100_000,))[0], range(12)))
    assert len(set(firsts)) == 12
