"""The batches of images that the losses and warps of only the CPU take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from monai.data import MetaTensor
from torch import Tensor

from fastcore._targets.target import Unsupported
from fastcore._tree import as_plain_tensor


def plain_images(given: Any, dtypes: Sequence[torch.dtype] = (torch.float32,)) -> Tensor:
    """The batch without its metadata. Raises `Unsupported` for anything else."""
    if type(given) not in (Tensor, MetaTensor, torch.nn.Parameter):
        raise Unsupported("its input is not a plain tensor or a MetaTensor")
    images = as_plain_tensor(given)
    if not images.is_cpu or images.dtype not in dtypes or torch.is_autocast_enabled("cpu"):
        raise Unsupported("it is replaced only for float32 on the CPU")
    if images.dim() not in (4, 5) or not images.numel():
        raise Unsupported("its input is not a batch of 2D or 3D images")
    return images
