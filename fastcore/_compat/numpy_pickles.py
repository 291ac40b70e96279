"""Replacements for the private constructors that NumPy's pickles name, so that `torch.load` can read its values safely.

Allowing NumPy's own constructors would let a file build arrays of pointers. These build only numbers and strings.
"""

from __future__ import annotations

from typing import Any

import numpy as np


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufcU":
            raise ValueError(f"it holds a NumPy array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    def __new__(cls, *_: Any) -> _Array:
        return super().__new__(cls, (0,))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, shape, dtype, fortran, data = state
        super().__setstate__((version, shape, _numpy_dtype(dtype), fortran, data))


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    if not isinstance(dtype, _Dtype):
        raise ValueError(f"it holds a {type(dtype).__name__} in place of a NumPy dtype")
    return dtype.dtype


def _scalar(dtype: Any, data: bytes) -> Any:
    return np.frombuffer(data, _numpy_dtype(dtype))[0].item()


# For `torch.serialization.safe_globals`: each replacement, and the name in a pickle that it stands for.
NUMPY_SAFE_GLOBALS: list[Any] = [
    (_Dtype, "numpy.dtype"),
    (_Array, "numpy.ndarray"),
    *((_Array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
