"""Runs the `evaluate` command."""

from __future__ import annotations

import argparse
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from fastcore.cli import scans
from fastcore.cli.common.errors import Ending, UserError
from fastcore.cli.common.job import Job
from fastcore.cli.common.json_files import read_json
from fastcore.cli.common.list_names import list_names
from fastcore.cli.common.memory import explaining_failures
from fastcore.cli.common.read_ahead import read_ahead
from fastcore.cli.common.results import claimed_folder, write_json, writing_whole
from fastcore.cli.evaluate.matching import LabelMaps, Match, match_cases, read_label_maps
from fastcore.cli.evaluate.picture import save_picture, worst_slice
from fastcore.cli.evaluate.report import CaseScores, as_csv, as_table, class_names, summarise
from fastcore.cli.evaluate.scoring import score_case
from fastcore.cli.scans.declared_labels import declared_labels
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.loading import CHECKPOINT

FORMAT_VERSION = 1
METRICS, TABLE, PICTURE = "metrics.json", "cases.csv", "worst_cases.png"
WORST_CASES = 5

Reader = Callable[[Match], LabelMaps]


@explaining_failures("scoring", "free some, or crop the label maps")
def evaluate(args: argparse.Namespace, job: Job, held: ExitStack) -> None:
    matches = match_cases(args.predictions, args.labels, args.out / PICTURE)
    labels = _classes(args.dataset, args.labels)
    images = {case.name: case.paths[0] for case in scans.find_images(args.images, 1)} if args.images else None
    held.enter_context(claimed_folder(args.out))
    _refuse_earlier_results(args.out, args.overwrite)

    unlabelled = [match.name for match in matches if not match.labels]
    missing = [match.name for match in matches if not match.predictions]
    wanted = [match for match in matches if match.labels and (match.predictions or not args.only_predicted)]
    read = functools.partial(read_label_maps, labels=labels, by_index=args.match_by_index)
    cases, problems = _score_cases(wanted, read, labels, args.tolerance)
    if not cases:
        raise UserError("no case could be scored")
    names = class_names(cases, labels.regions)
    summary = summarise(cases, names)
    notes = {"missing_predictions": missing, "predictions_without_label": unlabelled, "problems": problems}
    settings = {"tolerance_mm": args.tolerance, "only_predicted": args.only_predicted}

    (args.out / METRICS).unlink(missing_ok=True)  # written last, so that it is never beside another run's files
    with writing_whole(args.out / TABLE) as partial:  # Excel needs the byte-order mark to read UTF-8
        partial.write_bytes(as_csv(cases, names).encode("utf-8-sig", "backslashreplace"))
    _draw_worst_cases(args.out / PICTURE, cases, read, labels, images)
    write_json(args.out / METRICS, {"format_version": FORMAT_VERSION, **settings, **summary, **notes})

    print(as_table(summary))
    print(f"scored {len(cases)} case(s); the results are in {args.out}", flush=True)
    _warn_of_what_is_left_out(summary, unlabelled, missing if args.only_predicted else [])
    if problems:
        raise Ending(f"error: {_describe_problems(len(wanted), cases, [] if args.only_predicted else missing)}")


def _classes(given: Path | None, labels: Path) -> Labels:
    """Those of --dataset, or of a dataset.json beside the folder of the labels. With neither, none is declared."""
    index = given or (labels if labels.is_dir() else labels.parent).absolute().parent / "dataset.json"
    if given is None and not index.is_file():
        return Labels({})
    try:
        if not isinstance(fields := read_json(index), dict):
            raise UserError(f"{index} must hold an object with 'labels'")
        # With a 'training' key, 'labels' may be in the Decathlon's form as well as in nnU-Net's.
        declared = declared_labels({"training": [], **fields}, index)
        if declared is None and given:
            raise UserError(f"{index} has no 'labels'")
    except UserError as error:
        if given:
            raise
        warnings.warn(f"each label value is scored as a class, since {error}", stacklevel=1)
        return Labels({})
    if declared:
        print(f"the classes are those of {index}")
    return declared or Labels({})


