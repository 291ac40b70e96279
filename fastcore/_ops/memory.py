"""Prepares tensors for kernels, which read raw memory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager
from fastcore._compat.zero_tensors import is_zero_tensor
from fastcore._tree import as_plain_tensor


def is_unreadable(tensor: Tensor) -> bool:
    """Whether C++ would misread the tensor's memory, for a reason that DLPack does not show.

    There are three: `z.conj().imag` is negated lazily, a tensor from `torch.frombuffer` may be misaligned, and autograd
    can pass a gradient of zeros that has no memory.
    """
    address = tensor.data_ptr()
    return tensor.is_neg() or (address % tensor.itemsize != 0 if address else is_zero_tensor(tensor))


def readable(tensor: Tensor) -> Tensor:
    """For C++ kernels: the tensor itself, or a copy of it if `is_unreadable`."""
    return tensor.detach().clone() if is_unreadable(tensor) else tensor


def dense(tensor: Tensor) -> Tensor:
    """`readable`, and in C order."""
    return readable(tensor).contiguous()


def in_memory(tensor: Tensor) -> Tensor:
    """For GPU kernels: the tensor itself, or a copy if it is lazily negated or is a zero gradient without memory."""
    return tensor.clone() if is_zero_tensor(tensor) or tensor.is_neg() else tensor


def kernel_gradient(upstream: Tensor) -> Tensor | None:
    """In a backward pass: the gradient as a plain tensor, or None if only torch's ops may take it.

    That is so under `create_graph`, since autograd must differentiate them again, and for batched gradients.
    """
    if type(upstream).__torch_dispatch__ is Tensor.__torch_dispatch__:  # a MetaTensor's memory is ordinary
        upstream = as_plain_tensor(upstream)
    return upstream if not torch.is_grad_enabled() and is_plain_eager(upstream) else None


def recomputed_gradients(
    definition: Callable[..., Tensor], inputs: Sequence[Tensor], needed: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    """In a backward pass that a kernel cannot take: each needed gradient, from the op's definition in torch's ops."""
    with torch.enable_grad():
        aliases = [tensor.view_as(tensor) for tensor in inputs]  # so that the inner pass stops short of the inputs
        output = definition(*aliases)
    wanted = [alias for alias, is_needed in zip(aliases, needed, strict=True) if is_needed]
    found = iter(torch.autograd.grad(output, wanted, upstream, create_graph=torch.is_grad_enabled()))
    return [next(found) if is_needed else None for is_needed in needed]
