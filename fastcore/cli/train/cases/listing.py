"""Finds the cases of a folder in the layout of the Medical Segmentation Decathlon, a MONAI data list, or nnU-Net."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastcore.cli.common.errors import UserError
from fastcore.cli.common.json_files import as_int, read_json
from fastcore.cli.scans import ENDINGS, MAX_CHANNELS, read_header, split_channel, split_ending
from fastcore.cli.scans.declared_labels import declared_labels
from fastcore.cli.scans.labels import Labels

MAX_CASES = 200_000

# Keys with which other tools split the cases, weigh them or change their labels. This command would not obey them.
_REFUSED_KEYS = re.compile(r"val|valid|validate|validating|folds|splits?|ignore_(label|index)|label_map(ping)?")
_SPLIT_WORDS = re.compile(r"(?<![a-z])(val(id(at(e|ion|ing))?)?|folds?|splits?)(?![a-z])")  # as in val_list or fold0
_FOLD_LIST = re.compile(r"(train|validation)_fold[0-9]+")  # as MONAI's DynUNet pipeline writes them
_REFUSED_ENTRY_KEYS = re.compile(r"folds?|split|subset|weight|(image|label)s?_?[0-9]*")
# nnU-Net's own readers. All give what this command does: images and labels that match in world space.
_KNOWN_READERS = re.compile(r"(Nibabel|SimpleITK)IO(WithReorient)?|NaturalImage2DIO|Tiff3DIO")


@dataclass(frozen=True)
class Entry:
    name: str
    images: tuple[Path, ...]  # each holds one channel or more
    label: Path
    fold: int | None = None
    is_validation: bool = False  # whether it is from the 'validation' list


@dataclass(frozen=True)
class Listing:
    index: Path  # dataset.json, or the data list
    name: str
    credit: str
    labels: Labels | None
    channel_names: tuple[str, ...]  # empty if none are declared
    entries: list[Entry]
    fold_lists: dict[str, set[tuple[Path, ...]]]  # for a key such as 'validation_fold0', the images of its cases


def read_listing(data: Path, plain: bool = False) -> Listing:
    """`data` is a folder with a dataset.json, or a JSON file. `plain` passes over the keys that split the cases."""
    index = data if data.is_file() and data.suffix.lower() == ".json" else data / "dataset.json"
    if not index.is_file():
        problem = "has no dataset.json" if data.is_dir() else "is not a folder"
        raise UserError(f"{data} {problem}; DATA must be a folder with dataset.json, or a data list's .json file")
    fields = read_json(index)
    if not isinstance(fields, dict):
        raise UserError(f"{index} must hold an object with 'labels', and 'training' or 'file_ending'")
    if plain:
        fields = _plain(fields)
    _check_keys(fields, index)
    channel_names = _channel_names(fields, index)
    labels = declared_labels(fields, index)
    by_value = labels is None or all(as_int(key) is not None for key in fields["labels"])
    lists = {
        key: _entries_in_list(listed, key, index, len(channel_names))
        for key, listed in fields.items()
        if _FOLD_LIST.fullmatch(key)
    }
    if "dataset" in fields and "training" not in fields:
        entries = _entries_by_name(fields["dataset"], index)
    elif "file_ending" in fields and not (by_value and "training" in fields):
        entries = _entries_in_folders(fields, index, channel_names)
    else:
        entries = _entries_in_list(fields.get("training", [] if lists else None), "training", index, len(channel_names))
    if fields.get("validation"):
        entries += _entries_in_list(fields["validation"], "validation", index, len(channel_names))
    known = {entry.images for entry in entries}
    entries += {each.images: each for listed in lists.values() for each in listed if each.images not in known}.values()
    _check_entries(entries, index)
    credit = ". ".join(str(fields[key]).strip(". ") for key in ("reference", "licence", "license") if fields.get(key))
    name = str(fields.get("name") or index.resolve().parent.name)
    fold_lists = {key: {entry.images for entry in listed} for key, listed in lists.items()}
    return Listing(index, name, credit, labels, channel_names, _named_apart(entries), fold_lists)


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    kept = {
        key: value
        for key, value in fields.items()
        if not (key in ("validation", "overwrite_image_reader_writer") or _splits_or_relabels(key, value))
    }
    if isinstance(listed := kept.get("training"), list) and all(isinstance(entry, dict) for entry in listed):
        kept["training"] = [{key: entry.get(key) for key in ("image", "label")} for entry in listed]
    return kept


def _splits_or_relabels(key: str, value: Any) -> bool:
    """Whether a key other than 'validation' and 'labels' themselves looks as if it did."""
    if key in ("validation", "labels") or value in (None, [], {}):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.strip()).lower()
    if words in ("validation", "labels") or _REFUSED_KEYS.fullmatch(words):
        return True
    return isinstance(value, (list, dict)) and bool(_SPLIT_WORDS.search(words))


def _check_keys(fields: dict[str, Any], index: Path) -> None:
    for key, value in fields.items():
        if _splits_or_relabels(key, value) and not _FOLD_LIST.fullmatch(key):
            raise UserError(
                f"{index} has the key {key!r}, which this command would not obey; it reads the split from "
                "'validation', 'validation_fold0' and so on, or each case's 'fold', and the classes from 'labels'. "
                "Rename or remove the key"
            )
    if (reader := fields.get("overwrite_image_reader_writer")) and not _KNOWN_READERS.fullmatch(str(reader)):
        raise UserError(f"{index} names the reader {reader!r}, which is not nnU-Net's own; convert the files to NIfTI")


def _channel_names(fields: dict[str, Any], index: Path) -> tuple[str, ...]:
    names = fields.get("channel_names", fields.get("modality"))
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=lambda key: as_int(key) or 0)]
    if not isinstance(names, list):
        return (names,) if isinstance(names, str) else ()
    if len(names) > MAX_CHANNELS:
        raise UserError(f"{index} names {len(names):,} channels, but the limit is {MAX_CHANNELS:,}")
    return tuple(map(str, names))


def _check_count(count: int, index: Path) -> None:
    if count > MAX_CASES:
        raise UserError(f"{index} has {count:,} cases, but the limit is {MAX_CASES:,}; train on a part of them")


def _check_entries(entries: list[Entry], index: Path) -> None:
    _check_count(len(entries), index)
    if len(entries) < 2:
        raise UserError(f"{index.parent} needs two cases or more, so that one can be held out; it has {len(entries)}")
    seen = set()
    for entry in entries:
        if (paths := tuple(map(os.path.normpath, entry.images))) in seen:
            raise UserError(f"{index} lists {entry.images[0].name} twice, so it could be both trained on and held out")
        seen.add(paths)


def _named_apart(entries: list[Entry]) -> list[Entry]:
    """Where each case has a folder of its own, the files often have one name. Folders are added until they differ."""
    for depth in range(2, max(len(entry.images[0].parts) for entry in entries) + 1):
        counts = Counter(entry.name for entry in entries)
        if len(counts) == len(entries):
            break
        entries = [
            replace(entry, name="/".join(entry.images[0].parts[-depth:])) if counts[entry.name] > 1 else entry
            for entry in entries
        ]
    return entries


def _path(index: Path, written: str) -> Path:
    """Resolve a path from dataset.json. A file copied from a Mac may have its accents in another Unicode form."""
    written = written.replace("\\", "/")
    spellings = dict.fromkeys((written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD"))))
    paths = [index.parent / text for text in spellings]
    return paths[0] if len(paths) == 1 else next((path for path in paths if path.exists()), paths[0])


def _entry(name: str | None, fields: Any, image_key: str, where: str, index: Path) -> Entry:
    """One case's object in dataset.json. `where` says which, for errors."""
    images, label = (fields.get(image_key), fields.get("label")) if isinstance(fields, dict) else (None, None)
    images = [images] if isinstance(images, str) else images
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    if not (isinstance(images, list) and images and all(isinstance(path, str) and path for path in (*images, label))):
        raise UserError(f"{index}: {where} needs an {image_key!r} path, or a list of them, and one 'label' path")
    if len(images) > MAX_CHANNELS:
        raise UserError(f"{index}: {where} has {len(images):,} channels, but the limit is {MAX_CHANNELS:,}")
    for key in sorted(fields.keys() - {image_key, "label", "fold"}):
        values = fields[key] if isinstance(fields[key], list) else [fields[key]]
        if _REFUSED_ENTRY_KEYS.fullmatch(key.strip().lower()) or any(split_ending(str(v))[1] for v in values):
            raise UserError(
                f"{index}: {where} has the key {key!r}, which this command would not obey; "
                f"list further channels under {image_key!r}, give the split as 'fold', or remove the key"
            )
    fold = as_int(fields.get("fold"))
    if fold is None and "fold" in fields:
        raise UserError(f"{index}: {where} has the 'fold' {fields['fold']!r}; expected a whole number")
    paths = tuple(_path(index, path) for path in images)
    return Entry(name or paths[0].name, paths, _path(index, str(label)), fold)


