"""A copy into another layout has torch's bits, strides and gradient."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcore._ops import select, transposition
from fastcore._ops.transposition import contiguous, with_strides
from tests.faults.case import FaultCase
from tests.faults.memory import on_each_isa, on_the_best_isa
from tests.support import using_threads

pytestmark = pytest.mark.skipif(not select.extension(), reason="it tests the C++ backend")

FAULT_CASE = FaultCase(lambda n: [torch.randn(n, 600, 61)], lambda matrices: [contiguous(matrices.mT)], large=9)


@pytest.fixture
def calls(monkeypatch):
    calls, real = [], select.extension().transpose
    monkeypatch.setattr(select.extension(), "transpose", lambda *args: calls.append(real(*args)))
    monkeypatch.setattr(transposition, "MIN_ELEMENTS", 1)
    return calls


@on_each_isa
@given(shape=st.tuples(*map(st.sampled_from, ([1, 3], [8, 19, 64, 700], [8, 33, 131]))), count=st.sampled_from([1, 5]))
def test_any_matrices(backend, calls, shape, count):
    matrices = torch.randn(shape[0], shape[1], shape[2] + 3)[..., 1:-2]
    calls.clear()
    with using_threads(count):
        assert contiguous(matrices.mT).equal(matrices.mT)
    assert len(calls) == 1


@on_the_best_isa
@settings(max_examples=200)
@given(shape=st.lists(st.sampled_from([1, 2, 8, 9]), min_size=4, max_size=4), data=st.data())
def test_any_order_of_axes(backend, calls, shape, data):
    orders = st.permutations(range(4))
    source = torch.empty_permuted(shape, data.draw(orders)).normal_()
    source = data.draw(st.sampled_from([source, source[:, ::2], source[..., :1].expand(shape), source[:, :, :1]]))
    strides = torch.empty_permuted(source.shape, data.draw(orders)).stride()
    for copy, expected in (
        (contiguous(source), source.contiguous().stride()),
        (with_strides(source, strides), strides),
    ):
        assert copy.equal(source)
        assert copy.stride() == expected


@on_the_best_isa
def test_channels_last_and_back_with_the_graph(backend, calls):
    images = torch.randn(2, 16, 5, 6, 7)
    interleaved = with_strides(images, images.contiguous(memory_format=torch.channels_last_3d).stride())
    copy = contiguous(interleaved.requires_grad_())
    assert len(calls) == 2
    (gradient,) = torch.autograd.grad(copy.relu_().square().sum(), interleaved, create_graph=True)
    assert gradient.equal(2 * images.relu())
    assert torch.autograd.grad(gradient.sum(), interleaved)[0].equal(2.0 * (images > 0))
