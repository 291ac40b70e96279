import numpy as np
import pytest

from fastcore._lazy.voxel_index import VoxelIndex


@pytest.mark.parametrize("size", [1, 13, 4096, 4099, 8192])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_an_index_and_its_complement_list_their_voxels_in_order(size, share):
    mask = np.random.default_rng(0).random(size) < share
    index = VoxelIndex(mask)
    for found, expected in ((index, mask), (index.complement(size), ~mask)):
        assert [found[rank] for rank in range(len(found))] == np.flatnonzero(expected).tolist()
