"""Finds the scans in a folder, and groups the files of a case by name."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.formats import DICOM_FILE, DICOM_SERIES, split_ending
from fastcore.cli.scans.reading import read_header

# Files that lie beside scans. Any other may be a DICOM slice, which can have any name.
_COMPANIONS = (".json", ".txt", ".csv", ".md", ".raw", ".zraw", ".raw.gz", ".img", ".img.gz", ".db", ".ini")


@dataclass(frozen=True)
class CaseFiles:
    name: str  # without the ending and any channel suffix, with its accents composed (NFC)
    paths: tuple[Path, ...]  # in the order of their channels. A missing channel's path is listed, and fails when read.


def split_channel(stem: str) -> tuple[str, int | None]:
    """Split nnU-Net's "case_0001" into "case" and 1. Without such a suffix, the channel is None."""
    match = re.fullmatch(r"(.+)_([0-9]{4})", stem, re.DOTALL)
    return (match[1], int(match[2])) if match else (stem, None)


def find_scans(path: Path) -> list[CaseFiles]:
    """One case for each scan in a folder, in order of name. Two can have the same name, as a.nii and a.mha do.

    A scan is a file with a known ending, or a folder of DICOM files at any depth, which is named by the folders that
    lead to it, joined by "_". `path` may itself be a scan. Hidden files are passed over.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist")
    try:
        found = _scans_in(path, ()) if path.is_dir() else [(split_ending(path.name)[0], path)]
    except OSError as error:
        raise UserError(f"cannot list {error.filename}: {error.strerror}") from None
    return [CaseFiles(name, (each,)) for name, each in sorted((unicodedata.normalize("NFC", n), p) for n, p in found)]


def find_images(path: Path, channels: int) -> list[CaseFiles]:
    """As `find_scans`, but a_0000.nii and a_0001.nii are the case "a", unless each already has all the `channels`.

    If `path` is one channel's file, the others are found beside it.
    """
    scans = find_scans(path)
    if path.is_file() and _is_one_channel_of_several(scans[0], channels):
        name = split_channel(scans[0].name)[0]
        scans = [each for each in find_scans(path.parent) if each.name != name == split_channel(each.name)[0]]
    cases, groups = [], defaultdict[tuple[str, str], dict[int, CaseFiles]](dict)
    for scan in scans:
        name, number = split_channel(scan.name)
        if number is None or number in (group := groups[name, split_ending(scan.paths[0].name)[1]]):
            cases.append(scan)
        else:
            group[number] = scan
    # If every name comes with the same few numbers, they are channels even where the caller expects fewer.
    numbers = {tuple(group) for group in groups.values()}
    uniform = len(groups) > 1 and numbers == {tuple(range(len(next(iter(groups.values())))))}
    for (name, ending), group in groups.items():
        first = group[min(group)]
        if _is_one_channel_of_several(first, channels):
            count = max(group) + 1 if max(group) >= channels or _holds(group, channels) else channels
        elif uniform or list(group) == [0]:
            count = len(group)
        else:  # numbered cases, as in amos_0001 and amos_0004
            cases += group.values()
            continue
        expected = (first.paths[0].with_name(f"{name}_{number:04}{ending}") for number in range(count))
        cases.append(CaseFiles(name, tuple(group[n].paths[0] if n in group else p for n, p in enumerate(expected))))
    return sorted(cases, key=lambda case: case.name)


def other_files(path: Path, cases: Sequence[CaseFiles]) -> list[Path]:
    """What a folder holds beside these cases and their usual companions, such as a misnamed scan or a subfolder."""
    used = {each for case in cases for file in case.paths for each in (file, *file.parents)}
    if not path.is_dir() or any(case.paths == (path,) for case in cases):
        return []
    return sorted(each for each in _visible(path) if each not in used and not each.name.lower().endswith(_COMPANIONS))


def _visible(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if not each.name.startswith(".") and each.name != "__MACOSX"]


def _is_one_channel_of_several(scan: CaseFiles, channels: int) -> bool:
    number = split_channel(scan.name)[1]
    return number is not None and channels > 1 and number < channels and not _holds({number: scan}, channels)


def _holds(group: dict[int, CaseFiles], channels: int) -> bool:
    """Whether these files have that many channels between them."""
    try:
        return read_header([each.paths[0] for each in group.values()], channels).channels >= channels
    except UserError:  # reported when the case is read
        return False


def _scans_in(folder: Path, parents: tuple[str, ...]) -> list[tuple[str, Path]]:
    found, slices = [], []
    for entry in _visible(folder):
        stem, ending = split_ending(entry.name)
        if entry.is_dir():
            if not (entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())):
                found += _scans_in(entry, (*parents, entry.name))
        elif ending and ending.lower() not in DICOM_FILE.endings:
            found += [] if parents else [(stem, entry)]
        elif not entry.name.lower().endswith(_COMPANIONS):
            slices.append(entry)
    try:
        series = DICOM_SERIES.module.series_ids(folder) if slices else ()
    except (ValueError, RuntimeError):  # reported when a case in the folder is read
        series = ()
    named = [each for each in slices if split_ending(each.name)[1]]
    if 1 < len(series) == len(named):  # such as radiographs, each a series of its own
        found += [("_".join((*parents, split_ending(each.name)[0])), each) for each in named]
    elif series or named:
        found.append(("_".join(parents) or folder.resolve().name, folder))
    return found
