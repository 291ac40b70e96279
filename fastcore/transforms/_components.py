"""Cleans a segmentation by its connected components."""

from monai.transforms.post import array as stock

from fastcore._targets.monai.components import FILL_HOLES, KEEP_LARGEST, REMOVE_SMALL
from fastcore.transforms._drop_in import array_form


@array_form(KEEP_LARGEST)
class KeepLargestConnectedComponent(stock.KeepLargestConnectedComponent):
    """MONAI's `KeepLargestConnectedComponent`: sets all but each label's largest components to 0, in place.

    It takes a label map of shape (1, ...), or masks of shape (class, ...), in 2D or 3D.

    Args:
        applied_labels: The labels, or the channels of one-hot masks, to clean. By default, all but 0.
        is_onehot: Whether the image has a mask in each channel. By default, whether it has several channels.
        independent: Whether each label has its own components. If not, those of their union count.
        connectivity: Along how many axes a neighbour may differ. By default all, so corners connect.
        num_components: How many components to keep.

    Example:
        >>> import torch
        >>> KeepLargestConnectedComponent()(torch.tensor([[[1, 1, 0, 1, 2]]])).tolist()
        [[[1, 1, 0, 0, 2]]]
    """


@array_form(REMOVE_SMALL)
class RemoveSmallObjects(stock.RemoveSmallObjects):
    """MONAI's `RemoveSmallObjects`: sets small objects to 0, in a copy of the image.

    In masks, an object is a connected component. In a label map with values above 1 it is a whole label, connected
    or not, unless `independent_channels` is False.

    It takes a label map of shape (1, ...), or masks of shape (class, ...), in 2D or 3D.

    Args:
        min_size: Smaller objects are removed. As in MONAI, so are those of this size, unless scikit-image is older
            than 0.26.
        connectivity: Along how many axes a neighbour may differ. The channel axis counts as one.
        independent_channels: If False, an object is a connected component of all that is above 0.
        by_measure: Whether `min_size` is an area or volume in the units of the spacing, and not a number of voxels.
        pixdim: The spacing, for an image that is not a MetaTensor.

    Example:
        >>> import torch
        >>> RemoveSmallObjects(min_size=2)(torch.tensor([[[1, 1, 1, 0, 1]]])).tolist()
        [[[1, 1, 1, 0, 0]]]
    """


@array_form(FILL_HOLES)
class FillHoles(stock.FillHoles):
    """MONAI's `FillHoles`: gives a label to everything that it encloses, in place for contiguous CPU images.

    It takes a label map of shape (1, ...), or masks of shape (class, ...), in 2D or 3D.

    Args:
        applied_labels: The labels, or the channels of one-hot masks, whose holes to fill. By default, all but 0.
        connectivity: Along how many axes a step of a path out of a hole may go. By default all.

    Example:
        >>> import torch
        >>> FillHoles()(torch.tensor([[[1, 1, 1], [1, 0, 1], [1, 1, 1]]])).tolist()
        [[[1, 1, 1], [1, 1, 1], [1, 1, 1]]]
    """
