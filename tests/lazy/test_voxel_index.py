import numpy as np
import pytest
import torch

from fastcore._lazy.voxel_index import VoxelIndex
from fastcore._ops.voxel_bits import scan


def index_of(mask, row=0):
    return VoxelIndex(*(rows[row] for rows in scan(torch.from_numpy(mask)[None], None, None)))


@pytest.mark.parametrize("size", [1, 13, 4096, 4099, 8192])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_an_index_and_its_complement_list_their_voxels_in_order(size, share):
    mask = np.random.default_rng(0).random(size) < share
    for found, expected in ((index_of(mask), mask), (index_of(mask, 1), ~mask)):
        assert [found[rank] for rank in range(len(found))] == np.flatnonzero(expected).tolist()
