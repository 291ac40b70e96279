"""Finds the scans in a folder, and groups the files of a case by name."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.formats import COMPANIONS, DICOM_FILE, DICOM_SERIES, split_ending, starts_as_dicom
from fastcore.cli.scans.reading import read_header


@dataclass(frozen=True)
class CaseFiles:
    name: str  # without the ending and any channel suffix, with its accents composed (NFC)
    paths: tuple[Path, ...]  # in the order of their channels. A missing channel's path is listed, and fails when read.


def split_channel(stem: str) -> tuple[str, int | None]:
    """Split nnU-Net's "case_0001" into "case" and 1. Without such a suffix, the channel is None."""
    match = re.fullmatch(r"(.+)_([0-9]{4})", stem, re.DOTALL)
    return (match[1], int(match[2])) if match else (stem, None)


def find_scans(path: Path, segmentations: bool = True) -> list[CaseFiles]:
    """One case for each scan in a folder, in order of name. Two can have the same name, as a.nii and a.mha do.

    A scan is a file with a known ending, or a folder of DICOM files at any depth, which is named by the folders that
    lead to it, joined by "_". `path` may itself be a scan. Hidden files are passed over, and so are DICOM's
    structure sets, and its `segmentations` unless they are wanted.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist")
    try:
        found = _scans_in(path, (), segmentations) if path.is_dir() else [(split_ending(path.name)[0], path)]
    except OSError as error:
        raise UserError(f"cannot list {error.filename}: {error.strerror}") from None
    return [CaseFiles(name, (each,)) for name, each in sorted((unicodedata.normalize("NFC", n), p) for n, p in found)]


def find_images(path: Path, channels: int) -> list[CaseFiles]:
    """As `find_scans`, but a_0000.nii and a_0001.nii are the case "a", unless each already has all the `channels`.

    If `path` is one channel's file, the others are found beside it.
    """
    scans = find_scans(path, segmentations=False)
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
    return sorted(each for each in _visible(path) if each not in used and not each.name.lower().endswith(COMPANIONS))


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


def _scans_in(folder: Path, parents: tuple[str, ...], segmentations: bool) -> list[tuple[str, Path]]:
    found, slices = [], []
    for entry in _visible(folder):
        stem, ending = split_ending(entry.name)
        if entry.is_dir():
            if not (entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())):
                found += _scans_in(entry, (*parents, entry.name), segmentations)
        elif ending and ending.lower() not in DICOM_FILE.endings:
            found += [] if parents else [(stem, entry)]
        elif ending or _may_be_a_slice(entry):
            slices.append(entry)
    images = DICOM_SERIES.module.lone_images(slices, segmentations, not parents) if slices else []
    if images and all(split_ending(each.name)[1] for each in images):
        found += [("_".join((*parents, split_ending(each.name)[0])), each) for each in images]
    elif images is None or images:
        found.append(("_".join(parents) or folder.resolve().name, folder))
    return found


def _may_be_a_slice(path: Path) -> bool:
    try:
        return starts_as_dicom(path)
    except OSError:  # reported if its folder holds a case, and else among the `other_files`
        return False
