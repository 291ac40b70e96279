"""A sample on its way through fused transforms."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from monai.data import MetaTensor
from torch import Tensor

from fastcore._tree import as_plain_tensor, map_leaves
from fastcore.data._augment.view import View
from fastcore.data._storage import Stored, unpack


class Sample:
    """A dict whose values may be views. Those under `borrowed` belong to the cache, or to a sibling too."""

    def __init__(self, values: dict[Any, Any], borrowed: Iterable[Any], backends: dict[Any, str]) -> None:
        self.values, self.borrowed, self.backends = values, set(borrowed), backends
        self.were_numpy: set[Any] = set()  # the keys that the current transform has made tensors

    def __contains__(self, key: Any) -> bool:
        return key in self.values

    def view(self, key: Any) -> View | None:
        """The value as a view that this sample may change, if it is an image on a device that can gather."""
        value = self.values.get(key)
        if type(value) is View:
            return value
        backend = isinstance(value, (Stored, Tensor)) and self.backends[value.device]
        view = View.of(value, backend) if backend else None
        if view:
            self.values[key] = view
        return view

    def indices(self, key: Any) -> Any:
        """Takes out an array of voxel indices, or a list of them, without a copy."""

        def readable(value: Any) -> Any:
            return (
                value.values.cpu().numpy()
                if isinstance(value, Stored)
                else np.asarray(as_plain_tensor(value).cpu())
                if isinstance(value, Tensor)
                else value
            )

        return map_leaves(readable, self.values.pop(key, None))

    def piece(self, keys: Iterable[Any], box: tuple[Sequence[int], Sequence[int]], notes: dict[str, Any]) -> Sample:
        """A new sample, with these keys cropped."""
        values = {key: value.copy() if type(value) is View else value for key, value in self.values.items()}
        for key in keys:
            values[key].crop(*box)
            if values[key].kind is MetaTensor:
                values[key].notes = values[key].notes | notes
        return Sample(values, values, self.backends)

    def made(self, keys: Iterable[Any] | None = None) -> dict[Any, Any]:
        """Its values as MONAI would have them, sharing nothing: all, or those of some keys."""
        for key in self.values.keys() if keys is None else self.values.keys() & keys:
            value = self.values[key]
            if isinstance(value, View):
                self.values[key] = value.made()
            elif key in self.borrowed:
                self.values[key] = unpack(value)
            self.borrowed.discard(key)
        return self.values
