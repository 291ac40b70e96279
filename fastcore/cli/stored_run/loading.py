"""Loads a run that any version of the train command stored."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastcore.cli.common.errors import UserError, one_line
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.migration import migrated
from fastcore.cli.stored_run.networks import build_network
from fastcore.cli.stored_run.plan import Plan
from fastcore.cli.stored_run.segmenter import Segmenter
from fastcore.training import read_checkpoint

FORMAT_VERSION = 2  # of the first three files below
CHECKPOINT, BEST, METRICS, FIGURE = "checkpoint.pt", "best.pt", "metrics.json", "training.png"


@dataclass(frozen=True)
class Run:
    """All that a prediction needs::

    run = load_run(folder)
    image, placement = run.plan.prepare(scan.voxels, scan.header.affine)
    values = run.labels.to_values(run.segmenter()(image, placement))  # (1, x, y, z)
    """

    path: Path  # the file that the weights are from
    config: dict[str, Any]
    plan: Plan
    labels: Labels
    network: nn.Module  # in evaluation mode

    @property
    def channels(self) -> int:
        """How many an image must have."""
        return self.config["network"]["in_channels"]

    def segmenter(self, mirror: bool = False, stock: bool = False) -> Segmenter:
        """`mirror` averages over `plan.mirror_axes`, which may be empty. Other axes could swap left and right."""
        softmax, axes = self.config["activation"] == "softmax", self.plan.mirror_axes if mirror else ()
        return Segmenter(self.network, self.labels, self.config["patch_size"], softmax, axes, stock)


def load_run(run: Path, weights: str | None = None, device: torch.device | str = "cpu") -> Run:
    """Load a run's folder, or one of its checkpoints.

    Args:
        run: the folder, or a checkpoint's path.
        weights: "best" or "last". By default, best.pt if the folder has one.
        device: where to put the network.
    """
    path = run
    if not run.is_file():
        path = run / (BEST if weights == "best" or (weights is None and (run / BEST).is_file()) else CHECKPOINT)
        if not path.is_file():
            problem = f"has no {path.name}" if run.is_dir() else "does not exist"
            raise UserError(f"{run} {problem}; expected the --out folder of the train command")
    checkpoint = read_run_file(path)
    with _reporting_damage(path):
        config = checkpoint["config"]
        network = build_network(config)
        network.load_state_dict(checkpoint["model"])
        plan, labels = Plan(**config["plan"]), Labels.from_config(config["labels"])
    return Run(path, config, plan, labels, network.to(device).eval())


def read_run_file(path: Path) -> dict[str, Any]:
    """The contents of checkpoint.pt or best.pt, in today's form."""
    try:
        checkpoint = read_checkpoint(path)
    except ValueError as error:
        raise UserError(str(error)) from None
    version = checkpoint.get("format_version")
    if not isinstance(version, int) or not isinstance(checkpoint.get("config"), dict):
        raise UserError(f"{path} was not written by the train command, so it does not say how to use its weights")
    if version > FORMAT_VERSION:
        raise UserError(f"{path} is from a later release; upgrade fastcore-train to use it")
    with _reporting_damage(path):
        return migrated(checkpoint)


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        problem = f"{type(error).__name__}: {one_line(error)[:200]}"
        raise UserError(f"{path} is not as the train command wrote it ({problem})") from None
