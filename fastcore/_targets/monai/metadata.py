"""What a lazy image has beside its voxels: its Python type and, for a MetaTensor, the affine and the records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys, TraceKeys
from torch import Tensor

from fastcore._compat import releases
from fastcore._compat.meta_tensor import APPLIED_OPERATIONS, META, default_attributes
from fastcore._compat.transforms import has_fired
from fastcore._tree import copied, map_leaves

# Looking up a member of an enum is slow.
AFFINE = MetaKeys.AFFINE
_CLASS, _ID, _TRACING, _FIRED = TraceKeys.CLASS_NAME, TraceKeys.ID, TraceKeys.TRACING, TraceKeys.DO_TRANSFORM
_SIZE, _LAZY, _EXTRA = TraceKeys.ORIG_SIZE, TraceKeys.LAZY, TraceKeys.EXTRA_INFO

_TRANSLATE, _FLIP, _MATRIX = range(3)
_IDENTITY = {size: np.eye(size).tolist() for size in (3, 4)}


class Metadata:
    """Changes to a MetaTensor's attributes. For any other type, the methods that change them do nothing.

    Fields are replaced and never changed in place, so that a shallow copy is independent.
    """

    updates: dict[Any, Any] = {}  # noqa: RUF012  (entries to add to `meta`)
    index_maps: tuple[tuple[int, Any], ...] = ()  # each from new voxel indices to old, to multiply into the affine
    records: tuple[Any, ...] = ()  # to add to `applied_operations`: dicts, or functions that make them

    def __init__(self, kind: type, attributes: dict[str, Any], is_borrowed: bool) -> None:
        self.kind = kind  # ndarray, Tensor or MetaTensor
        self.is_tracked = kind is MetaTensor
        self.attributes = attributes  # as they were before these changes
        self.is_borrowed = is_borrowed  # a cache holds the attributes too, so the result gets a deep copy

    @classmethod
    def default(cls, tracked: bool, ndim: int) -> Metadata:
        """That of a new MetaTensor with `ndim` axes, or of a plain tensor."""
        return cls(MetaTensor, default_attributes(ndim), True) if tracked else cls(Tensor, {}, False)

    def copy(self) -> Metadata:
        twin = Metadata.__new__(Metadata)
        twin.__dict__ = self.__dict__.copy()
        return twin

    def private_copy(self) -> Metadata:
        """A copy whose result shares nothing with this one's. Inverting a transform takes entries out of its record."""
        twin = self.copy()
        twin.is_borrowed, twin.records = True, map_leaves(copied, self.records)
        return twin

    def update(self, entries: dict[Any, Any]) -> None:
        """Set entries of `meta`."""
        if self.is_tracked:
            self.updates = self.updates | entries

    def entry(self, key: Any, default: Any = None) -> Any:
        """An entry of `meta`, other than the affine and `pixdim`."""
        return self.updates[key] if key in self.updates else self.attributes.get(META, {}).get(key, default)

    def replace(self, meta: dict[Any, Any], applied_operations: list[Any]) -> None:
        """Take over another MetaTensor's `meta` and records. The result gets copies of them."""
        self.attributes = self.attributes | {META: meta, APPLIED_OPERATIONS: applied_operations}
        self.updates, self.index_maps, self.records, self.is_borrowed = {}, (), (), True

    def set_affine(self, affine: Tensor) -> None:
        if self.is_tracked:
            self.updates = self.updates | {AFFINE: affine}
            self.index_maps = ((_TRANSLATE, ()),)  # it moves nothing, but has `pixdim` follow the affine

    def translate(self, starts: Sequence[int]) -> None:
        """The new voxel 0 is the old voxel `starts`."""
        if self.is_tracked:
            self.index_maps += ((_TRANSLATE, starts),)

    def flip(self, axis: int, length: int) -> None:
        if self.is_tracked:
            self.index_maps += ((_FLIP, (axis, length)),)

    def multiply_affine(self, matrix: np.ndarray) -> None:
        """`matrix` maps new voxel indices to old ones, in homogeneous coordinates."""
        if self.is_tracked:
            self.index_maps += ((_MATRIX, matrix),)

    def affine(self) -> Tensor:
        """The affine so far, rounded as MONAI rounds it: where nearest sampling meets a tie, its last bit decides."""
        if not self.index_maps:
            return self.first_affine()
        affine = self.first_affine().numpy()
        for index_map in self.index_maps:
            matrix = combined_matrix((index_map,), len(affine))
            # NumPy and torch round a product differently, so each is used where MONAI uses it.
            if index_map[0] == _FLIP:
                affine = torch.from_numpy(affine.astype(np.float64)).mm(torch.from_numpy(matrix)).numpy()
            else:
                affine = affine @ matrix
        return torch.from_numpy(affine)

    def first_affine(self) -> Tensor:
        """The affine before `index_maps`."""
        affine = self.updates.get(AFFINE)
        if affine is None:
            affine = self.attributes.get(META, {}).get(AFFINE)
        return MetaTensor.get_default_affine() if affine is None else affine

    def push_record(self, transform: Any, size: Any, extra_info: Any = None, name: str | None = None) -> None:
        """Add the entry of `applied_operations` that `transform` writes. `size` is the spatial shape before it.

        `name` is the class of the temporary transform to which MONAI's `transform` hands the work, if it does.
        """
        if self.is_tracked:
            record = {
                _CLASS: name or type(transform).__name__,
                _ID: id(transform),
                _TRACING: True,
                _FIRED: True if name else has_fired(transform),
                _SIZE: size,
                _LAZY: False,
            }
            if extra_info is not None:
                record[_EXTRA] = extra_info
            self.records += (record,)

    def clear_records(self) -> None:
        if self.is_tracked:
            self.attributes, self.records = self.attributes | {APPLIED_OPERATIONS: []}, ()

    def defer_record(self, transform: Any, size: Any, find_extra_info: Callable[[], Any]) -> None:
        """As `push_record`, for one that depends on the voxels. It is made when it is read, so copies lose nothing."""
        if self.is_tracked:
            self.push_record(transform, size)
            record = self.records[-1]
            self.records = (*self.records[:-1], lambda: record | {_EXTRA: find_extra_info()})

    def pop_record(self) -> dict[Any, Any]:
        """Take back the last record that a rule has pushed."""
        record, self.records = self.records[-1], self.records[:-1]
        return record

    def pop_applied_operation(self) -> dict[Any, Any] | None:
        """Remove the last of the records that the image came with, if there is one. It is for reading only."""
        earlier = self.attributes[APPLIED_OPERATIONS]
        self.attributes = self.attributes | {APPLIED_OPERATIONS: earlier[:-1]}
        return earlier[-1] if earlier else None

    def wrap_record(self, transform: Any, size: Any) -> None:
        """As `push_transform(replace=True)`: if `transform` fired, its record replaces the last and holds that one."""
        if self.is_tracked:
            inner = self.pop_record() if has_fired(transform) else {}
            self.push_record(transform, inner.get(_SIZE, size), inner)

    def applied_operations(self) -> list[Any]:
        """A new list of all the records."""
        earlier = self.attributes[APPLIED_OPERATIONS]
        later = [each() if callable(each) else each for each in self.records]
        return [*(map_leaves(copied, earlier) if earlier and self.is_borrowed else earlier), *later]

    def final_attributes(self) -> dict[str, Any]:
        """The attributes of the tensor that MONAI would return."""
        if not self.is_tracked:
            return map_leaves(copied, self.attributes)
        attributes = {name: value for name, value in self.attributes.items() if name != APPLIED_OPERATIONS}
        attributes[META] = attributes[META] | self.updates | ({AFFINE: None} if self.index_maps else {})
        if self.is_borrowed:
            attributes = map_leaves(copied, attributes)
        else:
            attributes |= {name: value.copy() for name, value in attributes.items() if type(value) is list}
        attributes[APPLIED_OPERATIONS] = self.applied_operations()
        if self.index_maps:
            meta = attributes[META]
            meta[AFFINE] = self.affine()
            if "pixdim" in meta and releases.UPDATES_PIXDIM:
                meta["pixdim"] = updated_pixdim(meta["pixdim"], meta[AFFINE].numpy())
        return attributes


