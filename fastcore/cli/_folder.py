"""Makes a task of a user's folder. Each rank reads only its share of the cases."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from pathlib import Path

from tqdm import tqdm

from fastcore.cli._errors import UserError
from fastcore.cli._files import read_case
from fastcore.cli._job import Job
from fastcore.cli._listing import Listing, read_listing
from fastcore.cli._task import Case, Outline, Task, outline
from fastcore.data import shard

HELD_OUT_EVERY = 5


def read_folder(folder: Path, job: Job) -> Task:
    with job.together():
        listing = read_listing(folder)
    names = job.gather([entry.name for entry in listing.entries])
    numbers = range(len(listing.entries))
    training, held_out = [n for n in numbers if n % HELD_OUT_EVERY], numbers[::HELD_OUT_EVERY]
    own_training, own_held_out = shard(training), shard(held_out, pad=False)
    with job.together():
        if names[job.rank] != names[0]:
            raise UserError(f"{folder} has other cases on rank {job.rank} than on rank 0; give every machine one copy")
        cases = _read(listing, sorted(own_training + own_held_out), job)

    shares = job.gather([(number, *astuple(outline(case))) for number, case in cases.items()])
    outlines = {number: Outline(name, tuple(shape), crc) for share in shares for number, name, shape, crc in share}
    with job.together():
        first = outlines[0]
        for _, other in sorted(outlines.items()):
            if other.shape[0] != first.shape[0]:
                raise UserError(f"{other.name} has {other.shape[0]} channel(s), but {first.name} has {first.shape[0]}")
    if all(each.shape[3] == 1 for each in outlines.values()):  # 2D
        cases = {n: replace(case, image=case.image[..., 0], label=case.label[..., 0]) for n, case in cases.items()}
        outlines = {n: replace(each, shape=each.shape[:3]) for n, each in outlines.items()}
    return Task(
        name=listing.name,
        credit=listing.credit,
        labels=listing.labels,
        training=[cases[number] for number in own_training],
        held_out=[cases[number] for number in own_held_out],
        all_training=[outlines[number] for number in training],
        all_held_out=[outlines[number] for number in held_out],
        epochs=20,
    )


def _read(listing: Listing, numbers: list[int], job: Job) -> dict[int, Case]:
    entries, pool = [listing.entries[number] for number in numbers], ThreadPoolExecutor(4)
    try:
        cases = pool.map(lambda entry: read_case(entry.name, entry.images, entry.label, listing.labels), entries)
        shown = tqdm(cases, "reading", len(entries), unit="case", leave=False, disable=None if job.leads else True)
        return dict(zip(numbers, shown, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
