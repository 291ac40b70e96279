"""Reads a user's folder into a `Task`. Each rank reads only its own shard of the cases."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from pathlib import Path

from tqdm import tqdm

from fastcore.cli._errors import UserError
from fastcore.cli._files import read_case
from fastcore.cli._job import Job
from fastcore.cli._listing import Listing, read_listing
from fastcore.cli._task import Case, CaseInfo, Task, case_info
from fastcore.data import shard

HELD_OUT_EVERY = 5


def read_folder(folder: Path, job: Job) -> Task:
    with job.sharing_errors():
        listing = read_listing(folder)
    names = job.all_gather([entry.name for entry in listing.entries])
    indices = range(len(listing.entries))
    training, held_out = [n for n in indices if n % HELD_OUT_EVERY], indices[::HELD_OUT_EVERY]
    local_training, local_held_out = shard(training), shard(held_out, pad=False)
    with job.sharing_errors():
        if names[job.rank] != names[0]:
            raise UserError(f"{folder} has other cases on rank {job.rank} than on rank 0; give every machine one copy")
        cases = _read(listing, sorted(local_training + local_held_out), job)

    gathered = job.all_gather([(index, *astuple(case_info(case))) for index, case in cases.items()])
    infos = {index: CaseInfo(name, tuple(shape), crc) for rows in gathered for index, name, shape, crc in rows}
    with job.sharing_errors():
        first = infos[0]
        for _, other in sorted(infos.items()):
            if other.shape[0] != first.shape[0]:
                raise UserError(f"{other.name} has {other.shape[0]} channel(s), but {first.name} has {first.shape[0]}")
    if all(each.shape[3] == 1 for each in infos.values()):  # 2D
        cases = {n: replace(case, image=case.image[..., 0], label=case.label[..., 0]) for n, case in cases.items()}
        infos = {n: replace(each, shape=each.shape[:3]) for n, each in infos.items()}
    return Task(
        name=listing.name,
        credit=listing.credit,
        labels=listing.labels,
        training=[cases[index] for index in local_training],
        held_out=[cases[index] for index in local_held_out],
        all_training=[infos[index] for index in training],
        all_held_out=[infos[index] for index in held_out],
        epochs=20,
    )


def _read(listing: Listing, indices: list[int], job: Job) -> dict[int, Case]:
    entries, pool = [listing.entries[index] for index in indices], ThreadPoolExecutor(4)
    try:
        cases = pool.map(lambda entry: read_case(entry.name, entry.images, entry.label, listing.labels), entries)
        with_progress = tqdm(
            cases, "reading", len(entries), unit="case", leave=False, disable=None if job.is_rank_zero else True
        )
        return dict(zip(indices, with_progress, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
