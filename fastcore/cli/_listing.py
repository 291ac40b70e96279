"""Finds the labels and files of a folder in the layout of the Medical Segmentation Decathlon or of nnU-Net v2."""

from __future__ import annotations

import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastcore.cli._errors import UserError
from fastcore.cli._files import NIFTI_ENDINGS, PICTURE_ENDINGS
from fastcore.cli._task import Labels


@dataclass(frozen=True)
class Entry:
    name: str
    images: tuple[Path, ...]  # each holds one channel or more
    label: Path


@dataclass(frozen=True)
class Listing:
    name: str
    credit: str
    labels: Labels
    entries: list[Entry]


def read_listing(folder: Path) -> Listing:
    index = folder / "dataset.json"
    if not index.is_file():
        problem = "has no dataset.json" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}; DATA must be a folder with dataset.json, imagesTr and labelsTr")
    try:
        # From bytes, it detects a byte-order mark and UTF-16.
        fields = json.loads(index.read_bytes(), object_pairs_hook=_dict_without_conflicts)
    except UnicodeDecodeError as error:
        raise UserError(f"{index} is not UTF-8 text ({error}); save it as UTF-8") from None
    except ValueError as error:
        raise UserError(f"{index} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise UserError(f"{index} must hold an object with 'labels', and 'training' or 'file_ending'")

    declared = fields.get("labels")
    by_value = isinstance(declared, dict) and all(_as_int(key) is not None for key in declared)
    nnunet = "file_ending" in fields or "channel_names" in fields
    if nnunet and not (by_value and "training" in fields):
        labels, entries = _labels_by_name(declared, index), _nnunet_entries(fields, index)
    else:
        labels, entries = _labels_by_value(declared, index), _decathlon_entries(fields, index)
    if not labels.regions:
        raise UserError(f"{index} declares no label other than the background, 0")
    if len(entries) < 2:
        raise UserError(f"{folder} needs two cases or more, so that one can be held out; it has {len(entries)}")
    seen = set()
    for entry in entries:
        if entry.images in seen:
            raise UserError(f"{index} lists {entry.images[0].name} twice, so it could be both trained on and held out")
        seen.add(entry.images)
    credit = ". ".join(str(fields[key]).strip(". ") for key in ("reference", "licence", "license") if fields.get(key))
    return Listing(str(fields.get("name") or folder.resolve().name), credit, labels, entries)


def _dict_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"the key {key!r} appears twice in one object, with different values")
    return found


def _as_int(value: Any) -> int | None:
    """The integer that 2, 2.0 or "2" stands for, or None."""
    try:
        return int(float(value)) if float(value).is_integer() and not isinstance(value, bool) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _labels_by_value(declared: Any, index: Path) -> Labels:
    values = [_as_int(key) for key in declared] if isinstance(declared, dict) else [None]
    if None in values or len(set(values)) < len(values):
        example = '{"0": "background", "1": "tumour"}'
        raise UserError(f"{index} needs 'labels' that map each value to a name, such as {example}")
    names = {(value,): str(name) for value, name in zip(values, declared.values(), strict=True) if value}
    return Labels(dict(sorted(names.items())))


def _labels_by_name(declared: Any, index: Path) -> Labels:
    example = '{"background": 0, "tumour": 1}'
    if not isinstance(declared, dict):
        raise UserError(f"{index} needs 'labels' that map each name to a value, such as {example}")
    regions: dict[tuple[int, ...], str] = {}
    for name, given in declared.items():
        numbers = [_as_int(value) for value in (given if isinstance(given, list) else [given])]
        if not numbers or None in numbers:
            raise UserError(f"{index}: the label {name!r} is {given!r}; expected a value or a list, as in {example}")
        region = tuple(sorted({number for number in numbers if number is not None}))
        if region in regions:
            raise UserError(f"{index}: the labels {regions[region]!r} and {name!r} are both {given!r}")
        if (name == "background") != (region == (0,)) and name in ("background", "ignore"):
            raise UserError(f"{index}: the label {name!r} is {given!r}, but 0 is the background, and only 0 is")
        regions[region] = name
    regions.pop((0,), None)
    ignored = next((region for region, name in regions.items() if name == "ignore"), ())
    regions.pop(ignored, None)
    if len(ignored) > 1 or any(set(ignored) & set(region) for region in regions):
        raise UserError(f"{index}: the label 'ignore' must be one value that no other label has")
    plain = all(len(region) == 1 for region in regions)
    return Labels(dict(sorted(regions.items())) if plain else regions, ignored[0] if ignored else None)


