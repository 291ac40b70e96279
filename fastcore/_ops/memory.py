"""Prepares tensors for kernels, which read raw memory."""

from torch import Tensor

from fastcore._compat.zero_tensors import is_zero_tensor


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


def in_memory(tensor: Tensor) -> Tensor:
    """For GPU kernels: the tensor itself, or a copy if it is lazily negated or is a zero gradient without memory."""
    return tensor.clone() if is_zero_tensor(tensor) or tensor.is_neg() else tensor
