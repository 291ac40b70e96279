import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.transforms.utils import map_binary_to_indices, map_classes_to_indices

from fastcore._ops.voxel_bits import BLOCK, scan
from tests.faults.case import FaultCase


def scanned(label):
    return [torch.from_numpy(rows) for classes in (None, 3) for rows in scan(label, classes, label[0] > 0)]


FAULT_CASE = FaultCase(lambda length: [torch.randint(3, (1, 32, length)).float()], scanned, large=2000)


@pytest.mark.records_all
@given(
    dtype=st.sampled_from(
        [torch.float32, torch.float64, torch.bool, torch.int8, torch.int16, torch.int32, torch.int64]
    ),
    channels=st.sampled_from([1, 1, 2, 4]),
    length=st.sampled_from([1, 9, 32, 2048, 2085, 20001]),
    run=st.sampled_from([1, 200]),
    by_class=st.booleans(),
    masked=st.booleans(),
    seed=st.integers(0, 99),
)
def test_the_voxels_are_monais(backend, dtype, channels, length, run, by_class, masked, seed):
    rng = np.random.default_rng(seed)
    odd = [-0.0, 0.5, np.nan, np.inf, 1e-60, 1 + 1e-12] if dtype.is_floating_point else []
    values = rng.choice([0, 0, 0, 0, 1, 1, 2, 3, 4, -1, *odd], (channels, -(-2 * length // run))).repeat(run, 1)
    label = torch.tensor(values[:, : 2 * length]).to(dtype).reshape(channels, 2, length).transpose(1, 2)
    image = torch.tensor(rng.random((1, length, 2))) if masked else None
    classes = (channels if channels > 1 else 4) if by_class else None
    expected = (
        map_classes_to_indices(label, classes, image, 0.3) if by_class else map_binary_to_indices(label, image, 0.3)
    )
    allowed = (image[0] > 0.3).to(backend.device) if masked else None
    bits, before = scan(label.to(backend.device), classes, allowed)
    assert backend.ran() == ["scan"]
    for row, counts, indices in zip(bits, before, expected, strict=True):
        assert np.array_equal(np.unpackbits(row).nonzero()[0], indices)
        assert np.array_equal(counts, np.searchsorted(indices, np.arange(len(counts)) * BLOCK))
