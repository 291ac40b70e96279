"""MONAI's attention blocks, rewritten around attention that stores no scores. Nothing here imports MONAI.

Each calls its projections as MONAI does, so those may have hooks or be any module. It returns NotImplemented,
before it has run anything, to leave the call to MONAI.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fastcore._compat.module_calls import children_unless_customized
from fastcore._ops import attention
from fastcore._ops.convolution.table import SMALL
from fastcore._ops.transposition import contiguous
from fastcore._targets.torch.networks.check import checked
from fastcore._targets.torch.networks.known import declare, known
from fastcore._targets.torch.networks.state import current, is_dense, is_plain
from fastcore._targets.torch.networks.steps import on_plain_tensor
from fastcore._targets.torch.networks.tokens import largest, why_not_compiled
from fastcore._tree import as_plain_tensor

MIN_SCORES = 1 << 15  # of all samples and heads
MIN_KEYS = 16  # a vector's lanes are keys

_FLASH = "it uses torch's flash attention"


def _window_attention(layer: Any, x: Any, mask: Any) -> Any:
    table, reason = layer.relative_position_bias_table, None
    if getattr(layer, "use_flash_attention", False) and not torch.is_grad_enabled():
        reason = _FLASH
    elif not _may_skip(layer.softmax, nn.Softmax) or layer.softmax.dim != -1:
        reason = "its softmax has hooks, or is your own"
    elif not is_plain(table) or not (mask is None or _is_window_mask(mask, x)):
        reason = "its bias or mask is unusual"
    if not _takes(layer, reason, layer.attn_drop, x, x, table, mask):
        return NotImplemented
    batch, tokens, channels = x.shape
    query, key, value = _three(layer.qkv(x).reshape(batch, tokens, 3, layer.num_heads, -1).permute(2, 0, 3, 1, 4))
    # Unlike indexing, `gather` adds up its gradient in a fixed order. It saves the index, which DDP overwrites.
    index = layer.relative_position_index[:tokens, :tokens].clone().reshape(1, -1)
    bias = table.t().gather(1, index.expand(table.shape[1], -1)).view(-1, tokens, tokens)
    output = _attend(query, key, value, bias, mask, layer.scale, _is_stock(layer.proj, nn.Linear))
    return layer.proj_drop(layer.proj(output.reshape(batch, tokens, channels)))


def _is_window_mask(mask: Any, x: Any) -> bool:
    is_constant = is_plain(mask) and not mask.requires_grad and mask.numel() > 0
    may_be_saved = is_constant and not (mask.is_inference() and torch.is_grad_enabled())
    return may_be_saved and mask.shape[1:] == x.shape[1:2] * 2 and len(x) % len(mask) == 0


def _self_attention(layer: Any, x: Any, attn_mask: Any = None) -> Any:
    if not _takes(layer, _unusual_option(layer) if attn_mask is None else "it has a mask", layer.drop_weights, x, x):
        return NotImplemented
    if layer.use_combined_linear:
        heads = _three(layer.input_rearrange(layer.qkv(x)))
    else:
        projections = layer.to_q, layer.to_k, layer.to_v
        # An image's tokens come transposed, and each linear layer would copy them for itself.
        if all(_is_stock(each, nn.Linear) for each in projections):
            x = on_plain_tensor(lambda x: contiguous(x) if is_plain(x) else x, x)
        heads = [layer.input_rearrange(project(x)) for project in projections]
    return _finish(layer, heads, layer.include_fc)


def _cross_attention(layer: Any, x: Any, context: Any = None) -> Any:
    reason = _unusual_option(layer) if context is None or is_plain(context) else "its context is no plain tensor"
    context = x if context is None else context
    if not _takes(layer, reason, layer.drop_weights, x, context):
        return NotImplemented
    projections = (layer.to_q, x), (layer.to_k, context), (layer.to_v, context)
    return _finish(layer, [layer.input_rearrange(project(input)) for project, input in projections], True)


def _unusual_option(layer: Any) -> str | None:
    if layer.use_flash_attention:
        return _FLASH
    if layer.save_attn:
        return "it saves its attention matrix"
    is_plain_attention = not layer.causal and layer.rel_positional_embedding is None and layer.attention_dtype is None
    return None if is_plain_attention else "it is causal, or has a positional embedding or a dtype of its own"


def _finish(layer: Any, heads: list[Any], projects: bool) -> Any:
    is_private = projects and _is_stock(layer.out_proj, nn.Linear)
    is_private = is_private and children_unless_customized(layer.out_rearrange) is not None
    query, key, value = heads
    output = layer.out_rearrange(_attend(query, key, value, None, None, layer.scale, is_private).transpose(1, 2))
    return layer.drop_output(layer.out_proj(output) if projects else output)


def _is_stock(module: nn.Module, kind: type) -> bool:
    entry = type(module) is kind and known(kind)
    return bool(entry and not entry.upstream.reason) and children_unless_customized(module) is not None


def _may_skip(module: nn.Module, kind: type) -> bool:
    """A hook that has come since a checkpoint's first pass does not change the path of its second."""
    return current.call.is_replay or _is_stock(module, kind)


