"""Takes a transformer's ops in the dispatcher: the matrix products of linear layers, and layer norm."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastcore._ops import layer_norm, product
from fastcore._ops.convolution.table import SMALL
from fastcore._ops.select import cpu_implementation, extension
from fastcore._targets.torch.networks.check import checked, largest
from fastcore._targets.torch.networks.state import current, is_dense, is_plain, takes
from fastcore._tree import as_plain_tensor

# The most rows of a product that is faster than torch's, by whether the CPU is AMD's and by its instruction set. On
# those, torch's library, MKL, does not use AVX-512, and is slow to pack weights that few rows then use.
PRODUCT_CPUS = {(True, "avx512"): math.inf, (True, "avx2"): 128}
MIN_MULTIPLICATIONS = 1 << 22
MIN_SIDE = 16  # of each matrix. A thinner product is bound by memory, and packing it would only add a pass
MIN_WEIGHTS = 1 << 20  # of a layer that needs only two rows, as torch's library packs them more slowly
MIN_NORM_ROWS = 1 << 12  # torch's kernel loses a fixed time on each
MAX_NORM_CHANNELS = 256

ONLY_FLOAT32_ON_THE_CPU = "it is replaced only for float32 on the CPU"


def why_not_compiled(op: str, tensors: Sequence[Any]) -> str | None:
    """Why the op's C++ cannot take these tensors, of which some may be None."""
    if not all(t is None or (is_dense(t) and t.is_cpu and t.dtype == torch.float32) for t in tensors):
        return ONLY_FLOAT32_ON_THE_CPU
    if not cpu_implementation(op):
        return "the cpp backend is not in use"
    return None if extension().isa() in ("avx2", "avx512") else "this CPU has no AVX2"


def why_no_products(rows: float = math.inf) -> str | None:
    most = PRODUCT_CPUS.get((extension().is_amd(), extension().isa()), 0) if extension() else 0
    unless = f", with over {most} rows" if most else ""
    return None if rows <= most else f"torch's matrix product is as fast on this CPU{unless}"


def why_not_normalized(shape: Sequence[int]) -> str | None:
    if len(shape) != 1:
        return "it is not over the last axis alone"
    return "torch's kernel is as fast with so many channels" if shape[0] > MAX_NORM_CHANNELS else None


def _product(left: Tensor, right: Tensor) -> Tensor | None:
    return _multiply(left, right, None)


def _product_with_bias(bias: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    is_linear = is_dense(left) and is_dense(right) and bias.shape == right.shape[1:]
    return _multiply(left, right, bias) if is_linear else None


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor | None:
    call, tensors = current.call, (left, right, bias)
    if not is_dense(right) or (left.dim(), right.dim()) != (2, 2) or left.shape[1] != right.shape[0]:
        return None
    is_thin = len(left) < (2 if right.numel() >= MIN_WEIGHTS else MIN_SIDE) or min(right.shape) < MIN_SIDE
    if is_thin or left.numel() * right.shape[1] < MIN_MULTIPLICATIONS:
        return call.note("linear layer", False, SMALL)
    reason = why_not_compiled("product", tensors) or why_no_products(len(left))
    reason = reason or ("autocast is on" if torch.is_autocast_enabled("cpu") else None)
    call.note("linear layer", not reason, reason or "matrix product")
    if reason:
        return None
    run = functools.partial(product.multiply, *_plain(tensors))
    if not call.checker:
        return run()
    return checked(call, run, product.reference_multiply, tensors, left.dtype, largest(left) * largest(right))


def take_products() -> None:
    takes("mm")(_product)
    takes("addmm")(_product_with_bias)


if not why_no_products(MIN_SIDE):  # a kernel that declines would still cost each linear layer a trip through Python
    take_products()


@takes("native_layer_norm")
def _layer_norm(input: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    call, tensors = current.call, (input, weight, bias)
    is_small = not input.numel() or input.shape[:-1].numel() < MIN_NORM_ROWS
    reason = SMALL if is_small else why_not_compiled("layer_norm", tensors)
    reason = reason or why_not_normalized(shape)
    if not reason and {tuple(shape), *(t.shape for t in (weight, bias) if t is not None)} != {input.shape[-1:]}:
        return None  # torch explains what is wrong
    call.note("layer norm", not reason, reason or "layer norm op")
    if reason:
        return None
    plain, weight, bias = _plain(tensors)
    run = functools.partial(layer_norm.layer_norm, plain, weight, bias, eps)
    if not call.checker:
        return run()
    stock = functools.partial(layer_norm.reference_normalize, eps=eps)
    return checked(call, run, lambda *t: stock(*t)[0], tensors, torch.float64, 1)


def _plain(tensors: Sequence[Any]) -> list[Any]:
    return [tensor if tensor is None or is_plain(tensor) else as_plain_tensor(tensor) for tensor in tensors]