def _path(index: Path, written: str) -> Path:
    """Resolve a path from dataset.json. A file copied from a Mac may have its accents in another Unicode form."""
    written = written.replace("\\", "/")
    paths = [index.parent / text for text in (written, *(unicodedata.normalize(f, written) for f in ("NFC", "NFD")))]
    return next((path for path in paths if path.exists()), paths[0])


def _decathlon_entries(fields: dict[str, Any], index: Path) -> list[Entry]:
    listed = fields.get("training")
    if not isinstance(listed, list):
        raise UserError(f"{index} needs a 'training' list (Decathlon), or 'channel_names' and 'file_ending' (nnU-Net)")
    entries = []
    for number, entry in enumerate(listed, 1):
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("image", "label")):
            raise UserError(f"{index}: training entry {number} needs an 'image' path and a 'label' path")
        image = _path(index, entry["image"])
        entries.append(Entry(image.name, (image,), _path(index, entry["label"])))
    return entries


def _nnunet_entries(fields: dict[str, Any], index: Path) -> list[Entry]:
    if "dataset" in fields:
        return _listed_entries(fields["dataset"], index)
    ending, names = fields.get("file_ending"), fields.get("channel_names", fields.get("modality"))
    if (
        not isinstance(ending, str)
        or (ending := "." + ending.lower().lstrip(".")) not in NIFTI_ENDINGS + PICTURE_ENDINGS
    ):
        raise UserError(
            f"{index}: 'file_ending' is {ending!r}; expected one of {', '.join(NIFTI_ENDINGS + PICTURE_ENDINGS)}"
        )
    if not isinstance(names, (dict, list)) or not names:
        raise UserError(f'{index} needs \'channel_names\' with one entry per channel, such as {{"0": "CT"}}')

    labels = _files_by_stem(index.parent / "labelsTr", ending)
    images: dict[str, dict[int, Path]] = {case: {} for case in labels}
    for stem, path in _files_by_stem(index.parent / "imagesTr", ending).items():
        if not (match := re.fullmatch(r"(.+)_([0-9]{4})", stem)):
            raise UserError(f"{path} does not name its channel; nnU-Net's layout calls the first {stem}_0000{ending}")
        if int(match[2]) >= len(names):
            raise UserError(f"{path} is channel {int(match[2])}, but 'channel_names' in {index} has {len(names)}")
        images.setdefault(match[1], {})[int(match[2])] = path
    # One colour picture holds all of a case's channels.
    files = 1 if ending in PICTURE_ENDINGS and all(set(found) <= {0} for found in images.values()) else len(names)
    entries = []
    for case, found in sorted(images.items()):
        paths = (found.get(n, index.parent / "imagesTr" / f"{case}_{n:04}{ending}") for n in range(files))
        entries.append(Entry(case, tuple(paths), labels.get(case, index.parent / "labelsTr" / f"{case}{ending}")))
    # Nothing else would tell that both files of a case are gone.
    if (count := _as_int(fields.get("numTraining"))) not in (None, len(entries)):
        raise UserError(f"{index} has 'numTraining' {count}, but the folders hold {len(entries)} cases as *{ending}")
    return entries


def _files_by_stem(folder: Path, ending: str) -> dict[str, Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; nnU-Net's layout has imagesTr and labelsTr beside dataset.json")
    paths = (path for path in sorted(folder.iterdir()) if path.name.lower().endswith(ending) and path.name[0] != ".")
    return {unicodedata.normalize("NFC", path.name[: -len(ending)]): path for path in paths}


def _listed_entries(listed: Any, index: Path) -> list[Entry]:
    """nnU-Net's other form, in which dataset.json gives each case's paths."""
    if not isinstance(listed, dict):
        raise UserError(f"{index}: 'dataset' must map each case's name to its 'images' and 'label'")
    entries = []
    for case, entry in sorted(listed.items()):
        images, label = (entry.get("images"), entry.get("label")) if isinstance(entry, dict) else (None, None)
        if not (isinstance(images, list) and images and all(isinstance(path, str) for path in (*images, label))):
            raise UserError(f"{index}: the case {case!r} needs an 'images' list of paths and a 'label' path")
        entries.append(Entry(case, tuple(_path(index, path) for path in images), _path(index, str(label))))
    return entries
