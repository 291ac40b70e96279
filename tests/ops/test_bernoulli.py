"""Bernoulli masks are torch's bit for bit, and leave its generator where torch does."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastcore._ops import bernoulli, select
from fastcore._ops.bernoulli import draw_bernoulli
from tests.faults.case import FaultCase
from tests.faults.memory import on_each_isa, on_the_best_isa

pytestmark = pytest.mark.skipif(
    not (select.extension() and bernoulli.draws_as_torch_does()), reason="it needs C++, and a torch that draws itself"
)


def drawn(draw, count, probability, seed=0, words=0):
    generator, mask = torch.Generator().manual_seed(seed), torch.empty(count)
    torch.randn(words % 2, dtype=torch.float64, generator=generator)  # which leaves a spare deviate in the state
    torch.rand(words, generator=generator)
    draw(mask, probability, generator)
    return [mask, generator.get_state()]


FAULT_CASE = FaultCase(lambda n: [], lambda: drawn(draw_bernoulli, 70_001, 0.9)[:1], 0)  # it reads no tensor


@on_each_isa
@given(
    count=st.sampled_from([1, 311, 312, 313, 1024, 9001]),
    probability=st.sampled_from([0, 1, 0.5, 0.9]) | st.floats(0, 1),
    seed=st.integers(0, 2**63),
    words=st.integers(0, 630),
)
def test_the_mask_and_the_state_are_torchs(backend, count, probability, seed, words):
    ours, stock = (drawn(draw, count, probability, seed, words) for draw in (draw_bernoulli, bernoulli.reference_draw))
    assert all(map(torch.equal, ours, stock))
    assert backend.ran()[-1] == "draw"


@on_each_isa
def test_the_last_bit_of_a_draw_counts(backend):
    value = torch.rand(8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))[5].item()
    assert [drawn(draw_bernoulli, 8, p)[0][5] for p in (value, np.nextafter(value, 1))] == [0, 1]


@on_the_best_isa
def test_words_that_another_thread_has_taken_meanwhile_are_not_used_again(backend, monkeypatch):
    def draw(mask, probability, generator):
        real = select.extension().bernoulli
        monkeypatch.setattr(
            select.extension(), "bernoulli", lambda *a: (torch.rand(2, generator=generator), real(*a))[1]
        )
        draw_bernoulli(mask, probability, generator)

    assert all(map(torch.equal, drawn(draw, 99, 0.5), drawn(bernoulli.reference_draw, 99, 0.5, words=2)))
