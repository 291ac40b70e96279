"""Compares an op's output and gradients with float64's."""

import torch
from torch.testing import assert_close

from tests.support import using_threads

BOUND = 5e-6  # in relative norm


def with_gradients(function, *tensors, upstream=None):
    """The output, and the gradient of each tensor that is not None."""
    tensors = [tensor if tensor is None else tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*tensors)
    if upstream is None:
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [output.detach(), *torch.autograd.grad(output, [t for t in tensors if t is not None], upstream.to(output))]


def assert_exact(ours, stock, *tensors):
    """Within the bound, or three times torch's own error where the input is so ill-conditioned that that is more."""
    exact = with_gradients(stock, *(tensor if tensor is None else tensor.double() for tensor in tensors))
    for found, rounded, right in zip(
        with_gradients(ours, *tensors), with_gradients(stock, *tensors), exact, strict=True
    ):
        assert found.shape == right.shape
        assert (found - right).norm() <= max(BOUND * right.norm(), 3 * (rounded - right).norm())


def assert_same_on_any_threads(function, *tensors):
    results = []
    for count in (1, 2, 7):
        with using_threads(count):
            results.append(with_gradients(function, *tensors))
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def assert_spreads_alike(ours, stock, *tensors):
    """A NaN or an infinity in any tensor, or in the output's gradient, spoils the same results."""
    tensors = [*tensors, torch.randn(stock(*tensors).shape)]
    for index, tensor in enumerate(tensors):
        for value in (torch.nan, torch.inf, -torch.inf):
            spoiled = tensor.clone()
            spoiled.view(-1)[tensor.numel() // 3] = value
            *inputs, upstream = *tensors[:index], spoiled, *tensors[index + 1 :]
            found, expected = (with_gradients(each, *inputs, upstream=upstream) for each in (ours, stock))
            assert_close([t.isfinite() for t in found], [t.isfinite() for t in expected])


def assert_differentiates_twice(ours, stock, *tensors):
    def results(function):
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        output = function(*inputs)
        batched = torch.autograd.grad(
            output, inputs, torch.stack([output, output.cos()]), retain_graph=True, is_grads_batched=True
        )
        first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
        return batched, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    assert_close(results(ours), results(stock), rtol=1e-3, atol=1e-3)


def saved_shapes(function, *tensors):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape), lambda _: None):
        function(*tensors)
    return shapes
