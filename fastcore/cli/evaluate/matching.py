"""Pairs each label with the prediction of the same name, and reads both onto one grid."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastcore.cli import scans
from fastcore.cli.common.errors import UserError
from fastcore.cli.common.list_names import list_names
from fastcore.cli.scans.labels import Labels
from fastcore.cli.scans.segments import segment_names

MAX_LABEL_VALUES = 2048  # in one file. An atlas has fewer, and a CT that was passed by mistake usually has more.


@dataclass(frozen=True)
class Match:
    """The files of one name. A case can be scored if it has one of each."""

    name: str
    predictions: tuple[Path, ...]
    labels: tuple[Path, ...]


@dataclass(frozen=True)
class LabelMaps:
    header: scans.Header  # of the grid that both are on
    prediction: np.ndarray  # (x, y, z), the user's own values
    label: np.ndarray
    values: list[int]  # those other than 0 that occur in either
    problem: str | None = None  # why there is no prediction, so that an empty one stands in for it


def match_cases(predictions: Path, labels: Path, own_picture: Path) -> list[Match]:
    """In order of name. Two single files are a pair whatever their names. `own_picture` is not taken for a scan."""
    predicted, labelled = (_files_by_name(path, own_picture) for path in (predictions, labels))
    if predictions.is_file() and labels.is_file():
        return [Match(next(iter(labelled)), (predictions,), (labels,))]
    if not predicted.keys() & labelled.keys():
        raise UserError(
            f"no prediction has the name of a label: {predictions} has {list_names(list(predicted))}, and {labels} has "
            f"{list_names(list(labelled))}; the names must be the same up to the file ending"
        )
    names = sorted(predicted if predictions.is_file() else labelled if labels.is_file() else {*predicted, *labelled})
    return [Match(name, tuple(predicted.get(name, ())), tuple(labelled.get(name, ()))) for name in names]


def read_label_maps(match: Match, labels: Labels, by_index: bool = False) -> LabelMaps:
    """Where the label is `labels.ignored`, both become background. Only a fault of the label raises `UserError`."""
    grid = own = scans.read_header(_only(match.labels))
    prediction, predicted_values, problem = None, set[int](), None
    try:
        if not match.predictions:
            raise UserError(f"{match.labels[0]} has no prediction")
        header = scans.read_header(_only(match.predictions))
        if (grid := scans.scoring_grid(own, header, by_index)) is not own:
            scans.check_label(own, grid, by_index)
        # Without declared classes, the names of the label's segments stand for them.
        names = labels if labels.regions else Labels({(value,): name for value, name in segment_names(own).items()})
        prediction = scans.read_label(header, grid, names, by_index).voxels[0]
        predicted_values = _values(prediction, match.predictions[0])
    except UserError as error:
        grid, prediction, problem = own, None, str(error)
    truth = scans.read_label(own, None if grid is own else grid, labels, by_index)
    label, ignored = truth.voxels[0], labels.ignored
    values = _values(label, match.labels[0])
    if prediction is None:
        prediction = np.zeros_like(label, np.uint8)
    if ignored in values:
        is_labelled = label != ignored
        prediction, label = prediction * is_labelled, label * is_labelled
    return LabelMaps(truth.header, prediction, label, sorted((values | predicted_values) - {0, ignored or 0}), problem)


def _files_by_name(path: Path, own_picture: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for case in scans.find_scans(path):
        if case.paths[0].resolve() != own_picture.resolve():
            files[case.name].append(case.paths[0])
    if not files:
        raise UserError(f"{path} holds no label maps; expected files that end in one of {', '.join(scans.ENDINGS)}")
    return files


def _only(paths: tuple[Path, ...]) -> Path:
    if len(paths) > 1:
        raise UserError(f"{paths[0]} and {paths[1].name} have the same name; move one of them out of the folder")
    return paths[0]


def _values(voxels: np.ndarray, path: Path) -> set[int]:
    values = scans.label_values(voxels)
    if len(values) > MAX_LABEL_VALUES:
        raise UserError(
            f"{path} has {len(values):,} different values, but the limit for a label map is {MAX_LABEL_VALUES:,}; "
            "check that it is not an image"
        )
    return set(values)
