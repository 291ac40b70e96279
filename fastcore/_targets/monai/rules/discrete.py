"""From logits to probabilities, labels and masks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from monai import transforms as T

from fastcore._lazy.executor import read_values
from fastcore._lazy.image import LazyImage
from fastcore._ops import channels
from fastcore._ops.gather.spec import CLAMP, KEEP_ABOVE, KEEP_BELOW, OUTPUTS, WIDE, Instruction
from fastcore._ops.volume import FLOATS
from fastcore._targets.monai.rules.forms import array_form, with_options
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.sample import Sample


def _unsupported_kwargs(transform: Any) -> str | None:
    kwargs = array_form(transform).kwargs
    if (kwargs.get("dim", 0), kwargs.get("keepdim", True)) != (0, True):
        return "it sets dim or keepdim"
    return None if kwargs.get("dtype", torch.float32) in OUTPUTS else "its dtype is not one of torch's ordinary ones"


@rule(T.Activations, T.Activationsd, unsupported_options=_unsupported_kwargs)
def activations(transform: Any, images: Images, sample: Sample) -> None:
    converter = array_form(transform)
    for image, sigmoid, softmax, other in with_options(transform, images, converter, "sigmoid", "softmax", "other"):
        sigmoid, softmax, dtype = sigmoid or converter.sigmoid, softmax or converter.softmax, image.dtype
        if other is not None or (sigmoid and softmax):
            raise UnsupportedSample("it applies a function of your own, or two activations")
        if sigmoid or softmax:
            logits = read_values(image)
            activate = channels.sigmoid if sigmoid else channels.softmax
            image.replace_values(activate(logits if logits.dtype in FLOATS else logits.float()))
        image.cast(torch.float32)
        image.cast(dtype)


@rule(T.AsDiscrete, T.AsDiscreted, unsupported_options=_unsupported_kwargs)
def as_discrete(transform: Any, images: Images, sample: Sample) -> None:
    converter, names = array_form(transform), ("argmax", "to_onehot", "threshold", "rounding")
    for image, *options in with_options(transform, images, converter, *names):
        _discretize(image, converter.kwargs.get("dtype", torch.float32), *options)


def _discretize(image: LazyImage, dtype: torch.dtype, *options: Any) -> None:
    argmax, classes, level, rounding = options
    if classes is not None and (type(classes) is not int or classes < 1 or not (argmax or image.channels == 1)):
        raise UnsupportedSample("to_onehot needs a number of classes, and labels with one channel")
    if level is not None and (not isinstance(level, int | float) or not math.isfinite(level)):
        raise UnsupportedSample("its threshold is not a finite number")
    if rounding is not None and (rounding != "torchrounding" or level is not None):
        raise UnsupportedSample("its rounding is not torch's, or follows a threshold")
    if argmax:
        _argmax(image, dtype if (classes, level) == (None, None) else torch.int64)
    if classes is not None:
        image.replace_values(channels.one_hot(read_values(image), classes, dtype))
    if level is not None:
        _threshold(image, level, dtype)
    if rounding is not None:
        image.replace_values(read_values(image).to(image.dtype).round())
    image.cast(dtype)


def _argmax(image: LazyImage, dtype: torch.dtype) -> None:
    if image.dtype == torch.bool:
        raise UnsupportedSample("torch has no argmax of booleans")
    if image.is_identity or image.dtype in WIDE:  # the gather compares channels in float32
        image.replace_values(channels.argmax(read_values(image), None if dtype == torch.int64 else dtype))
        image.cast(dtype)
    else:
        image.argmax(dtype)


def _threshold(image: LazyImage, level: float, dtype: torch.dtype) -> None:
    if image.is_identity or image.dtype != torch.float32 or abs(level) > 1e38:
        image.replace_values(channels.threshold(read_values(image).to(image.dtype), level, dtype))
        return
    # What is too low, or NaN, becomes -inf. The rest becomes 1, and then -inf becomes 0.
    too_low = float(np.nextafter(np.float32(level), np.float32(-np.inf)))
    below, reached = Instruction(KEEP_ABOVE, too_low, -math.inf), Instruction(KEEP_BELOW, too_low, 1.0)
    image.apply(below, reached, Instruction(CLAMP, 0.0))
