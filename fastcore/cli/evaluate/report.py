"""Averages the cases' scores, and lays them out as JSON, as CSV and for the terminal."""

from __future__ import annotations

import csv
import io
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, fields
from typing import Any

from fastcore.cli.evaluate.matching import Match
from fastcore.cli.evaluate.scoring import ClassScores, Region

SCORES = ("dice", "hd95_mm", "surface_dice")


@dataclass(frozen=True)
class CaseScores:
    match: Match
    classes: dict[Region, ClassScores]
    problem: str | None  # why it was scored as an empty prediction

    @property
    def mean_dice(self) -> float | None:
        return _mean(scores.dice for scores in self.classes.values())


def class_names(cases: Sequence[CaseScores], declared: Mapping[Region, str]) -> dict[Region, str]:
    """The declared classes, and then the others that occur, which are named by their value."""
    others = sorted({region for case in cases for region in case.classes} - declared.keys())
    return {**declared, **{region: _key(region) for region in others}}


def summarise(cases: Sequence[CaseScores], names: Mapping[Region, str]) -> dict[str, Any]:
    """A class's score is the mean over the cases whose label contains it. The overall score is the mean of those."""
    classes: dict[str, dict[str, Any]] = {}
    for region, name in names.items():
        found = [case.classes[region] for case in cases if region in case.classes]
        classes[_key(region)] = {
            "name": name,
            **{score: _mean(getattr(each, score) for each in found) for score in SCORES},
            "cases": sum(each.labelled_voxels > 0 for each in found),
            "missed_cases": sum(each.predicted_voxels == 0 for each in found),
            "false_positive_cases": sum(each.labelled_voxels == 0 for each in found),
        }
    per_case = {
        case.match.name: {
            "mean_dice": case.mean_dice,
            "classes": {_key(region): asdict(case.classes[region]) for region in names if region in case.classes},
        }
        for case in cases
    }
    means = {f"mean_{score}": _mean(each[score] for each in classes.values()) for score in SCORES}
    return {**means, "classes": classes, "cases": per_case}


def as_csv(cases: Sequence[CaseScores], names: Mapping[Region, str]) -> str:
    """A row per case and class. Cases keep their file ending, so that no reader takes "007" or "1-2" for a number."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["case", "class", "name", *(field.name for field in fields(ClassScores)), "problem"])
    for case in cases:
        label, problem = case.match.labels[0], _as_text(case.problem or "")
        file_name = _as_text(f"{case.match.name}/" if label.is_dir() else label.name)
        rows = [
            [_key(region), _as_text(name), *astuple(case.classes[region])]
            for region, name in names.items()
            if region in case.classes
        ]
        writer.writerows([file_name, *row, problem] for row in rows or [["", "", None, None, None, 0, 0]])
    return text.getvalue()


def as_table(summary: Mapping[str, Any]) -> str:
    rows = [["class", "cases", "missed", "Dice", "HD95 (mm)", "surface Dice"]]
    for key, each in summary["classes"].items():
        name = key if each["name"] == key else f"{key} {each['name']}"
        rows.append([name, str(each["cases"]), str(each["missed_cases"]), *_cells(each[score] for score in SCORES)])
    rows.append(["mean", "", "", *_cells(summary[f"mean_{score}"] for score in SCORES)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)


def _cells(scores: Iterable[float | None]) -> list[str]:
    return ["-" if score is None else f"{score:.{digits}f}" for score, digits in zip(scores, (4, 2, 4), strict=True)]


def _key(region: Region) -> str:
    return "+".join(map(str, region))


def _mean(scores: Iterable[float | None]) -> float | None:
    present = [score for score in scores if score is not None]
    return statistics.fmean(present) if present else None


def _as_text(cell: str) -> str:
    """Spreadsheets run a cell that starts like a formula, even in quotes."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
