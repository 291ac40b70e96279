"""Narrow convolutions run in float32 where the CPU lacks instructions for them."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fastcore._ops.convolution import table, widened
from fastcore.nn import explain
from tests.nn.networks import accelerated_copy, chain, image, norms_run, results
from tests.ops.test_convolution import needs_avx2
from tests.ops.test_pooling import Calling

LAYERS = {
    "direct": lambda: nn.ConvTranspose2d(32, 4, 2, 2),
    "Winograd": lambda: nn.Conv2d(32, 32, 3, padding=1),
    "depthwise": lambda: nn.Conv2d(32, 32, 3, groups=32),
    "direct, grouped": lambda: nn.Conv2d(32, 8, 3, groups=2),
    "torch's": lambda: nn.Conv2d(32, 8, 3, stride=3),
}


@needs_avx2
@pytest.mark.parametrize("dtype", widened.HALVES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_the_results_are_the_exact_ones_of_the_rounded_tensors(monkeypatch, name, dtype):
    monkeypatch.setattr(table, "instructions_for", lambda dtype: None)
    stock, input = nn.Sequential(LAYERS[name]()).to(dtype).float(), torch.randn(2, 32, 20, 24).to(dtype).float()
    ours, wide, leaves = accelerated_copy(stock), copy.deepcopy(stock).double(), [input.clone(), input.double()]
    with torch.autocast("cpu", dtype):
        reason = explain(ours, input).layers[0].reason
        output = ours(leaves[0].requires_grad_())
    assert reason.startswith(f"{name.partition(',')[0]} kernel")
    assert reason.endswith("in float32")
    assert output.dtype == dtype
    upstream, exact = torch.randn_like(output), wide(leaves[1].requires_grad_())
    found = output, *torch.autograd.grad(output, [leaves[0], *ours.parameters()], upstream)
    expected = exact, *torch.autograd.grad(exact, [leaves[1], *wide.parameters()], upstream.double())
    for narrow, right in zip(found, expected, strict=True):
        assert (narrow - right.to(dtype).double()).norm() <= torch.finfo(dtype).eps / 10 * right.norm()


@needs_avx2
@pytest.mark.parametrize(("instructions", "taken"), [("vector", {"Winograd", "depthwise"}), ("matrix", set())])
def test_a_cpu_with_instructions_for_the_dtype_uses_them(monkeypatch, instructions, taken):
    monkeypatch.setattr(table, "instructions_for", lambda dtype: instructions)
    with torch.autocast("cpu"):
        rows = {name: explain(accelerated_copy(LAYERS[name]()), torch.randn(2, 32, 20, 24)) for name in LAYERS}
    assert {name for name, report in rows.items() if report.layers[0].replaced} == taken


def test_a_model_in_bfloat16_leaves_its_norms_to_torch(calls):
    stock, input = chain().bfloat16(), image().bfloat16()
    assert_close(accelerated_copy(stock)(input), stock(input), rtol=0.02, atol=0.02)
    assert norms_run(calls) == 0


def test_a_checkpoint_recomputes_it_with_torchs_kernel(monkeypatch):
    monkeypatch.setattr(table, "instructions_for", lambda dtype: None)
    layer = LAYERS["depthwise"]()
    stock, input = Calling(lambda x: checkpoint(layer, x, use_reentrant=False)), torch.randn(1, 32, 6, 7)
    found, expected = (results(m, input, torch.autocast("cpu")(m.__call__)) for m in (accelerated_copy(stock), stock))
    assert_close(found, expected, rtol=0.02, atol=0.02)
