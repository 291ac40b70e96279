"""Joining MetaTensors into a batch and splitting it again, for any loader or engine. The time goes to the metadata."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from monai.data import MetaTensor, get_track_meta
from monai.utils import TraceKeys
from torch import Tensor
from torch.utils.data import default_collate

from fastcore._compat.meta_tensor import APPLIED_OPERATIONS, IS_BATCH, META, SPATIAL_NDIM
from fastcore._targets.monai.fusing.collate import collate_metas
from fastcore._targets.target import Reporter, Target
from fastcore._tree import as_plain_tensor, copied, wrap_as_subclass

_SCALARS = {type(None), bool, int, float, str, bytes}


class _Collate(Target):
    part = "loaders"

    def name(self, /, batch: Any, *, collate_fn_map: Any = None) -> str | None:
        are_single = all(type(each) is MetaTensor and not each.is_batch and type(each.meta) is dict for each in batch)
        has_entries = are_single and batch and set(batch[0].meta).intersection(*(each.meta for each in batch))
        return "list_data_collate" if has_entries and get_track_meta() else None

    def run(self, reporter: Reporter, /, batch: Any, *, collate_fn_map: Any = None) -> Any:
        values = default_collate([as_plain_tensor(each) for each in batch])
        attributes = {name: MetaTensor.copy_items(v) for name, v in vars(batch[0]).items() if name != META} | {
            META: collate_metas([each.meta for each in batch]),
            APPLIED_OPERATIONS: [each.applied_operations or TraceKeys.NONE for each in batch],
            IS_BATCH: True,
        }
        if hasattr(MetaTensor, "spatial_ndim"):
            attributes[SPATIAL_NDIM] = min(*(each.spatial_ndim for each in batch), max(values.dim() - 1, 1))
        return wrap_as_subclass(values, MetaTensor, attributes)


class _Decollate(Target):
    part = "postprocessing"

    def intercept(self, reporter: Reporter, /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        has_metadata = type(batch) in (MetaTensor, dict, list, tuple)
        return (reporter.replace if has_metadata else self.original)(batch, *args, **kwargs)

    def name(self, /, batch: Any, detach: Any = True, pad: Any = True, fill_value: Any = None) -> str | None:
        return self.title if pad and get_track_meta() else None

    def run(
        self, reporter: Reporter, /, batch: Any, detach: Any = True, pad: Any = True, fill_value: Any = None
    ) -> Any:
        with reporter.running_stock():  # for the rare values that are left to MONAI, whose code calls itself
            return self._split(batch, detach, fill_value)

    def _split(self, batch: Any, detach: Any, fill_value: Any) -> Any:
        kind = type(batch)
        if kind in _SCALARS:
            return batch
        if kind is dict:
            columns = [self._split(value, detach, fill_value) for value in batch.values()]
            rows = _rows(columns, fill_value)
            return [dict(zip(batch, row, strict=True)) for row in rows] or dict(zip(batch, columns, strict=True))
        if kind is list or kind is tuple:
            columns = [self._split(value, detach, fill_value) for value in batch]
            return list(map(list, _rows(columns, fill_value))) or columns
        if kind is Tensor and batch.dim() and len(batch):
            if detach and batch.dim() == 1:
                return batch.tolist()
            return list((batch.detach() if detach else batch).unbind())
        if kind is MetaTensor and batch.is_batch and (values := as_plain_tensor(batch)).dim() > 1 and len(values):
            parts, metas = (values.detach() if detach else values).unbind(), self._split(batch.meta, True, None)
            if type(metas) is list and len(parts) == len(metas) == len(batch.applied_operations):
                return [_item(batch, *each) for each in zip(parts, metas, batch.applied_operations, strict=True)]
        return self.original(batch, detach, True, fill_value)


def _rows(columns: list[Any], fill_value: Any) -> list[tuple[Any, ...]]:
    """One for each item of the batch. A value that is not a sequence is repeated, and short ones are filled up."""
    are_repeated = [type(column) is not list and _is_single(column) for column in columns]
    pairs = list(zip(columns, are_repeated, strict=True))
    count = max([len(column) for column, repeats in pairs if not repeats and hasattr(column, "__len__")], default=0)
    filled = [[copied(column) for _ in range(count)] if repeats else column for column, repeats in pairs]
    return list(zip_longest(*filled, fillvalue=fill_value)) if count else []


def _is_single(value: Any) -> bool:
    is_number = isinstance(value, Tensor) and not value.dim()
    return is_number or isinstance(value, (str, bytes)) or not isinstance(value, Iterable)


def _item(batch: MetaTensor, values: Tensor, meta: Any, records: Any) -> Tensor:
    item: Any = wrap_as_subclass(values, MetaTensor, vars(batch))
    item.meta, item.applied_operations, item.is_batch = meta, records, False
    return item


_Collate("monai.data.utils:collate_meta_tensor_fn", MetaTensor, default_collate)
_Decollate("monai.data.utils:decollate_batch", MetaTensor)
