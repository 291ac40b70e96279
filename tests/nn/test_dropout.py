"""Dropout draws torch's masks, by fastcore's op."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastcore._ops import bernoulli, select
from fastcore._ops.norm.spec import LEAKY, NO_ACTIVATION
from fastcore.nn import explain
from tests.nn.networks import accelerated_copy, assert_same, results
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


def test_threads_draw_masks_of_their_own(draws):
    stock, input, found = nn.Sequential(nn.Dropout(0.5)), torch.ones(128, 128), []
    for model in (accelerated_copy(stock), stock):
        torch.manual_seed(0)
        with ThreadPoolExecutor(4) as pool:
            found.append(sorted(mask.numpy().tobytes() for mask in pool.map(model, [input] * 600)))
    assert found[0] == found[1]
    assert len(draws) >= 600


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


@pytest.fixture
def activations(monkeypatch):
    """The one that each norm in C++ has applied."""
    found, real = [], select.extension().norm_normalize
    monkeypatch.setattr(select.extension(), "norm_normalize", lambda *a: found.append(a[2].activation) or real(*a))
    return found


@pytest.mark.parametrize("dropout", [nn.Dropout(0.3), nn.Dropout2d(0.5), nn.Dropout(1), nn.Dropout(0.3, True)], ids=str)
@pytest.mark.parametrize("activation", [nn.PReLU(16, -0.3), nn.LeakyReLU(0.1, True), nn.ReLU(), nn.ELU()], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_leaky_activation_is_fused_with_the_norm_before_the_dropout(activations, dropout, activation, layout):
    layers = nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), dropout, copy.deepcopy(activation)
    stock, input = nn.Sequential(*layers), torch.randn(3, 16, 9, 11).contiguous(memory_format=layout)
    ours, found = accelerated_copy(stock), []
    for model in (ours, stock):
        torch.manual_seed(0)
        found.append(results(model, input))
    assert_same(*found)
    is_fused = type(activation) in (nn.PReLU, nn.LeakyReLU) and not dropout.inplace
    assert activations == [LEAKY if is_fused else NO_ACTIVATION]
    assert explain(ours).layers[3].replaced == is_fused


@pytest.mark.parametrize("activation", [nn.PReLU(), nn.LeakyReLU(), nn.ReLU()], ids=str)
def test_infinities_meet_the_masks_zeros_as_in_torch(activation):
    stock, input = nn.Sequential(nn.BatchNorm1d(2).eval(), nn.Dropout(0.5), activation), torch.randn(2, 2, 64)
    input[0, 0, :32], input[0, 1, :32] = torch.inf, -torch.inf
    upstream, found = torch.ones_like(input).index_fill_(0, torch.tensor(1), torch.inf), []
    for model in (accelerated_copy(stock), stock):
        torch.manual_seed(0)
        output = model(leaf := input.clone().requires_grad_())
        found.append([output, *torch.autograd.grad(output, leaf, upstream)])
    torch.testing.assert_close(*found, equal_nan=True)
