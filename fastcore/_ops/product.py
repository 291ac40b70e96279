"""A float32 matrix product, packed and blocked for the caches.

The C++ takes the product's rows, columns and terms each as a list of strided axes, and gathers as it packs. So a
convolution is a product too, with no copy of its windows and no change of layout (convolution/products.py).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.memory import dense, kernel_gradient, readable
from fastcore._ops.select import extension, implementation, select, threads


class Axis(NamedTuple):
    """Its size, and its stride in each operand."""

    size: int
    left: int = 0
    right: int = 0
    out: int = 0
    bias: int = 0


def multiply(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """`left @ right + bias`, for plain float32 matrices in eager mode, with a bias for each column."""
    return implementation("product", select("product", left.device)).multiply(left, right, bias)


def reference_multiply(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def cpu_multiply(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (left, right, bias)):
        return _Product.apply(left, right, bias)
    return _multiply(left, right, bias)


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    left, right, bias = readable(left), readable(right), bias if bias is None else dense(bias)
    (rows, terms), columns = left.shape, right.shape[1]
    (down, along), (term, across) = left.stride(), right.stride()
    output = new_empty(left, (rows, columns))
    axes = [Axis(rows, down, 0, columns)], [Axis(columns, 0, across, 1, 1)], [Axis(terms, along, term)]
    extension().multiply(left, right, output, bias, axes, threads())
    return output


class _Product(torch.autograd.Function):
    """It saves what torch's `mm` or `addmm` does, in that order, so a checkpoint may recompute one with the other."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        ctx.order = -1 if bias is None else 1
        saved = left if ctx.needs_input_grad[1] else None, right if ctx.needs_input_grad[0] else None
        ctx.save_for_backward(*saved[:: ctx.order])
        # A gradient lies as its factor does, so that a linear layer's weight can keep it without a copy.
        ctx.is_transposed = [factor.stride() == (1, len(factor)) for factor in (left, right)]
        return _multiply(left, right, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), plain = ctx.saved_tensors[:: ctx.order], kernel_gradient(upstream)
        upstream, product = (upstream, torch.mm) if plain is None else (plain, _multiply)

        def gradient(index: int, first: Tensor, second: Tensor) -> Tensor:
            return product(second.t(), first.t()).t() if ctx.is_transposed[index] else product(first, second)

        needed = ctx.needs_input_grad
        return (
            gradient(0, upstream, right.t()) if needed[0] else None,
            gradient(1, left.t(), upstream) if needed[1] else None,
            product(torch.ones(1, len(upstream), dtype=upstream.dtype, device="cpu"), upstream)[0]
            if needed[2]
            else None,
        )
