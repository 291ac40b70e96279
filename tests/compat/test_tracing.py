"""What fastcore/_compat/tracing.py assumes: each of torch's private flags is set in its own context, and only there."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from fastcore._compat import tracing


def flags(tensor):
    names = {
        "recording": tracing.is_recording(),
        "transforming": tracing.is_transforming(),
        "func": tracing.in_func_transform(),
        "batched": tracing.is_batched_gradient(tensor),
        "plain": tracing.is_plain_eager(tensor),
    }
    return {name for name, is_set in names.items() if is_set}


def with_forward_ad(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, x))


def with_batched_gradients(function, x):
    y = x.requires_grad_() * 2
    y.register_hook(function)
    torch.autograd.grad(y, x, torch.eye(len(x)), is_grads_batched=True)


CONTEXTS = {
    "eager": (lambda f, x: f(x), {"plain"}),
    "parameter": (lambda f, x: f(torch.nn.Parameter(x)), {"plain"}),
    "subclass": (lambda f, x: f(x.as_subclass(type("Subclass", (torch.Tensor,), {}))), set()),
    "jit.trace": (lambda f, x: torch.jit.trace(f, x, check_trace=False), {"recording"}),
    "make_fx": (lambda f, x: make_fx(f)(x), {"recording"}),
    "vmap": (lambda f, x: torch.func.vmap(f)(x), {"transforming", "func"}),
    "func.grad": (lambda f, x: torch.func.grad(lambda x: f(x).sum())(x), {"transforming", "func"}),
    "forward mode": (with_forward_ad, {"transforming"}),
    "batched gradients": (with_batched_gradients, {"batched"}),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("context", CONTEXTS)
def test_each_context_sets_its_flags_and_clears_them(context):
    run, expected = CONTEXTS[context]
    seen = []
    run(lambda x: seen.append(flags(x)) or x + 1, torch.ones(3))
    assert seen == [expected]
    assert flags(torch.ones(3)) == {"plain"}


def test_the_compiler_reads_the_flags_without_a_graph_break():
    def encode(x):
        return x + tracing.is_recording() + 2 * tracing.is_transforming() + 4 * tracing.is_plain_eager(x)

    assert torch.compile(encode, backend="eager", fullgraph=True)(torch.zeros(())) == 1
