"""softmax(scale * query . key + bias + mask) . value, which on the CPU never stores the scores.

The query, key, value and result are (batch, token, head, depth). The bias is (head, query, key). The mask is (window,
query, key), and repeats along the batch. The backward pass computes the scores again, a block at a time.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._ops.buffers import new_empty
from fastcore._ops.memory import dense, kernel_gradient, readable
from fastcore._ops.select import extension, implementation, select, threads
from fastcore._ops.transposition import contiguous

_TASKS = 64  # that the backward pass aims at. They must not depend on the threads, since they order its sums
_FEWEST_KEYS, _KEYS_IN_BLOCK = 64, 192  # of one such task, and of what it holds in the cache


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, mask: Tensor | None, scale: float) -> Tensor:
    """For plain float32 tensors in eager mode. The mask gets no gradient, and the result is saved for the others'."""
    return implementation("attention", select("attention", query.device)).attend(query, key, value, bias, mask, scale)


def reference_attend(query: Tensor, key: Tensor, value: Tensor, bias: Any, mask: Any, scale: float) -> Tensor:
    return torch.einsum("bhqk,bkhd->bqhd", _weights(query, key, bias, mask, scale), value)


def _weights(query: Tensor, key: Tensor, bias: Any, mask: Any, scale: float) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * scale
    scores = scores if bias is None else scores + bias
    if mask is not None:
        scores = (scores.unflatten(0, (-1, len(mask))) + mask.unsqueeze(1)).flatten(0, 1)
    return scores.softmax(-1)


def cpu_attend(query: Tensor, key: Tensor, value: Tensor, bias: Any, mask: Any, scale: float) -> Tensor:
    return _Attention.apply(query, key, value, bias, mask, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Any, mask: Any, scale: float) -> Tensor:
        output, statistics = new_empty(query, query.shape), query.new_empty(*query.shape[:3], 2)
        tensors = query, key, value, bias, mask, output, statistics
        extension().attention(_for_kernel(*tensors), scale, threads())
        ctx.save_for_backward(*tensors)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, mask, *_ = saved = ctx.saved_tensors
        needs_bias = ctx.needs_input_grad[3]
        if (plain := kernel_gradient(upstream)) is None:
            weights = _weights(query, key, bias, mask, ctx.scale)
            of_weights = upstream.transpose(1, 2) @ value.permute(0, 2, 3, 1)
            of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
            pairs = (of_scores * ctx.scale, key), (of_scores.mT * ctx.scale, query), (weights.mT, upstream)
            gradients = [(left @ right.transpose(1, 2)).transpose(1, 2) for left, right in pairs]
            return *gradients, of_scores.sum(0) if needs_bias else None, None, None
        batch, keys, heads, depth = key.shape
        length, groups = _split(batch, keys, heads, depth, needs_bias)
        of_query = new_empty(query, (-(-keys // length) * batch, *query.shape[1:]))
        of_key, of_value = new_empty(key, key.shape), new_empty(key, key.shape)
        of_bias = new_empty(bias, (groups * len(bias), *bias.shape[1:])) if needs_bias else None
        tensors = _tokens(plain), of_query, of_key, of_value, of_bias
        extension().attention_gradients(_for_kernel(*saved), ctx.scale, tensors, length, groups, threads())
        return _total(of_query, batch), of_key, of_value, _total(of_bias, len(bias)) if needs_bias else None, None, None


def _split(batch: int, keys: int, heads: int, depth: int, needs_bias: bool) -> tuple[int, int]:
    """How many keys a task of the backward pass takes, and into how many groups the batch is split.

    Each range of keys has its own gradient of the queries, and each group of the bias. Neither outgrows the scores.
    """
    wanted = max(-(-_TASKS // (batch * heads)), -(-keys // _KEYS_IN_BLOCK) if needs_bias else 1)
    ranges = max(1, min(wanted, keys // max(_FEWEST_KEYS, depth)))
    return -(-keys // (32 * ranges)) * 32, min(batch, -(-_TASKS // (heads * ranges))) if needs_bias else batch


def _total(parts: Any, length: int) -> Tensor:
    """The sum of the pieces of this length, in order. The order of `sum` may depend on the threads."""
    if len(parts) == length:
        return parts
    first, second, *others = parts.split(length)
    total = first + second
    for part in others:
        total += part
    return total


def _for_kernel(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Any, ...]:
    return *map(_tokens, (query, key, value)), *(t if t is None else dense(t) for t in others)


def _tokens(tensor: Tensor) -> Tensor:
    tensor = readable(tensor)
    return tensor if tensor.stride(-1) == 1 else contiguous(tensor)
