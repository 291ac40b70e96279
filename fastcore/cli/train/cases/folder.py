"""Checks a user's folder, and plans a `Task` for it. Each rank reads only its own shard of the cases."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from fastcore.cli.common.errors import Ending, UserError, one_line
from fastcore.cli.common.job import Job
from fastcore.cli.common.memory import explaining_failures
from fastcore.cli.scans import read_header
from fastcore.cli.scans.labels import MAX_CLASSES, Labels
from fastcore.cli.scans.segments import name_key
from fastcore.cli.stored_run.plan import Plan, describe_sizes
from fastcore.cli.train.cases.fitting import choose_plan
from fastcore.cli.train.cases.listing import Entry, Listing
from fastcore.cli.train.cases.reading import CasesOnDisk, ReadOptions
from fastcore.cli.train.cases.split import read_split
from fastcore.cli.train.cases.survey import Survey, survey_case
from fastcore.cli.train.cases.task import CaseInfo, Options, Task
from fastcore.cli.train.cases.threads import map_cases, thread_count
from fastcore.data import shard

_ODD_SPACING = 20  # a scan whose voxels are this many times as long or short as the median probably has other units


def read_folder(data: Path, job: Job, options: Options | None = None) -> Task:
    """Every rank must call this. The task's cases are not held in memory."""
    options = options or Options()
    with job.sharing_errors():
        listing, split = read_split(data, options.fold, options.splits, options.names)
    names = [[entry.name for entry in part] for part in (split.training, split.held_out)]
    if any(other != names for other in job.all_gather(names)):
        raise Ending(f"error: {data} has other cases on some ranks than on rank 0; give every machine one copy")

    entries, count = split.training + split.held_out, len(split.training)
    channels, reads_units = len(listing.channel_names) or None, options.plan is None or options.plan.reads_units
    reading = ReadOptions(channels, options.match_by_index, options.stock, listing.labels, reads_units)
    surveys = _survey_all(entries, listing, reading, job)
    with job.sharing_errors():
        labels = listing.labels or _labels_found(surveys, listing)
        if not any(set(survey.values) - {0, labels.ignored} for survey in surveys[:count]):
            raise UserError(
                "the labels of the training cases hold nothing but background, so there is nothing to learn"
            )
        dims = 2 if all(1 in survey.shape for survey in surveys) else 3
        plan = options.plan or choose_plan(surveys[:count], dims, labels, listing.channel_names, options)
    infos = _place_all(surveys, plan)
    if plan.spacing is not None and job.is_rank_zero:
        _warn_of_odd_spacing(surveys, plan.spatial_dims)

    def cases(indices: list[int]) -> CasesOnDisk:
        return CasesOnDisk([entries[n] for n in indices], [infos[n].checksum for n in indices], labels, plan, reading)

    return Task(
        name=listing.name,
        credit=listing.credit,
        labels=labels,
        training=cases(shard(range(count))),
        held_out=cases(shard(range(count, len(entries)), pad=False)),
        all_training=infos[:count],
        all_held_out=infos[count:],
        plan=plan,
        split=split.source,
    )


def _survey_all(entries: list[Entry], listing: Listing, reading: ReadOptions, job: Job) -> list[Survey]:
    def size(entry: Entry) -> int:
        try:
            header = read_header(entry.images, reading.channels)
        except UserError:  # reported with the rest
            return 0
        return header.channels * math.prod(header.shape)

    def survey(entry: Entry) -> dict[str, object] | str:
        try:
            with explaining_failures(f"reading {entry.images[0]}", "crop it, or use a machine with more memory"):
                return vars(survey_case(entry, listing.labels, reading))
        except (UserError, OSError) as error:
            return one_line(error)

    with job.sharing_errors():
        own = shard(entries, pad=False)
        threads = thread_count(max(map(size, own[:: max(1, len(own) // 32)]), default=0))
        results = map_cases(survey, own, "checking", threads, job)
    gathered = job.all_gather(results)
    found = [gathered[index % job.world_size][index // job.world_size] for index in range(len(entries))]
    counts = Counter(each["channels"] for each in found if not isinstance(each, str))
    usual = max(counts, key=lambda channels: counts[channels], default=0)
    problems = []
    for entry, each in zip(entries, found, strict=True):
        if isinstance(each, str):
            problems.append(f"{entry.name}: {each}")
        elif each["channels"] != usual:
            problems.append(f"{entry.name} has {each['channels']} channel(s), but {counts[usual]} case(s) have {usual}")
    _refuse(problems, len(entries))
    if usual < len(listing.channel_names) and job.is_rank_zero:
        names = ", ".join(listing.channel_names)
        warnings.warn(f"{listing.index} names the channels {names}, but the images have only {usual}", stacklevel=1)
    return [Survey(**each) for each in found]


def _place_all(surveys: list[Survey], plan: Plan) -> list[CaseInfo]:
    infos, problems = [], []
    for each in surveys:
        try:
            size = plan.place(each.shape, np.array(each.affine), each.box).size
        except UserError as error:
            problems.append(f"{each.name} {error}")
        else:
            infos.append(
                CaseInfo(each.name, (each.channels, *size), each.checksum, each.channels * math.prod(each.shape))
            )
    _refuse(problems, len(surveys))
    return infos


def _refuse(problems: list[str], cases: int) -> None:
    """End the run with a line for each bad case. All ranks have the same list."""
    if len(problems) == 1:
        raise Ending(f"error: {problems[0]}")
    if problems:
        raise Ending("\n  ".join([f"error: {len(problems)} of {cases} cases cannot be used:", *problems]))


def _labels_found(surveys: list[Survey], listing: Listing) -> Labels:
    values = sorted({value for survey in surveys for value in survey.values} - {0})
    if len(values) > MAX_CLASSES:
        raise UserError(f"the labels of {listing.index} have {len(values):,} values, but the limit is {MAX_CLASSES:,}")
    names, firsts = dict[int, set[str]](), dict[str, Survey]()
    for survey in surveys:
        for value, name in survey.segments.items():
            names.setdefault(value, set()).add(name)
            first = firsts.setdefault(key := name_key(name), survey)
            numbers = [{n for n, other in each.segments.items() if name_key(other) == key} for each in (first, survey)]
            if not numbers[0] & numbers[1]:
                raise UserError(
                    f"the segment {name!r} is {min(numbers[0])} in {first.name}, but {value} in {survey.name}; "
                    f"declare the 'labels' in {listing.index}, and segments will be matched by name"
                )
    return Labels({(value,): min(names.get(value, [f"label {value}"])) for value in values})


def _warn_of_odd_spacing(surveys: list[Survey], spatial_dims: int) -> None:
    spacings = np.array([survey.spacing(spatial_dims) for survey in surveys])
    median = np.median(spacings, axis=0)
    for survey, spacing in zip(surveys, spacings, strict=True):
        if (np.abs(np.log(spacing / median)) > math.log(_ODD_SPACING)).all():
            sizes = f"{describe_sizes(spacing)} mm, against a median of {describe_sizes(median)}"
            warnings.warn(f"{survey.name} has voxels of {sizes}; check the units in its header", stacklevel=1)
