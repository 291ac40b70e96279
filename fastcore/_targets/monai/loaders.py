"""How any of torch's or MONAI's loaders makes a batch. Its sampler, its workers and their seeds stay as they are."""

from __future__ import annotations

from typing import Any

from fastcore._compat.datasets import Dataset
from fastcore._compat.transforms import Compose
from fastcore._targets.monai.batches import Fuser, sources
from fastcore._targets.monai.compose import pipeline_name
from fastcore._targets.monai.datasets.readers import Reader
from fastcore._targets.monai.fusing.overlapping_crops import check_crops_are_not_overwritten
from fastcore._targets.monai.fusing.supervision import SupervisedPipeline
from fastcore._targets.target import Reporter, Target, Unsupported


def fuses_batches(reporter: Reporter) -> bool:
    return reporter.is_enabled("loaders") and reporter.is_enabled("transforms")


class _Fetch(Target):
    part = "loaders"
    is_repeatable = False  # the user's code must not run twice. The pipeline repeats what lies between

    def intercept(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        return (reporter.replace if fuses_batches(reporter) else self.original)(*args, **kwargs)

    def name(self, fetcher: Any, /, *args: Any, **kwargs: Any) -> str | None:
        source = next(iter(sources(fetcher.dataset)), None)
        if not fetcher.auto_collation or not isinstance(source, Dataset):
            return None
        if not isinstance(compose := getattr(source, "transform", None), Compose):
            return None
        # A loader with no transforms left to run has nothing to fuse.
        transforms = compose.transforms[Reader(source).start :]
        return pipeline_name("DataLoader", transforms) if transforms else None

    def run(self, reporter: Reporter, fetcher: Any, indices: Any, /, *, is_checked: bool = False) -> Any:
        fuser = Fuser(fetcher.dataset, True)
        readers = [fuser.reader(source) for source in sources(fetcher.dataset)]
        if all(reader.fallback_reason for reader in readers):
            raise Unsupported(readers[0].fallback_reason)
        for reader in readers:
            if not reader.fallback_reason:
                check_crops_are_not_overwritten(reporter, reader.dataset.transform.transforms)
        return fuser.batch(indices, fetcher.collate_fn, SupervisedPipeline(reporter, is_checked))

    def run_checked(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(reporter, *args, is_checked=True)


_Fetch("torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch")
