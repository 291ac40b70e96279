"""The dictionary forms of the post-processing transforms: MONAI's, with fastcore's array transform inside."""

from monai.transforms.post import dictionary as stock

from fastcore.transforms._components import FillHoles, KeepLargestConnectedComponent, RemoveSmallObjects
from fastcore.transforms._discrete import Activations, AsDiscrete
from fastcore.transforms._drop_in import dictionary_form


@dictionary_form(Activations)
class Activationsd(stock.Activationsd):
    """`Activations` for the images of a dictionary. Each option is one value, or one for each key.

    Args:
        keys: The keys of the logits, each of shape (channel, ...).
        sigmoid: Whether to apply a sigmoid.
        softmax: Whether to apply a softmax over the channels.
        other: A function to apply last.
        allow_missing_keys: Whether to skip a key that the dictionary lacks.
        kwargs: `dim`, the softmax's axis.

    Example:
        >>> import torch
        >>> Activationsd("pred", sigmoid=True)({"pred": torch.zeros(1, 2)})["pred"].tolist()
        [[0.5, 0.5]]
    """


@dictionary_form(AsDiscrete)
class AsDiscreted(stock.AsDiscreted):
    """`AsDiscrete` for the images of a dictionary. Each option is one value, or one for each key.

    Args:
        keys: The keys of the images: scores of shape (channel, ...), or labels of shape (1, ...).
        argmax: Whether to replace the channels by the index of the largest.
        to_onehot: The number of classes, to make one mask for each.
        threshold: Values that reach it become 1, and the others 0.
        rounding: `"torchrounding"` to round.
        allow_missing_keys: Whether to skip a key that the dictionary lacks.
        kwargs: `dim` and `keepdim` for the argmax and the masks, and the result's `dtype`.

    Example:
        >>> import torch
        >>> post = AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=2)
        >>> post({"pred": torch.tensor([[0.2], [0.8]]), "label": torch.tensor([[1]])})["pred"].tolist()
        [[0.0], [1.0]]
    """


@dictionary_form(KeepLargestConnectedComponent)
class KeepLargestConnectedComponentd(stock.KeepLargestConnectedComponentd):
    """`KeepLargestConnectedComponent` for the images of a dictionary.

    Args:
        keys: The keys of the label maps, of shape (1, ...), or of the masks, of shape (class, ...).
        applied_labels: The labels, or the channels of one-hot masks, to clean. By default, all but 0.
        is_onehot: Whether an image has a mask in each channel. By default, whether it has several channels.
        independent: Whether each label has its own components. If not, those of their union count.
        connectivity: Along how many axes a neighbour may differ. By default all.
        num_components: How many components to keep.
        allow_missing_keys: Whether to skip a key that the dictionary lacks.

    Example:
        >>> import torch
        >>> KeepLargestConnectedComponentd("pred")({"pred": torch.tensor([[[1, 1, 0, 1]]])})["pred"].tolist()
        [[[1, 1, 0, 0]]]
    """


@dictionary_form(RemoveSmallObjects)
class RemoveSmallObjectsd(stock.RemoveSmallObjectsd):
    """`RemoveSmallObjects` for the images of a dictionary.

    Args:
        keys: The keys of the label maps, of shape (1, ...), or of the masks, of shape (class, ...).
        min_size: Smaller objects are removed. So are those of this size, unless scikit-image is older than 0.26.
        connectivity: Along how many axes a neighbour may differ. The channel axis counts as one.
        independent_channels: If False, an object is a connected component of all that is above 0.
        by_measure: Whether `min_size` is an area or volume in the units of the spacing, and not a number of voxels.
        pixdim: The spacing, for an image that is not a MetaTensor.
        allow_missing_keys: Whether to skip a key that the dictionary lacks.

    Example:
        >>> import torch
        >>> RemoveSmallObjectsd("pred", min_size=2)({"pred": torch.tensor([[[1, 1, 1, 0, 1]]])})["pred"].tolist()
        [[[1, 1, 1, 0, 0]]]
    """


@dictionary_form(FillHoles)
class FillHolesd(stock.FillHolesd):
    """`FillHoles` for the images of a dictionary.

    Args:
        keys: The keys of the label maps, of shape (1, ...), or of the masks, of shape (class, ...).
        applied_labels: The labels, or the channels of one-hot masks, whose holes to fill. By default, all but 0.
        connectivity: Along how many axes a step of a path out of a hole may go. By default all.
        allow_missing_keys: Whether to skip a key that the dictionary lacks.

    Example:
        >>> import torch
        >>> ring = torch.tensor([[[1, 1, 1], [1, 0, 1], [1, 1, 1]]])
        >>> FillHolesd("pred")({"pred": ring})["pred"].tolist()
        [[[1, 1, 1], [1, 1, 1], [1, 1, 1]]]
    """
