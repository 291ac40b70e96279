"""A checkpoint without reentry repeats the path of its first pass, whatever has changed since."""

import contextlib
import copy

import pytest
import torch
from monai.networks.blocks import UnetResBlock
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fastcore import backend, patch
from fastcore.nn import accelerate, restore
from tests.nn.networks import accelerated_copy, assert_same, norms_run, results
from tests.nn.test_transformers import ran, swin  # noqa: F401
from tests.ops.test_convolution import needs_avx2

pytestmark = needs_avx2
SHAPE = 2, 12, 4, 5, 3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.swin = UnetResBlock(3, 12, 12, 3, 1, "batch"), swin(use_checkpoint=True)

    def forward(self, input):
        return self.swin(checkpoint(self.block, input, use_reentrant=False))


def hook_all(model, stack):
    for module in model.modules():
        stack.enter_context(module.register_forward_hook(lambda *_: None))


def install(model, stack):
    patch.install()
    stack.callback(patch.uninstall)


def nothing(model, stack):
    pass


# What holds during the first pass, what holds during the second, and how often attention runs.
CHANGES = {
    "none": (lambda model, _: accelerate(model), nothing, 4),
    "restored": (lambda model, _: accelerate(model), lambda model, _: restore(model), 4),
    "accelerated": (nothing, lambda model, _: accelerate(model), 0),
    "hooks come": (lambda model, _: accelerate(model), hook_all, 4),
    "hooks go": (lambda model, stack: hook_all(accelerate(model), stack), nothing, 0),
    "patched": (install, install, 4),
    "both": (lambda model, stack: install(accelerate(model), stack), install, 4),
    "unpatched": (install, nothing, 4),
    "backend": (install, lambda _, stack: stack.enter_context(backend.use("reference")), 4),
    "dispatch mode": (install, lambda _, stack: stack.enter_context(FlopCounterMode(display=False)), 4),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_the_passes(ran, name):  # noqa: F811
    first, second, attentions = CHANGES[name]
    stock, input = Model(), torch.randn(SHAPE)
    ours = copy.deepcopy(stock)

    def call(input):
        with contextlib.ExitStack() as during_first:
            first(ours, during_first)
            output = ours(input)
        second(ours, during_second)
        return output

    with contextlib.ExitStack() as during_second:
        found = results(ours, input, call)
    assert_same(found, results(stock, input))
    assert ran.count("attention") == attentions
    if name in ("restored", "unpatched"):
        assert [vars(each).keys() for each in ours.modules()] == [vars(each).keys() for each in stock.modules()]


def test_nested_checkpoints_two_backward_passes_and_a_block_that_is_fused_only_once(calls):
    def step(model):
        def twice(input):
            with model.block.lrelu.register_forward_hook(lambda *_: None):
                hidden = model.block(input)
            return model(model.block(hidden))

        def call(input):
            output = checkpoint(twice, input, use_reentrant=False)
            output.sin().mean().backward(retain_graph=True)
            return output

        return results(model, input, call)

    stock, input = Model().eval(), torch.randn(SHAPE)
    assert_same(step(accelerated_copy(stock)), step(stock))
    assert norms_run(calls) > 0


def test_a_functional_op_beside_a_fused_block_is_ours_in_both_passes(calls):
    class Functional(Model):
        def layers(self, input):
            return self.block(nn.functional.group_norm(input, 2))

        def forward(self, input):
            return checkpoint(self.layers, input, use_reentrant=False)

    stock, input = Functional(), torch.randn(SHAPE)
    assert_same(results(accelerated_copy(stock), input), results(stock, input))
    assert norms_run(calls) == 6
