"""Takes predictions back to the grid of the file that their image was read from."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

from monai.transforms.post.dictionary import Invertd as StockInvertd

from fastcore._targets.monai.invert import INVERTD


class Invertd(StockInvertd):
    """MONAI's `Invertd`: undoes on a prediction the transforms that its image went through.

    Spacing, orientation, resizing, zooms, crops, pads, flips and quarter turns are undone together, in as few passes
    over the voxels as possible. Any other transform is undone by MONAI's code, in its place. Each option but
    `transform` and `allow_missing_keys` is one value, or one for each key.

    Args:
        keys: The keys of the predictions, each a MetaTensor of shape (channel, H, W[, D]).
        transform: The `Compose`, MONAI's or fastcore's, that the images went through.
        orig_keys: The keys of those images, whose `applied_operations` are undone. By default `keys`.
        meta_keys: As in MONAI, for metadata that is kept in dictionaries of its own.
        orig_meta_keys: Likewise.
        meta_key_postfix: Likewise.
        nearest_interp: Whether to resample by the nearest voxel, as labels need, in place of each transform's mode.
        to_tensor: Whether to convert a result that is a NumPy array to a tensor.
        device: Where to move the result.
        post_func: A function to apply to the result.
        allow_missing_keys: Whether to skip a key that the dictionary lacks.

    Example:
        >>> import torch
        >>> from monai.data import MetaTensor
        >>> from fastcore.transforms import Compose, Spacingd
        >>> preprocess = Compose([Spacingd("image", 2.0)])
        >>> item = preprocess({"image": MetaTensor(torch.rand(1, 9, 9, 9))})
        >>> item["pred"] = MetaTensor(torch.rand(3, 5, 5, 5))
        >>> tuple(Invertd("pred", preprocess, orig_keys="image")(item)["pred"].shape)
        (3, 9, 9, 9)
    """

    _stock_class = StockInvertd

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Undo the transforms.

        Args:
            data: One item, not a batch, with the predictions and their images.

        Returns:
            A copy of the dictionary, in which each prediction has the shape and the affine that its image first had.
        """
        return INVERTD(self, data)
