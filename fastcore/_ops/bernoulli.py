"""Draws torch's Bernoulli masks on the CPU faster, and bit for bit. torch draws one value at a time."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fastcore._compat.twister import read_torch_twister, write_torch_twister
from fastcore._ops.generator_locks import lock_of
from fastcore._ops.select import extension, implementation, select


def draw_bernoulli(mask: Tensor, probability: float, generator: torch.Generator) -> None:
    """`mask.bernoulli_`, for a contiguous float32 tensor on the CPU. It leaves the generator in the same state."""
    implementation("bernoulli", select("bernoulli", mask.device)).draw(mask, probability, generator)


def reference_draw(mask: Tensor, probability: float, generator: torch.Generator) -> None:
    mask.bernoulli_(probability, generator=generator)


def cpu_draw(mask: Tensor, probability: float, generator: torch.Generator) -> None:
    with lock_of(generator):
        before = (state := generator.get_state()).numpy().tobytes()
        write_torch_twister(state, *extension().bernoulli(*read_torch_twister(state), probability, mask))
        if generator.get_state().numpy().tobytes() == before:
            generator.set_state(state)
        else:  # on another thread, torch has drawn the same words meanwhile
            reference_draw(mask, probability, generator)


@functools.cache
def draws_as_torch_does() -> bool:
    """Some builds of torch draw with MKL's generator."""
    outcomes = []
    for draw in (cpu_draw, reference_draw):
        generator, mask = torch.Generator(), torch.empty(1 << 14, dtype=torch.float32, device="cpu")
        try:
            draw(mask, 0.3, generator)
        except (ValueError, RuntimeError):  # its state has another form
            return False
        outcomes.append((mask, generator.get_state()))
    return all(map(torch.equal, *outcomes))
