"""Dropout draws torch's masks, by fastcore's op."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastcore._ops import bernoulli, select
from tests.nn.networks import accelerated_copy
from tests.ops.test_pooling import Calling

pytestmark = pytest.mark.skipif(
    not (select.extension() and bernoulli.draws_as_torch_does()), reason="it needs C++, and a torch that draws itself"
)

TAKEN = {
    "dropout": nn.Dropout(0.2),
    "in place": lambda x: nn.functional.dropout(x.clone(), 0.5, inplace=True),
    "alpha": nn.AlphaDropout(0.1),
    "channels last": lambda x: nn.functional.dropout(x.contiguous(memory_format=torch.channels_last), 0.3),
    "transposed": lambda x: nn.functional.dropout(x.transpose(0, 2), 0.3),
    "a mask of its own": lambda x: x * torch.empty_like(x).bernoulli_(),
}
LEFT = {
    "small": nn.Dropout2d(0.5),
    "float64": lambda x: nn.functional.dropout(x.double(), 0.3),
    "with gaps": lambda x: x[..., ::2] * torch.empty_like(x)[..., ::2].bernoulli_(0.4),
    "another generator": lambda x: x * torch.empty_like(x).bernoulli_(0.4, generator=torch.Generator()),
}


@pytest.fixture
def draws(monkeypatch):
    draws, real = [], select.extension().bernoulli
    monkeypatch.setattr(select.extension(), "bernoulli", lambda *args: draws.append(args) or real(*args))
    return draws


def outcome(model, input):
    torch.manual_seed(1)
    output = model(leaf := input.clone().requires_grad_())
    return output, *torch.autograd.grad(output.square().sum(), leaf), torch.get_rng_state()


@pytest.mark.parametrize("name", TAKEN | LEFT)
def test_the_results_and_the_later_draws_are_torchs(draws, name):
    stock, input = Calling((TAKEN | LEFT)[name]), torch.randn(3, 8, 31, 33)
    assert all(map(torch.equal, outcome(accelerated_copy(stock), input), outcome(stock, input)))
    assert len(draws) == (name in TAKEN)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(draws, use_reentrant):
    model = accelerated_copy(Calling(lambda x: checkpoint(nn.Dropout(0.5), x, use_reentrant=use_reentrant)))
    (output := model(input := torch.ones(128, 128, requires_grad=True))).sum().backward()
    assert input.grad.equal(output)
    assert draws


def test_autograd_notices_a_saved_tensor_that_is_drawn_over(draws):
    def overwrite(input):
        output = input * (mask := torch.ones_like(input))
        mask.bernoulli_(0.5)
        return output

    with pytest.raises(RuntimeError, match="inplace operation"):
        outcome(accelerated_copy(Calling(overwrite)), torch.ones(128, 128))
    assert draws


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_probability_out_of_range_gets_torchs_error(draws, mode):
    with mode():
        accelerated_copy(Calling(nn.Dropout(0.5)))(torch.ones(128, 128))
        with pytest.raises(RuntimeError, match=r"expects p to be in \[0, 1\]"):
            accelerated_copy(Calling(lambda x: x.bernoulli_(1.5)))(torch.ones(128, 128))
    assert len(draws) == 1
