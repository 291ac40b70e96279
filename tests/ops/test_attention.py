"""Attention that stores no scores equals torch's in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcore._ops import select
from fastcore._ops.attention import attend, cpu_attend
from tests.faults.case import FaultCase
from tests.faults.memory import layouts, on_each_isa, on_the_best_isa
from tests.ops import exact

pytestmark = pytest.mark.skipif(not select.extension(), reason="it tests the C++ backend")


def sample(batch, queries, keys, heads, depth):
    """The query, key, value and bias."""
    tokens = [torch.randn(batch, count, heads, depth) for count in (queries, keys, keys)]
    return *tokens, torch.randn(heads, queries, keys)


def pair(mask=None, scale=0.3):
    """Ours, and the same in the words of MONAI's window attention."""

    def stock(query, key, value, bias):
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        scores = (query * scale) @ key.mT + (0 if bias is None else bias)
        if mask is not None:
            scores = scores + mask.repeat(len(query) // len(mask), 1, 1).unsqueeze(1)
        return (scores.softmax(-1) @ value).transpose(1, 2)

    return lambda *tensors: cpu_attend(*tensors, mask, scale), stock


FAULT_CASE = FaultCase(
    lambda n: list(sample(2, n, n, 2, 8)),
    lambda *tensors: exact.with_gradients(lambda *each: attend(*each, None, 0.3), *tensors),
    large=200,
)


@on_each_isa
@settings(max_examples=30)
@given(
    sizes=st.tuples(*map(st.sampled_from, ([2, 4], [1, 8, 49, 101], [8, 49, 193, 401], [1, 3], [1, 8, 12, 40, 130]))),
    has_bias=st.booleans(),
    windows=st.integers(0, 2),
    lay=st.tuples(layouts, layouts, layouts),
    seed=st.integers(0, 2**31),
)
def test_any_shape_equals_float64(backend, sizes, has_bias, windows, lay, seed):
    torch.manual_seed(seed)
    *tokens, bias = sample(*sizes)
    mask = (torch.rand(windows, *sizes[1:3]) > 0.7) * -100.0 if windows else None
    tokens = [layout(each) for layout, each in zip(lay, tokens, strict=True)]
    exact.assert_exact(*pair(mask, sizes[-1] ** -0.5), *tokens, bias if has_bias else None)


@on_the_best_isa
@pytest.mark.parametrize("shifts", [(0, 0, 0), (5, 5, 0), (0, 0, 100), (0, 30, 30)])
@pytest.mark.parametrize("sizes", [(40, 49, 49, 3, 8), (1, 60, 3000, 1, 32)])
def test_many_windows_long_sequences_and_large_means(backend, sizes, shifts):
    *tokens, bias = sample(*sizes)
    exact.assert_exact(*pair(), *(each + shift for each, shift in zip(tokens, shifts, strict=True)), bias)


@on_the_best_isa
def test_the_threads_change_no_bit(backend):
    exact.assert_same_on_any_threads(pair()[0], *sample(25, 50, 200, 3, 8))


@on_each_isa
def test_nan_and_infinity_reach_what_they_do_in_torch(backend):
    exact.assert_spreads_alike(*pair(), *sample(2, 13, 21, 2, 5))


@on_the_best_isa
def test_a_query_whose_keys_are_all_hidden_is_nan(backend):
    mask = torch.zeros(1, 5, 21)
    mask[0, 1], mask[0, 2, 1:] = -torch.inf, -torch.inf
    tensors = sample(2, 5, 21, 2, 5)
    torch.testing.assert_close(*(exact.with_gradients(each, *tensors) for each in pair(mask)), equal_nan=True)


@on_the_best_isa
def test_double_backward_and_batched_gradients(backend):
    exact.assert_differentiates_twice(*pair(torch.randn(2, 5, 7)), *sample(4, 5, 7, 2, 3))