def _entries_in_list(listed: Any, key: str, index: Path, channels: int) -> list[Entry]:
    if not isinstance(listed, list):
        other = ", or 'channel_names' and 'file_ending' (nnU-Net)" if key == "training" else ""
        raise UserError(f"{index} needs a {key!r} list of each case's 'image' and 'label'{other}")
    _check_count(len(listed), index)
    entries = (_entry(None, each, "image", f"{key} entry {number}", index) for number, each in enumerate(listed, 1))
    return [replace(each, images=_with_suffixes(each, channels), is_validation=key == "validation") for each in entries]


def _with_suffixes(entry: Entry, channels: int) -> tuple[Path, ...]:
    """nnU-Net v1 lists a.nii.gz for the files a_0000.nii.gz, a_0001.nii.gz and so on."""
    listed = entry.images[0]
    if len(entry.images) > 1 or listed.exists():
        return entry.images
    stem, ending = split_ending(listed.name)
    paths: list[Path] = []
    while (path := _path(listed, f"{stem}_{len(paths):04}{ending}")).exists() or len(paths) < channels:
        paths.append(path)
    return tuple(paths) if any(path.exists() for path in paths) else entry.images


def _entries_by_name(listed: Any, index: Path) -> list[Entry]:
    """nnU-Net's other form, in which dataset.json gives each case's paths."""
    if not isinstance(listed, dict):
        raise UserError(f"{index}: 'dataset' must map each case's name to its 'images' and 'label'")
    _check_count(len(listed), index)
    return [_entry(name, each, "images", f"the case {name!r}", index) for name, each in sorted(listed.items())]


