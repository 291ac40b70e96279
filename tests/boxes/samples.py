import numpy as np
import pytest
import torch

from fastcore._targets.monai.boxes import HAS_TORCHS_GRADIENT_AT_TIES

needs_older_clamp = pytest.mark.skipif(not HAS_TORCHS_GRADIENT_AT_TIES, reason="torch 2.14 differs at ties")


def corners(*shape, axes=2, dtype=torch.float32, extent=100, side=30):
    low = torch.rand(*shape, axes, dtype=torch.float64) * extent
    return torch.cat([low, low + torch.rand_like(low) * side + 1], -1).to(dtype)


def layouts(boxes):
    """The same (N, K) boxes, lying in memory in other ways."""
    width = boxes.shape[1]
    shifted = torch.frombuffer(bytearray(boxes.nbytes + 1), dtype=boxes.dtype, offset=1).view(boxes.shape)
    shifted.numpy()[:] = boxes.numpy()
    return {
        "transposed": boxes.T.contiguous().T,
        "leading columns": torch.cat([boxes, boxes], 1)[:, :width],
        "every other row": boxes.repeat_interleave(2, 0)[::2],
        "misaligned": shifted,
    }


def array_layouts(boxes):
    frozen, records = boxes.copy(), np.zeros(len(boxes), [("tag", "u1"), ("box", boxes.dtype, boxes.shape[1])])
    frozen.flags.writeable, records["box"] = False, boxes
    return {
        "read-only": frozen,
        "Fortran": np.asfortranarray(boxes),
        "reversed": boxes[::-1, ::-1].copy()[::-1, ::-1],
        "big-endian": boxes.astype(boxes.dtype.newbyteorder(">")),
        "a field of records": records["box"],
        "list": boxes.tolist(),
    }
