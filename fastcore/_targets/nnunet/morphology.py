"""The random dilations, erosions, openings and closings of a cascade's masks. Stock convolves them through an FFT."""

from __future__ import annotations

import pkgutil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._targets.nnunet.augmentation import TRANSFORMS, Step
from fastcore._targets.target import Reporter, Unsupported

_MODULE = f"{TRANSFORMS}.nnunet.random_binary_operator"
_OPERATORS = [f"{_MODULE}:binary_{name}_torch" for name in ("dilation", "erosion", "opening", "closing")]


class Dilation(Step):
    """The other three operators call it."""

    def run(self, reporter: Reporter, /, input_tensor: Tensor, structure_element: Tensor) -> Tensor:
        for each in (input_tensor, structure_element):
            self.check(each[None], (torch.bool,))
        if input_tensor.dim() != structure_element.dim():
            raise Unsupported("a mask and a footprint with different numbers of axes")
        return torch.from_numpy(_dilated(input_tensor.numpy(), structure_element.numpy()))


def _dilated(mask: np.ndarray, footprint: np.ndarray) -> np.ndarray:
    """On eight voxels a byte. The mask is dilated along its rows once for each different row of the footprint."""
    padded, length = np.pad(mask, [((side - 1) // 2, side // 2) for side in footprint.shape]), mask.shape[-1]
    shifted = np.stack([np.packbits(padded[..., start : start + length], -1) for start in range(footprint.shape[-1])])
    result, along_rows = np.zeros((*mask.shape[:-1], shifted.shape[-1]), np.uint8), {}
    for place in np.argwhere(footprint.any(-1)):
        row = footprint[tuple(place)]
        if (key := row.tobytes()) not in along_rows:
            along_rows[key] = np.bitwise_or.reduce(shifted[row])
        result |= along_rows[key][tuple(map(slice, place, place + mask.shape[:-1]))]
    return np.unpackbits(result, -1, length).view(bool)


class RandomOperator(Step):
    """Lists the voxels that a mask has gained once, and not again for each of the masks that lose them."""

    is_repeatable = False

    def run(self, reporter: Reporter, transform: Any, /, img: Tensor, **params: Any) -> Tensor:
        from skimage.morphology import ball, disk  # which batchgeneratorsv2 has imported

        self.check(img)
        if not set(params["operators"]) <= set(map(pkgutil.resolve_name, _OPERATORS)):
            raise Unsupported("an operator of the program's own")
        values, make_footprint = img.numpy(), ball if img.dim() == 4 else disk
        drawn = zip(params["apply_to_channels"], params["operators"], params["strel_size"], strict=True)
        for index, operator, radius in drawn:
            before = values[index] != 0
            after = operator(torch.from_numpy(before), torch.from_numpy(make_footprint(radius, dtype=bool))).numpy()
            gained = np.unravel_index(np.flatnonzero(after > before), before.shape)
            for other in transform.channel_idx:
                values[other][gained] = 0
            values[index] = after
        return img


DILATION = Dilation(_OPERATORS[0])
RANDOM_OPERATOR = RandomOperator(f"{_MODULE}:ApplyRandomBinaryOperatorTransform._apply_to_image", *_OPERATORS[1:])