def _entries_in_folders(fields: dict[str, Any], index: Path, names: tuple[str, ...]) -> list[Entry]:
    ending = fields["file_ending"]
    if not isinstance(ending, str) or (ending := "." + ending.lower().lstrip(".")) not in ENDINGS:
        raise UserError(f"{index}: 'file_ending' is {ending!r}; expected one of {', '.join(ENDINGS)}")
    if not names:
        raise UserError(f'{index} needs \'channel_names\' with one entry per channel, such as {{"0": "CT"}}')

    labels = _files_by_stem(index.parent / "labelsTr", ending)
    images: dict[str, dict[int, Path]] = {case: {} for case in labels}
    for stem, path in _files_by_stem(index.parent / "imagesTr", ending).items():
        case, channel = split_channel(stem)
        if channel is None:
            raise UserError(f"{path} does not name its channel; nnU-Net's layout calls the first {stem}_0000{ending}")
        if channel >= len(names):
            raise UserError(f"{path} is channel {channel}, but 'channel_names' in {index} has {len(names)}")
        images.setdefault(case, {})[channel] = path
    # One file, such as a colour picture, may hold all of a case's channels.
    firsts = [found[0] for found in images.values() if set(found) == {0}]
    has_others = any(set(found) - {0} for found in images.values())
    files = 1 if firsts and not has_others and _may_hold_all_channels(firsts[0]) else len(names)
    entries = []
    for case, found in sorted(images.items()):
        paths = (found.get(n, index.parent / "imagesTr" / f"{case}_{n:04}{ending}") for n in range(files))
        entries.append(Entry(case, tuple(paths), labels.get(case, index.parent / "labelsTr" / f"{case}{ending}")))
    # Nothing else would tell that both files of a case are gone.
    if (count := as_int(fields.get("numTraining"))) not in (None, len(entries)):
        raise UserError(f"{index} has 'numTraining' {count}, but the folders hold {len(entries)} cases as *{ending}")
    return entries


def _may_hold_all_channels(path: Path) -> bool:
    try:
        header = read_header(path)
    except UserError:  # reported with its case
        return True
    return header.channels > 1 or not header.positioned


def _files_by_stem(folder: Path, ending: str) -> dict[str, Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; nnU-Net's layout has imagesTr and labelsTr beside dataset.json")
    paths = (path for path in sorted(folder.iterdir()) if path.name.lower().endswith(ending) and path.name[0] != ".")
    return {unicodedata.normalize("NFC", path.name[: -len(ending)]): path for path in paths}
