"""Unwraps the images that fastcore post-processes, tells them from those left to MONAI, and wraps the results."""

from __future__ import annotations

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.utils import convert_to_tensor
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.volume import READABLE


def as_plain_image(img: object) -> Tensor | None:
    """A (channel, ...) array or tensor as a plain tensor, in the same memory wherever MONAI's conversion keeps that.

    None for anything else, and where autograd, a compiler or a tracer needs to follow the transform.
    """
    if not isinstance(img, Tensor | np.ndarray) or torch.compiler.is_compiling():
        return None
    image = convert_to_tensor(img.as_tensor() if isinstance(img, MetaTensor) else img)
    if not isinstance(image, Tensor) or not is_plain_eager(image) or image.dtype not in READABLE:
        return None
    needs_gradient = image.requires_grad and torch.is_grad_enabled()
    return None if needs_gradient or image.dim() < 2 or not image.numel() else image


def wrap_like(result: Tensor, img: object, dtype: torch.dtype) -> Tensor:
    """The result in that dtype: a MetaTensor with a copy of the metadata of `img`, unless MONAI tracks none."""
    result = result.to(dtype, memory_format=torch.contiguous_format)
    if not get_track_meta():
        return result
    wrapped = MetaTensor(result)
    return wrapped.copy_meta_from(img) if isinstance(img, MetaTensor) else wrapped