def updated_pixdim(pixdim: Any, affine: np.ndarray) -> Any:
    """A copy of a NIfTI header's `pixdim`, with the affine's spacing written in as MONAI writes it."""
    pixdim, spacing = copied(pixdim), np.sqrt(np.add.reduce(np.square(affine[:3, :3])))
    spacing[spacing == 0] = 1
    pixdim[1:4] = torch.from_numpy(spacing) if isinstance(pixdim, Tensor) else spacing
    return pixdim


def combined_matrix(index_maps: Sequence[tuple[int, Any]], size: int) -> np.ndarray:
    """The product of the index maps, as a matrix with `size` rows."""
    if len(index_maps) == 1 and index_maps[0][0] == _MATRIX:
        return _resized(index_maps[0][1], size)
    # At this size, Python's lists are several times faster than NumPy.
    columns = _IDENTITY[size].copy()
    for kind, argument in index_maps:
        if kind == _TRANSLATE:
            for start, column in zip(argument, columns, strict=False):
                columns[-1] = [total + start * part for total, part in zip(columns[-1], column, strict=True)]
        elif kind == _FLIP:
            axis, length = argument
            columns[-1] = [total + (length - 1) * part for total, part in zip(columns[-1], columns[axis], strict=True)]
            columns[axis] = [-part for part in columns[axis]]
        else:
            columns = (_resized(argument, size).T @ columns).tolist()
    return np.array(list(zip(*columns, strict=True)))


def _resized(matrix: np.ndarray, size: int) -> np.ndarray:
    """With axes dropped or added, as `to_affine_nd` does."""
    rank, identity = min(len(matrix), size) - 1, _IDENTITY[size]
    rows = [[*row[:rank], *identity[-1][rank:-1], row[-1]] for row in matrix.tolist()[:rank]]
    return np.array(rows + identity[rank:], np.float64)
