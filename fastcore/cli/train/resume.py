"""Decides whether a checkpoint belongs to this run."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

from fastcore.cli.common.errors import UserError
from fastcore.cli.stored_run.loading import read_run_file
from fastcore.cli.train.cases.task import Task
from fastcore.cli.train.settings import STORED_FLAGS

PROGRESS_VERSION = 3  # the checksums of earlier ones are from readers that have been corrected since


def data_fingerprint(task: Task) -> dict[str, Any]:
    cases = task.all_training + task.all_held_out
    return {
        "labels": [[list(region) for region in task.labels.regions], task.labels.ignored],
        "cases": [[case.name, list(case.shape), case.checksum] for case in cases],
        "held_out": len(task.all_held_out),
    }


def read_resumable(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"there is no {path} to resume from; check --out, or drop --resume to start a new run")
    checkpoint = read_run_file(path)
    progress = checkpoint.get("progress")
    if not isinstance(progress, dict):
        raise UserError(f"{path} does not record a run's progress, so it cannot be resumed; choose another --out")
    if progress.get("version") not in range(1, PROGRESS_VERSION + 1):
        raise UserError(f"{path} is from a later release; upgrade fastcore-train to resume it")
    return checkpoint


def check_same_flags(saved: dict[str, Any], path: Path, args: Namespace, ranks: int) -> None:
    """`saved` is the run's config. A flag that chose nothing but what the run's plan has is no change."""
    if args.data is None and not saved["demo"]:
        raise UserError(f"cannot resume from {path}: the run was not the demo; name its DATA again")
    planned = {"spacing": saved["plan"]["spacing"], "crop_zeros": saved["plan"]["crop_zeros"]}
    had = {key: planned.get(key, saved.get(key)) for key in STORED_FLAGS}
    given = {key: value for key in STORED_FLAGS if (value := getattr(args, key)) is not None}
    if given.get("epochs", 0) > saved["epochs"]:
        del given["epochs"]
    for key in {"patch_size", "spacing"} & given.keys():
        given[key] = given[key] * (len(saved["patch_size"]) if len(given[key]) == 1 else 1)
    if keys := [key for key in given if _words(had[key]) != _words(given[key])]:
        old, new = (" and ".join(_flag(key, settings[key]) for key in keys) for settings in (had, given))
        raise _refusal(path, f"the run had {old}, but this command has {new}")
    if saved["ranks"] != ranks:
        raise _refusal(path, f"the run had {saved['ranks']} process(es), but this job has {ranks}")


def check_same_data(checkpoint: dict[str, Any], path: Path, task: Task) -> None:
    saved, data = checkpoint["progress"]["data"], data_fingerprint(task)
    if saved["labels"] != data["labels"]:
        raise _refusal(path, "the data has other labels than the run had")
    if len(saved["cases"]) != len(data["cases"]):
        raise _refusal(path, f"the run had {len(saved['cases'])} cases, but the data now has {len(data['cases'])}")
    if saved["held_out"] != data["held_out"]:
        raise _refusal(path, f"the run held out {saved['held_out']} case(s), but the split now has {data['held_out']}")
    for (name, shape, checksum), new in zip(saved["cases"], data["cases"], strict=True):
        if Path(name).name != Path(new[0]).name:
            raise _refusal(path, f"the run had the case {name} in place of {new[0]}")
        if shape != new[1] or checksum not in (None, new[2]):
            is_older = checkpoint["progress"]["version"] < PROGRESS_VERSION
            other = ", or was misread by the version that started the run (see the changelog)" if is_older else ""
            raise _refusal(path, f"the case {name} has changed{other}")


def _refusal(path: Path, problem: str) -> UserError:
    return UserError(f"cannot resume from {path}: {problem}; restore that, or start a new run in another --out")


def _words(value: Any) -> list[str]:
    return list(map(str, value if isinstance(value, (tuple, list)) else [value]))


def _flag(key: str, value: Any) -> str:
    flag = "--" + key.replace("_", "-")
    if value is None or isinstance(value, bool):
        return flag if value else f"no {flag}"
    return " ".join([flag, *_words(value)])
