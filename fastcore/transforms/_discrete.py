"""From logits to probabilities, label maps and masks."""

from __future__ import annotations

from collections.abc import Callable

import torch
from monai.config import NdarrayOrTensor

from fastcore._compat import post_transforms as stock
from fastcore._ops import channels
from fastcore._ops.volume import FLOATS
from fastcore.transforms._plain_image import as_plain_image, wrap_like


class Activations(stock.Activations):
    """MONAI's `Activations`: applies a sigmoid, a softmax over the channels, or a function of your own.

    Args:
        sigmoid: Whether to apply a sigmoid.
        softmax: Whether to apply a softmax.
        other: A function to apply last, such as `torch.tanh`.
        kwargs: `dim`, the softmax's axis, which is 0 by default.

    Example:
        >>> Activations(softmax=True)(torch.zeros(2, 3)).tolist()
        [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]]
    """

    _stock_class = stock.Activations

    def __call__(
        self,
        img: NdarrayOrTensor,
        sigmoid: bool | None = None,
        softmax: bool | None = None,
        other: Callable | None = None,
    ) -> NdarrayOrTensor:
        """Apply the activation.

        Args:
            img: Logits of shape (channel, ...).
            sigmoid: Whether to apply a sigmoid, even if the transform was made without.
            softmax: Likewise for the softmax.
            other: A function to apply in place of the transform's.

        Returns:
            A tensor with the shape, dtype and metadata of `img`.
        """
        is_sigmoid, is_softmax = bool(sigmoid or self.sigmoid), bool(softmax or self.softmax)
        is_usual = is_sigmoid != is_softmax and other is None and self.other is None and self.kwargs.get("dim", 0) == 0
        logits = as_plain_image(img) if is_usual else None
        if logits is None or logits.dtype not in FLOATS:
            return super().__call__(img, sigmoid, softmax, other)
        return wrap_like((channels.sigmoid if is_sigmoid else channels.softmax)(logits), img, logits.dtype)


class AsDiscrete(stock.AsDiscrete):
    """MONAI's `AsDiscrete`: takes the argmax, makes one-hot masks, applies a threshold and rounds, in that order.

    Args:
        argmax: Whether to replace the channels by the index of the largest.
        to_onehot: The number of classes, to make one mask for each.
        threshold: Values that reach it become 1, and the others 0.
        rounding: `"torchrounding"` to round.
        kwargs: `dim` (0) and `keepdim` (True) for the argmax and the masks, and the result's `dtype` (float32).

    Example:
        >>> logits = torch.tensor([[2.0, 0.0, 1.0], [1.0, 3.0, 1.0]])
        >>> AsDiscrete(argmax=True, to_onehot=2)(logits).tolist()
        [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """

    _stock_class = stock.AsDiscrete

    def __call__(
        self,
        img: NdarrayOrTensor,
        argmax: bool | None = None,
        to_onehot: int | None = None,
        threshold: float | None = None,
        rounding: str | None = None,
    ) -> NdarrayOrTensor:
        """Make the image discrete. An option that is not None replaces the transform's.

        Args:
            img: Scores of shape (channel, ...), or labels of shape (1, ...).
            argmax: Whether to take the argmax.
            to_onehot: The number of classes.
            threshold: The least value that becomes 1.
            rounding: `"torchrounding"` to round.

        Returns:
            A tensor with the metadata of `img`: (to_onehot, ...) if that is set, or else (1, ...) after an argmax.
        """
        takes_argmax = self.argmax if argmax is None else argmax
        classes = self.to_onehot if to_onehot is None else to_onehot
        level = self.threshold if threshold is None else threshold
        dtype = self.kwargs.get("dtype", torch.float32)
        only_thresholds = not takes_argmax and classes is None
        is_usual = (
            (isinstance(level, int | float) if only_thresholds else level is None)
            and (classes is None or (type(classes) is int and classes > 0))
            and (rounding, self.rounding) == (None, None)
            and (self.kwargs.get("dim", 0), self.kwargs.get("keepdim", True)) == (0, True)
            and isinstance(dtype, torch.dtype)
        )
        image = as_plain_image(img) if is_usual else None
        if image is None:
            return super().__call__(img, argmax, to_onehot, threshold, rounding)
        if takes_argmax:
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
