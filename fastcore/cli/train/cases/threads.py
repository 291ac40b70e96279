"""Reads many cases on a few threads, with a progress bar."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from tqdm import tqdm

from fastcore.cli.common.job import Job
from fastcore.cli.common.memory import available_bytes

Item = TypeVar("Item")
Result = TypeVar("Result")

WORKING_BYTES = 16  # per voxel and channel of a case in the making: its file's values, float copies and labels
_SMALL_CASE = 2**18  # values. Below this the time goes to Python, and threads would only wait for one another.


def thread_count(largest_case: int) -> int:
    """How many cases of that many values to work on at once, using at most a quarter of the free memory."""
    if largest_case < _SMALL_CASE:
        return 1
    return max(1, min(8, torch.get_num_threads(), available_bytes() // (4 * WORKING_BYTES * largest_case)))


def map_cases(
    function: Callable[[Item], Result], items: Sequence[Item], description: str, threads: int, job: Job
) -> list[Result]:
    pool = ThreadPoolExecutor(threads)
    try:
        results = pool.map(function, items) if threads > 1 else map(function, items)
        return list(tqdm(results, description, len(items), unit="case", leave=False, disable=not job.shows_progress))
    finally:
        pool.shutdown(cancel_futures=True)