def _refuse_earlier_results(folder: Path, overwrite: bool) -> None:
    if (folder / CHECKPOINT).exists():
        raise UserError(f"{folder} holds a run, with a {METRICS} of its own; pass --out {folder / 'evaluation'}")
    if not overwrite and (found := [name for name in (METRICS, TABLE, PICTURE) if (folder / name).exists()]):
        raise UserError(f"{folder} already holds {', '.join(found)}; choose another --out, or pass --overwrite")


def _score_cases(
    matches: Sequence[Match], read: Reader, labels: Labels, tolerance: float
) -> tuple[list[CaseScores], dict[str, str]]:
    """The cases whose label can be read, and what went wrong, by the name of the case."""
    cases, problems = [], {}
    reads = read_ahead(read, matches)
    for match, reading in tqdm(reads, "scoring", len(matches), leave=False, unit="case", disable=None):
        try:
            maps = reading.result()
        except UserError as error:
            problem: str | None = str(error)
        else:
            cases.append(CaseScores(match, score_case(maps, labels.regions, tolerance), problem := maps.problem))
        if problem is not None:
            problems[match.name] = problem
            if match.predictions:  # the missing ones may be many, and get one line at the end
                tqdm.write(f"error: {problem}", sys.stderr)
    return cases, problems


def _draw_worst_cases(
    path: Path, cases: Sequence[CaseScores], read: Reader, labels: Labels, images: dict[str, Path] | None
) -> None:
    def badness(case: CaseScores) -> tuple[bool, float]:
        # Without any labelled voxel there is no Dice, and all that is predicted is wrong.
        return case.problem is not None, float(not case.classes) if case.mean_dice is None else case.mean_dice

    slices = []
    for case in sorted(cases, key=badness)[:WORST_CASES]:
        name, maps = case.match.name, read(case.match)
        score = "no foreground" if case.mean_dice is None else f"Dice {case.mean_dice:.3f}"
        title = f"{name if len(name) < 32 else '...' + name[-28:]}\n{'no usable prediction' if case.problem else score}"
        slices.append(worst_slice(title, maps, None if images is None else _first_channel(images, name, maps.header)))
    with writing_whole(path) as partial:
        save_picture(partial, slices, {region[0]: name for region, name in labels.regions.items() if len(region) == 1})


def _first_channel(images: dict[str, Path], name: str, like: scans.Header) -> np.ndarray | None:
    try:
        if (path := images.get(name, images.get(f"{name}_0000"))) is None:
            raise UserError("--images holds no scan of that name")
        return scans.align(scans.read_image(path), like).voxels[0]
    except UserError as error:
        warnings.warn(f"{name} is drawn without its image: {error}", stacklevel=1)
        return None


def _warn_of_what_is_left_out(summary: dict[str, Any], unlabelled: list[str], unpredicted: list[str]) -> None:
    stray = [key for key, each in summary["classes"].items() if each["false_positive_cases"] and not each["cases"]]
    for what, names in (
        ("prediction(s) with no label", unlabelled),
        ("label(s) with no prediction", unpredicted),
        ("predicted class(es) that no label contains", stray),
    ):
        if names:
            print(f"warning: the means leave out {len(names)} {what}: {list_names(names)}", file=sys.stderr)


def _describe_problems(wanted: int, cases: Sequence[CaseScores], missing: list[str]) -> str:
    unusable = sum(bool(case.problem and case.match.predictions) for case in cases)
    parts = {
        f"label(s) have no prediction and score 0 ({list_names(missing)}; --only-predicted skips them)": len(missing),
        "prediction(s) cannot be used and score 0": unusable,
        "label(s) cannot be used and are left out": wanted - len(cases),
    }
    return "; ".join(f"{count} {text}" for text, count in parts.items() if count)
