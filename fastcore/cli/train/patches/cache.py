"""Keeps the prepared training cases in memory, or on disk if they do not fit."""

from __future__ import annotations

import hashlib
import math
import shutil
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from fastcore import data
from fastcore._compat import datasets as stock_data
from fastcore._compat import transforms as stock_transforms
from fastcore.cli.common.errors import UserError
from fastcore.cli.common.job import Job
from fastcore.cli.common.memory import available_bytes, describe_bytes
from fastcore.cli.train.cases.task import Case, Task
from fastcore.cli.train.cases.threads import map_cases, thread_count
from fastcore.cli.train.patches.augmentation import CENTRES_KEY
from fastcore.cli.train.patches.centres import CENTRES_PER_CLASS, class_indices
from fastcore.data import shard

TEMPORARY_CACHE = "fastcore_cache"  # in --out, until the run has finished
_ENTRY_VERSION = 1  # of what `LoadCase` returns


class LoadCase(Transform):
    """The cached part of the pipeline: from {"index": i} to case i, padded to the patch size, and its patch centres."""

    def __init__(self, cases: Sequence[Case], patch: tuple[int, ...], classes: int) -> None:
        self.cases, self.patch, self.classes = cases, patch, classes

    def __call__(self, item: Any) -> dict[str, Any]:
        case = self.cases[item["index"]]
        image, label = case.image, case.label
        missing = np.maximum(np.subtract(self.patch, image.shape[1:]), 0)
        if missing.any():
            widths = [(0, 0), *zip(missing // 2, missing - missing // 2, strict=True)]
            image, label = np.pad(image, widths), np.pad(label, widths)
        centres = [torch.from_numpy(indices.copy()) for indices in class_indices(label, self.classes)]
        return {"image": torch.from_numpy(image), "label": torch.from_numpy(label), CENTRES_KEY: centres}


def choose_cache(args: Namespace, task: Task, job: Job) -> Path | None:
    """The disk cache's folder, or None to hold the cases in memory, where they may take half of what is free."""
    training, held_out = shard(task.all_training), shard(task.all_held_out, pad=False)
    free, largest = available_bytes(), max(training + held_out, key=lambda case: math.prod(case.shape))
    if (needed := 4 * math.prod(largest.shape)) > free:
        raise UserError(
            f"{largest.name} needs {describe_bytes(needed)} of memory at this spacing, "
            f"but {describe_bytes(free)} is free; pass a larger --spacing"
        )
    if args.cache == "memory" and args.cache_dir:
        raise UserError("--cache-dir is for the disk cache, but --cache is memory; drop one")
    most_centres = CENTRES_PER_CLASS * (len(task.labels.values) + 1)
    needed = sum(4 * math.prod(case.shape) + math.prod(case.shape[1:]) for case in training + held_out)
    needed += sum(8 * min(most_centres, math.prod(case.shape[1:])) for case in training)
    needed += sum(case.scan_values for case in held_out)
    if args.cache == "memory" and needed > free:
        sizes = f"{describe_bytes(needed)} of memory, but {describe_bytes(free)} is free"
        raise UserError(f"the cases need {sizes}; drop --cache memory")
    if args.cache == "memory" or not (args.cache or args.cache_dir or needed > free / 2):
        return None
    folder = args.cache_dir or args.out / TEMPORARY_CACHE
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot make the cache's folder {folder}: {error.strerror}; pass another --cache-dir"
        ) from None
    job.log(f"caching up to {describe_bytes(needed * job.world_size)} of cases on disk, in {folder}")
    return folder


def remove_temporary_cache(out: Path) -> None:
    shutil.rmtree(out / TEMPORARY_CACHE, ignore_errors=True)


def case_threads(task: Task) -> int:
    cases = task.all_training + task.all_held_out
    return thread_count(max(max(case.scan_values, math.prod(case.shape)) for case in cases))


def cached_dataset(
    task: Task, patch: tuple[int, ...], random: list[Any], folder: Path | None, stock: bool, job: Job
) -> Any:
    """A filled data set of this rank's training cases. `random` starts with the crop, and `folder` is the cache's."""
    load, threads = LoadCase(task.training, patch, len(task.labels.values) + 1), case_threads(task)
    # Neither disk cache can see from an index that a case's files have changed, and MONAI's ignores the transforms.
    settings = (_ENTRY_VERSION, task.plan, task.labels, patch)
    digests = (hashlib.sha256(repr((case, settings)).encode()).hexdigest() for case in shard(task.all_training))
    items = [{"index": index, "digest": digest} for index, digest in enumerate(digests)]
    if folder is None:
        options: dict[str, Any] = {"num_workers": threads, "progress": job.shows_progress}
        if stock:  # no transform here writes to its input, so the cache need not be copied for each patch
            return stock_data.CacheDataset(
                items, stock_transforms.Compose([load, *random]), copy_cache=False, **options
            )
        return data.CacheDataset(items, stock_transforms.Compose([load, *random]), **options)
    kind = stock_data.PersistentDataset if stock else data.PersistentDataset
    # Reading an item stores it. Without the random transforms, that draws no random number.
    filler = kind(items, stock_transforms.Compose([load]), folder)
    try:
        map_cases(lambda index: len(filler[index]), range(len(items)), "caching", threads, job)
    except RuntimeError as error:
        if "inline_container" not in str(error):  # torch.save's word for a failed write
            raise
        raise UserError(f"cannot write MONAI's cache; free some room in {folder} and the temporary folder") from None
    return kind(items, stock_transforms.Compose([load, *random]), folder)
