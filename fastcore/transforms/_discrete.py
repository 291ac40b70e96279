"""From logits to probabilities, label maps and masks."""

from monai.transforms.post import array as stock

from fastcore._targets.monai.discrete import ACTIVATIONS, AS_DISCRETE
from fastcore.transforms._drop_in import array_form


@array_form(ACTIVATIONS)
class Activations(stock.Activations):
    """MONAI's `Activations`: applies a sigmoid, a softmax over the channels, or a function of your own.

    It takes logits of shape (channel, ...), and keeps their shape, dtype and metadata.

    Args:
        sigmoid: Whether to apply a sigmoid.
        softmax: Whether to apply a softmax.
        other: A function to apply last, such as `torch.tanh`.
        kwargs: `dim`, the softmax's axis, which is 0 by default.

    Example:
        >>> import torch
        >>> Activations(softmax=True)(torch.zeros(2, 3)).tolist()
        [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5]]
    """


@array_form(AS_DISCRETE)
class AsDiscrete(stock.AsDiscrete):
    """MONAI's `AsDiscrete`: takes the argmax, makes one-hot masks, applies a threshold and rounds, in that order.

    It takes scores of shape (channel, ...), or labels of shape (1, ...). A call's options replace the transform's.

    Args:
        argmax: Whether to replace the channels by the index of the largest.
        to_onehot: The number of classes, to make one mask for each.
        threshold: Values that reach it become 1, and the others 0.
        rounding: `"torchrounding"` to round.
        kwargs: `dim` (0) and `keepdim` (True) for the argmax and the masks, and the result's `dtype` (float32).

    Example:
        >>> import torch
        >>> logits = torch.tensor([[2.0, 0.0, 1.0], [1.0, 3.0, 1.0]])
        >>> AsDiscrete(argmax=True, to_onehot=2)(logits).tolist()
        [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """
