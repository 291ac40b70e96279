"""Finds the cases to predict, names their results, and makes sure that no result replaces an input."""

from __future__ import annotations

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastcore.cli import scans
from fastcore.cli.common.errors import UserError
from fastcore.cli.common.list_names import list_names


@dataclass(frozen=True)
class Case:
    images: tuple[Path, ...]  # in the order of their channels
    result: Path
    problem: str | None = None  # why it cannot be predicted, if its name already tells


def find_cases(images: Path, channels: int, out: Path) -> list[Case]:
    found = scans.find_images(images, channels)
    if passed_over := [path for path in scans.other_files(images, found) if path.resolve() != out.resolve()]:
        names = list_names([str(path.relative_to(images)) for path in passed_over])
        warnings.warn(f"passed over in {images}, as neither a scan nor a DICOM series: {names}", stacklevel=1)
    if not found:
        raise UserError(f"{images} holds no scans; expected DICOM files, or one of {', '.join(scans.ENDINGS)}")
    if out.is_dir() and out.samefile(images):
        raise UserError(f"--out is the folder of the images, {images}; give the label maps a folder of their own")

    by_result = defaultdict(list)
    for case in found:
        by_result[out / _result_name(case)].append(case.paths)
    inputs = {_identity(path): path for case in found for path in case.paths if path.exists()}
    cases = []
    for result, claimants in by_result.items():
        if result.exists() and (source := inputs.get(_identity(result))):
            raise UserError(f"the label map {result} would replace the image {source}; choose another --out")
        for paths in claimants:
            rival = next((other[0] for other in claimants if other is not paths), None)
            problem = f"{paths[0]} and {rival} would both give {result.name}; rename one of them" if rival else None
            cases.append(Case(paths, result, problem))
    return cases


def unfinished(cases: Sequence[Case], weights: Path, overwrite: bool, skip_existing: bool) -> list[Case]:
    """The cases that are still to do. Results are written whole, so one that exists is finished."""
    finished = {case for case in cases if case.problem is None and case.result.is_file()}
    if overwrite or not finished:
        return list(cases)
    if not skip_existing:
        raise UserError(
            f"{cases[0].result.parent} already holds {list_names(sorted(case.result.name for case in finished))}; "
            "choose another --out, or pass --skip-existing or --overwrite"
        )
    if stale := sorted(case.result.name for case in finished if _is_older(case.result, (weights, *case.images))):
        warnings.warn(f"kept, though older than the weights or the image: {list_names(stale)}", stacklevel=1)
    return [case for case in cases if case not in finished]


def _result_name(case: scans.CaseFiles) -> str:
    """A case's name has its accents composed, and its result keeps them as the image's file has them."""
    stem = scans.split_ending(case.paths[0].name)[0]
    spellings = (stem, scans.split_channel(stem)[0])
    name = next((each for each in spellings if unicodedata.normalize("NFC", each) == case.name), case.name)
    return name + scans.label_ending(case.paths[0])


def _identity(path: Path) -> tuple[int, int]:
    """The same for all of a file's names and links."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _is_older(result: Path, sources: Sequence[Path]) -> bool:
    return any(source.exists() and result.stat().st_mtime < source.stat().st_mtime for source in sources)
