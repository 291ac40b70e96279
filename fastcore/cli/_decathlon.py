"""Reads and checks a folder in the layout of the Medical Segmentation Decathlon."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from tqdm import tqdm

from fastcore.cli._errors import UserError
from fastcore.cli._task import Case, Task, standardise

HELD_OUT_EVERY = 5


def read_decathlon(folder: Path) -> Task:
    index = folder / "dataset.json"
    if not index.is_file():
        problem = "has no dataset.json" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}; DATA must be a folder with dataset.json, imagesTr and labelsTr")
    try:
        listing = json.loads(index.read_bytes())  # from bytes, it detects a byte-order mark and UTF-16
    except ValueError as error:
        raise UserError(f"{index} is not valid JSON: {error}") from None
    if not isinstance(listing, dict):
        raise UserError(f"{index} must hold an object with 'labels' and 'training'")
    classes, pairs = _classes(listing, index), _pairs(listing, index)

    pool = ThreadPoolExecutor(4)
    try:
        reading = pool.map(lambda pair: _read_case(pair[0], pair[1], classes), pairs)
        cases = list(tqdm(reading, desc="reading", total=len(pairs), unit="case", leave=False, disable=None))
    finally:
        pool.shutdown(cancel_futures=True)
    for case in cases:
        if _kind(case) != _kind(cases[0]):
            raise UserError(f"{case.name} is {_kind(case)}, but {cases[0].name} is {_kind(cases[0])}")
    if all(case.label.shape[3:] == (1,) for case in cases):  # 2D images, saved as volumes of one slice
        cases = [Case(case.name, case.image[..., 0], case.label[..., 0]) for case in cases]

    return Task(
        name=str(listing.get("name") or folder.resolve().name),
        credit=". ".join(str(listing[key]).strip(". ") for key in ("reference", "licence") if listing.get(key)),
        classes=classes,
        training=[case for i, case in enumerate(cases) if i % HELD_OUT_EVERY],
        held_out=cases[::HELD_OUT_EVERY],
        epochs=20,
    )


def _kind(case: Case) -> str:
    return f"{case.image.ndim - 1}D with {len(case.image)} channel(s)"


def _classes(listing: dict[str, Any], index: Path) -> dict[int, str]:
    try:
        labels = {int(value): str(name) for value, name in listing["labels"].items()}
    except (KeyError, AttributeError, ValueError):
        example = '{"0": "background", "1": "tumour"}'
        raise UserError(f"{index} needs 'labels' that map each value to a name, such as {example}") from None
    labels.pop(0, None)
    if not labels:
        raise UserError(f"{index} declares no label other than the background, 0")
    return dict(sorted(labels.items()))


def _pairs(listing: dict[str, Any], index: Path) -> list[tuple[Path, Path]]:
    entries = listing.get("training")
    if not isinstance(entries, list) or len(entries) < 2:
        raise UserError(f"{index} needs a 'training' list of two cases or more, so that one can be held out")
    pairs: dict[Path, Path] = {}
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("image", "label")):
            raise UserError(f"{index}: training entry {number} needs an 'image' path and a 'label' path")
        image, label = (index.parent / entry[key].replace("\\", "/") for key in ("image", "label"))
        if image in pairs:
            raise UserError(f"{index} lists {image.name} twice, so it could be both trained on and held out")
        pairs[image] = label
    return list(pairs.items())


def _read_array(path: Path) -> np.ndarray:
    if not path.is_file():
        raise UserError(f"{path} is listed in dataset.json but does not exist")
    try:
        volume: Any = nibabel.load(path)
        array = volume.get_fdata(dtype=np.float32)
    except Exception as error:  # nibabel, gzip and zlib each have their own ways to refuse a file
        raise UserError(f"{path} is not a readable NIfTI file: {' '.join(str(error).split())}") from None
    if not np.isfinite(array).all():
        raise UserError(f"{path} contains NaN or infinite values")
    return array


def _read_case(image_path: Path, label_path: Path, classes: dict[int, str]) -> Case:
    image, values = _read_array(image_path), _read_array(label_path)
    while values.ndim > 3 and values.shape[-1] == 1:
        values = values[..., 0]
    if values.ndim not in (2, 3) or values.size == 0:
        raise UserError(f"{label_path} has shape {values.shape}; expected a 2D or 3D map of label values")
    # NIfTI keeps channels after the three axes of space.
    if image.shape[: values.ndim] != values.shape or image.shape[values.ndim : 3] not in ((), (1,)):
        raise UserError(f"{image_path} has shape {image.shape} but its label {label_path} has shape {values.shape}")
    image = np.moveaxis(image.reshape(*values.shape, -1), -1, 0)

    label = np.zeros(values.shape, np.uint8 if len(classes) < 256 else np.int32)
    for number, value in enumerate(classes, 1):
        label[np.abs(values - value) < 0.01] = number  # NIfTI's scale factors leave whole numbers slightly off
    if (undeclared := values[(label == 0) & (np.abs(values) >= 0.01)]).size:
        raise UserError(f"{label_path} contains the value {undeclared[0]:g}, but dataset.json declares {[0, *classes]}")
    return Case(image_path.name, standardise(image), label[None])
