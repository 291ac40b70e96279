"""Decides whether a checkpoint belongs to this run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fastcore.cli._errors import UserError
from fastcore.cli._outputs import FORMAT_VERSION
from fastcore.cli._task import Task
from fastcore.training import read_checkpoint

PROGRESS_VERSION = 1

_FLAGS = ("epochs", "batch_size", "lr", "patch_size", "seed", "amp", "stock")


def data_fingerprint(task: Task) -> dict[str, Any]:
    cases = task.all_training + task.all_held_out
    return {
        "labels": [[list(region) for region in task.labels.regions], task.labels.ignored],
        "cases": [[case.name, list(case.shape), case.checksum] for case in cases],
    }


def read_resumable(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"there is no {path} to resume from; check --out, or drop --resume to start a new run")
    try:
        checkpoint = read_checkpoint(path)
    except ValueError as error:
        raise UserError(str(error)) from None
    progress = checkpoint.get("progress")
    if not isinstance(progress, dict):
        raise UserError(f"{path} does not record a run's progress, so it cannot be resumed; choose another --out")
    if (checkpoint.get("format_version"), progress.get("version")) != (FORMAT_VERSION, PROGRESS_VERSION):
        raise UserError(f"{path} is from a later release; upgrade fastcore-train to resume it")
    return checkpoint


def check_same_run(checkpoint: dict[str, Any], path: Path, config: dict[str, Any], task: Task) -> None:
    saved, saved_data, data = checkpoint["config"], checkpoint["progress"]["data"], data_fingerprint(task)
    problem = None
    if saved_data["labels"] != data["labels"]:
        problem = "dataset.json declares other labels than the run had"
    elif len(saved_data["cases"]) != len(data["cases"]):
        problem = f"the run had {len(saved_data['cases'])} cases, but the data now has {len(data['cases'])}"
    elif changed := [
        (old[0], new[0]) for old, new in zip(saved_data["cases"], data["cases"], strict=True) if old != new
    ]:
        old, new = changed[0]
        problem = f"the case {old} has changed" if old == new else f"the run had the case {old} in place of {new}"
    elif keys := [key for key in _FLAGS if saved[key] != config[key]]:
        had, has = (" and ".join(_flag(key, settings[key]) for key in keys) for settings in (saved, config))
        problem = f"the run had {had}, but this command has {has}"
    elif saved["ranks"] != config["ranks"]:
        problem = f"the run had {saved['ranks']} process(es), but this job has {config['ranks']}"
    if problem:
        raise UserError(f"cannot resume from {path}: {problem}; restore that, or start a new run in another --out")


def _flag(key: str, value: Any) -> str:
    flag = "--" + key.replace("_", "-")
    if isinstance(value, bool):
        return flag if value else f"no {flag}"
    return " ".join(map(str, (flag, *value) if isinstance(value, (tuple, list)) else (flag, value)))
