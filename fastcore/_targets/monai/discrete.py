"""MONAI's `Activations` and `AsDiscrete`: from logits to probabilities, label maps and masks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._ops import channels
from fastcore._ops.select import select_if_compiled
from fastcore._ops.volume import FLOATS
from fastcore._targets.monai.postprocessor import Postprocessor, as_plain_image, wrap_like
from fastcore._targets.target import Reporter, Unsupported


class _Activations(Postprocessor):
    def run(
        self, reporter: Reporter, owner: Any, /, img: Any, sigmoid: Any = None, softmax: Any = None, other: Any = None
    ) -> Tensor:
        is_sigmoid, is_softmax = bool(sigmoid or owner.sigmoid), bool(softmax or owner.softmax)
        if is_sigmoid == is_softmax or other is not None or owner.other is not None or owner.kwargs.get("dim", 0) != 0:
            raise Unsupported("it sets other or dim, or not just one of sigmoid and softmax")
        logits = _image_for_kernel(img)
        if logits.dtype not in FLOATS:
            raise Unsupported(f"its input is {logits.dtype}")
        return wrap_like((channels.sigmoid if is_sigmoid else channels.softmax)(logits), img, logits.dtype)


class _AsDiscrete(Postprocessor):
    def run(
        self,
        reporter: Reporter,
        owner: Any,
        /,
        img: Any,
        argmax: Any = None,
        to_onehot: Any = None,
        threshold: Any = None,
        rounding: Any = None,
    ) -> Tensor:
        takes_argmax = owner.argmax if argmax is None else argmax
        classes = owner.to_onehot if to_onehot is None else to_onehot
        level = owner.threshold if threshold is None else threshold
        dtype = owner.kwargs.get("dtype", torch.float32)
        layout = owner.kwargs.get("dim", 0), owner.kwargs.get("keepdim", True)
        if (rounding, owner.rounding) != (None, None) or layout != (0, True):
            raise Unsupported("it sets rounding, dim or keepdim")
        if not (level is None if takes_argmax or classes is not None else isinstance(level, int | float)):
            raise Unsupported("its threshold is not a number, or follows another step")
        if not (classes is None or (type(classes) is int and classes > 0)) or not isinstance(dtype, torch.dtype):
            raise Unsupported("to_onehot is not a number of classes, or its dtype is not torch's")
        image = _image_for_kernel(img)
        if takes_argmax:
            if classes is None and image.dtype not in channels.EXACT_IN_FLOAT32:
                raise Unsupported(f"its input is {image.dtype}")
            image = channels.argmax(image, dtype if classes is None else None)
        if classes is not None:
            if len(image) != 1:
                raise AssertionError(  # MONAI's type
                    f"to_onehot={classes} needs labels with one channel, of shape (1, ...); got {tuple(image.shape)}. "
                    "For logits add argmax=True, and split a batch with decollate_batch"
                )
            image = channels.one_hot(image, classes, dtype)
        if level is not None:
            image = channels.threshold(image, level, dtype)
        return wrap_like(image, img, dtype)


def _image_for_kernel(img: Any) -> Tensor:
    image = as_plain_image(img)
    if not select_if_compiled("channels", image.device):
        raise Unsupported(f"there is no compiled kernel for {image.device.type} tensors")
    return image


ACTIVATIONS, AS_DISCRETE = _Activations("Activations"), _AsDiscrete("AsDiscrete")
