"""What the targets of MONAI's post-processing transforms share. Their dictionary forms call the array forms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.utils import convert_to_tensor
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager, never_compile
from fastcore._ops.volume import READABLE
from fastcore._targets.target import Target, Unsupported

_SMALL = 4096  # values. Below that, all that fastcore saves is the making of a MetaTensor


class Postprocessor(Target):
    part = "postprocessing"

    def __init__(self, name: str) -> None:
        super().__init__(f"monai.transforms.post.array:{name}.__call__")

    def name(self, transform: Any, /, img: Any = None, *args: Any, **kwargs: Any) -> str | None:
        """None for a classifier's scores and other small input, on which even counting the call would show."""
        return None if _is_small(getattr(img, "shape", ())) else type(transform).__name__

    def hook(self, call: Callable[..., Any]) -> Any:
        original = self.original

        def sieve(*args: Any, **kwargs: Any) -> Any:
            """On a small plain tensor, even the way to `name` would show."""
            is_small = len(args) > 1 and type(args[1]) is Tensor and _is_small(args[1].shape)
            return (original if is_small else call)(*args, **kwargs)

        never_compile(sieve)
        return SimpleNamespace(call=sieve)


def _is_small(shape: Sequence[int]) -> bool:
    return len(shape) < 2 or (not get_track_meta() and math.prod(shape) < _SMALL)


def as_plain_image(img: object) -> Tensor:
    """A (channel, ...) array or tensor as a plain tensor, in the same memory wherever MONAI's conversion keeps that."""
    if not isinstance(img, Tensor | np.ndarray):
        raise Unsupported("its input is not an array")
    image = convert_to_tensor(img.as_tensor() if isinstance(img, MetaTensor) else img)
    if not isinstance(image, Tensor) or image.dtype not in READABLE or image.dim() < 2 or not image.numel():
        raise Unsupported(f"its input is empty, has no spatial axis, or is {img.dtype}")
    if not is_plain_eager(image) or (image.requires_grad and torch.is_grad_enabled()):
        raise Unsupported("its input needs a gradient, is being traced, or is a subclass of Tensor")
    return image


def wrap_like(result: Tensor, img: object, dtype: torch.dtype) -> Tensor:
    """The result in that dtype: a MetaTensor with a copy of the metadata of `img`, unless MONAI tracks none."""
    result = result.to(dtype, memory_format=torch.contiguous_format)
    if not get_track_meta():
        return result
    wrapped = MetaTensor(result)
    return wrapped.copy_meta_from(img) if isinstance(img, MetaTensor) else wrapped
