"""What fastcore/_compat/numpy_pickles.py assumes of the way NumPy pickles its values."""

import io

import numpy as np
import pytest
import torch

from fastcore._compat.numpy_pickles import NUMPY_SAFE_GLOBALS


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals(NUMPY_SAFE_GLOBALS):
        return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "value",
    [np.float32(0.5), np.int64(3), np.arange(6, dtype=">i2"), np.asfortranarray(np.arange(6.0).reshape(2, 3))],
    ids=["float", "int", "big-endian", "Fortran order"],
)
def test_numbers_and_arrays_name_only_the_replaced_constructors(value):
    assert np.array_equal(reloaded(value), value)


def test_an_array_of_objects_is_refused():
    with pytest.raises(ValueError, match="NumPy array of object"):
        reloaded(np.array([None]))
