"""What the targets in batchgeneratorsv2's transforms share.

A transform draws its parameters in one method, and applies them in another. Only the latter is replaced, so the random
numbers are stock's. Those that write in place do so here too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._targets.target import Target, Unsupported

TRANSFORMS = "batchgeneratorsv2.transforms"


class Step(Target):
    """The method in which a transform applies what it has drawn."""

    part = "transforms"
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)

    def check(self, image: Any, dtypes: tuple[torch.dtype, ...] = ()) -> None:
        """Raise Unsupported unless it is a plain channel-first 2-D or 3-D tensor on the CPU."""
        if type(image) is not Tensor:
            raise Unsupported(f"it was given a {type(image).__name__}")
        if not image.is_cpu or image.requires_grad:
            raise Unsupported("a tensor that needs a gradient" if image.is_cpu else f"a tensor on {image.device.type}")
        if image.dtype not in (dtypes or self.dtypes):
            raise Unsupported(f"a tensor of {image.dtype}")
        if image.dim() not in (3, 4) or not image.numel():
            raise Unsupported("a tensor that is not a 2-D or 3-D image")
