"""How any of torch's or MONAI's loaders makes a batch. Its sampler, its workers and their seeds stay as they are."""

from __future__ import annotations

import copy
from typing import Any

from monai.transforms import Randomizable

from fastcore._compat.datasets import ConcatDataset, Dataset, Subset
from fastcore._compat.transforms import Compose
from fastcore._targets.compare import compare, copied_for_check, copies
from fastcore._targets.monai.batches import Fuser, sources
from fastcore._targets.monai.compose import (
    is_wholly_fused,
    note_unfused,
    pipeline_name,
    shared_generator_at,
    with_own_random_states,
)
from fastcore._targets.monai.fusing.planning import plan_steps
from fastcore._targets.monai.overlapping_crops import check_crops_are_not_overwritten
from fastcore._targets.target import Reporter, Target, Unsupported
from fastcore.data._loading.readers import reader_for


def fuses_batches(reporter: Reporter) -> bool:
    return reporter.is_enabled("loaders") and reporter.is_enabled("transforms")


class _Fetch(Target):
    part = "loaders"
    is_repeatable = False

    def intercept(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        return (reporter.replace if fuses_batches(reporter) else self.original)(*args, **kwargs)

    def name(self, fetcher: Any, /, *args: Any, **kwargs: Any) -> str | None:
        source = next(iter(sources(fetcher.dataset)), None)
        if not fetcher.auto_collation or not isinstance(source, Dataset):
            return None
        if not isinstance(compose := getattr(source, "transform", None), Compose):
            return None
        # A loader with no transforms left to run has nothing to fuse.
        transforms = compose.transforms[getattr(reader_for(source), "start", 0) :]
        return pipeline_name("DataLoader", transforms) if transforms else None

    def run(self, reporter: Reporter, fetcher: Any, indices: Any, /) -> Any:
        readers = self._readers(reporter, fetcher)
        try:
            return Fuser(fetcher.dataset, True).batch(indices, fetcher.collate_fn)
        finally:
            for reader in readers:
                note_unfused(reporter, reader.dataset.transform, reader.start, None)

    def run_checked(self, reporter: Reporter, fetcher: Any, indices: Any, /) -> Any:
        readers = self._readers(reporter, fetcher)
        is_monais = getattr(fetcher.collate_fn, "__module__", "").startswith(("monai.", "torch."))
        if not is_monais or len(readers) < len(sources(fetcher.dataset)) or not all(map(_runs_only_rules, readers)):
            # The program's own code must not run twice. The data set's Compose checks what lies between.
            return self.original(fetcher, indices)
        spare, shared_state = copy.copy(fetcher), Randomizable.R.get_state()
        dataset = copied_for_check(lambda: _with_own_transforms(fetcher.dataset, {}))
        batch = self.run(reporter, fetcher, indices)
        with reporter.checking() as record, shared_generator_at(shared_state):
            spare.dataset = dataset.result()
            record(compare(batch, self.original(spare, indices)))
        return batch

    def _readers(self, reporter: Reporter, fetcher: Any) -> list[Any]:
        """Those of the data sets that can be fused."""
        readers = [reader_for(source) for source in sources(fetcher.dataset)]
        if fusable := [reader for reader in readers if not reader.fallback_reason]:
            for reader in fusable:
                check_crops_are_not_overwritten(reporter, reader.dataset.transform.transforms)
            return fusable
        raise Unsupported(readers[0].fallback_reason)


def _runs_only_rules(reader: Any) -> bool:
    """Whether reading a sample twice is harmless: it runs none of the program's code, and changes no cached item."""
    dataset = reader.dataset
    steps = plan_steps(dataset.transform.transforms[reader.start :])
    return reader.only_looks_up() and getattr(dataset, "copy_cache", True) is True and all(map(is_wholly_fused, steps))


class _CopiedItems:
    """A data set's items, copied as they are read, since some of MONAI's transforms write into their input."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        return copies(self._items[index])


def _with_own_transforms(dataset: Any, composes: dict[int, Any]) -> Any:
    """A shallow copy that draws the same numbers from its own generators. `composes` keeps shared ones shared."""
    spare = object.__new__(type(dataset))
    vars(spare).update(vars(dataset))
    if type(dataset) is Subset:
        spare.dataset = _with_own_transforms(dataset.dataset, composes)
    elif type(dataset) is ConcatDataset:
        spare.datasets = [_with_own_transforms(part, composes) for part in dataset.datasets]
    else:
        if id(dataset.transform) not in composes:
            composes[id(dataset.transform)] = with_own_random_states([dataset.transform])[0]
        spare.transform, spare.data = composes[id(dataset.transform)], _CopiedItems(dataset.data)
    return spare


_Fetch("torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch")
