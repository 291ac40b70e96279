"""Prepares tensors for kernels, which read raw memory."""

from torch import Tensor


def is_unreadable(tensor: Tensor) -> bool:
    """Whether its memory is not simply its values, which DLPack does not show.

    `z.conj().imag` is negated lazily, one from `torch.frombuffer` may start in the middle of an element, and autograd
    hands out gradients of zeros that have no memory.
    """
    address = tensor.data_ptr()
    return tensor.is_neg() or (address % tensor.itemsize != 0 if address else tensor._is_zerotensor())


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its memory cannot be read as it lies."""
    return tensor.detach().clone() if is_unreadable(tensor) else tensor


def in_memory(tensor: Tensor) -> Tensor:
    """Kernels read memory, but autograd hands out zeros that have none, and `z.conj().imag` is negated lazily."""
    return tensor.clone() if tensor._is_zerotensor() or tensor.is_neg() else tensor