def _takes(layer: Any, reason: str | None, dropout: Any, x: Any, context: Any, *others: Any) -> bool:
    """Decides, and notes the answer. `reason` is the block's own, if it has one."""
    reason = reason or why_not_compiled("attention", others) or _why_not_tokens([x, context])
    if not reason and not (_may_skip(dropout, nn.Dropout) and (dropout.p == 0 or not dropout.training)):
        reason = "its dropout is active, or has hooks"
    if not reason and not (x.dim() == context.dim() == 3 and len(x) == len(context)):
        reason = "its input is not a batch of sequences"
    if not reason:
        keys = context.shape[1]
        reason = SMALL if keys < MIN_KEYS or len(x) * layer.num_heads * x.shape[1] * keys < MIN_SCORES else None
    current.call.note("attention block", not reason, reason or "attention that stores no scores")
    return not reason


def _why_not_tokens(tensors: list[Any]) -> str | None:
    """Under autocast they may be narrow, and are widened for the kernel."""
    narrow = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return why_not_compiled("attention", [t for t in tensors if not (is_dense(t) and t.is_cpu and t.dtype == narrow)])


def _three(joined: Any) -> list[Any]:
    """`unbind` has the cheaper gradient, but a MetaTensor's metadata depends on how it is indexed."""
    return list(joined.unbind()) if is_plain(joined) and len(joined) == 3 else [joined[i] for i in range(3)]


def _attend(query: Any, key: Any, value: Any, bias: Any, mask: Any, scale: Any, is_private: bool) -> Any:
    """From (batch, head, token, depth) to (batch, token, head, depth).

    Args:
        is_private: Whether no code can change the result in place, so that the backward pass may share it.
    """
    heads = [each.transpose(1, 2) for each in (query, key, value)]

    def by_torch(*tensors: Any) -> Any:
        return attention.reference_attend(*(tensors or (*heads, bias)), mask, scale)  # type: ignore[call-arg]

    def run(query: Tensor) -> Tensor:
        if not is_plain(query):
            return by_torch()
        tensors = query.float(), as_plain_tensor(heads[1]).float(), as_plain_tensor(heads[2]).float(), bias
        call, ours = current.call, functools.partial(attention.attend, *tensors, mask, scale)
        output = checked(call, ours, by_torch, tensors, torch.float64, largest(tensors[2])) if call.checker else ours()
        if torch.is_autocast_enabled("cpu"):
            return output.to(torch.get_autocast_dtype("cpu"), copy=True)
        return output if is_private or not output.requires_grad else output.clone()

    # The projections may have returned anything.
    fits = key.shape == value.shape == (*query.shape[:2], key.shape[2], query.shape[3]) and isinstance(scale, float)
    fits = fits and (bias is None or len(bias) == query.shape[1]) and {type(key), type(value)} <= {Tensor, type(query)}
    return on_plain_tensor(run, heads[0]) if fits and not _why_not_tokens(heads) else by_torch()


declare("monai.networks.nets.swin_unetr:WindowAttention", replacement=_window_attention)
declare("monai.networks.blocks.selfattention:SABlock", replacement=_self_attention)
declare("monai.networks.blocks.crossattention:CrossAttentionBlock", replacement=_cross_attention)
