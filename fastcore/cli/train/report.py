"""Writes a finished run's metrics.json and training.png, and prints its summary."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from fastcore.cli.common.results import write_json, writing_whole
from fastcore.cli.info import version
from fastcore.cli.stored_run.loading import FORMAT_VERSION, METRICS
from fastcore.cli.train.loop import Trainer
from fastcore.cli.train.outputs import FIGURE
from fastcore.cli.train.plot import plot
from fastcore.cli.train.validation import Preview

PHASES = ("setup", "data", "model", "loss", "optimizer", "other", "validation")


def report(folder: Path, trainer: Trainer, backends: str, preview: Preview) -> None:
    task, last, best = trainer.task, trainer.validations[-1], trainer.best
    seconds = {phase: round(trainer.stopwatch.seconds[phase], 4) for phase in PHASES}
    outside, steps = sum(seconds[phase] for phase in ("data", "loss", "optimizer")), len(trainer.losses)
    spans = {"whole": outside + seconds["model"], "outside_model": outside}
    per_step = {name: round(1000 * span / steps, 4) for name, span in spans.items()}
    dice = [
        {"label": values[0] if len(values) == 1 else list(values), "name": name, "dice": score}
        for (values, name), score in zip(task.labels.regions.items(), last["dice"], strict=True)
    ]
    held_out = [case.name for case in task.all_held_out]
    write_json(
        folder / METRICS,
        {
            "format_version": FORMAT_VERSION,
            "mean_dice": last["mean_dice"],
            "dice": dice,
            "best": best,
            "validations": trainer.validations,
            "backend": backends,
            "device": str(trainer.device),
            "seconds": seconds,
            "steps": steps,
            "step_ms": per_step,
            "data": {"name": task.name, "credit": task.credit, "split": task.split, "held_out": held_out},
            "config": trainer.config,
            "versions": {name: version(name) for name in ("fastcore-train", "torch", "monai")},
            "epoch_losses": np.reshape(trainer.losses, (trainer.config["epochs"], -1)).mean(1).tolist(),
        },
    )
    score = "undefined (no held-out case has a label)" if last["mean_dice"] is None else f"{last['mean_dice']:.3f}"
    figure = plot(task, trainer.losses, trainer.validations, preview, f"{task.name}: held-out mean Dice {score}")
    with writing_whole(folder / FIGURE) as partial:
        figure.savefig(partial, format="png", dpi=120)
    print(f"held-out mean Dice {score}, backend {backends}")
    if best is not last:
        print(f"best.pt is from epoch {best['epoch']}, with {best['mean_dice']:.3f}")
    print("seconds in", ", ".join(f"{phase} {seconds[phase]:.2f}" for phase in PHASES))
    print(f"a step takes {per_step['whole']:.2f} ms, of which {per_step['outside_model']:.2f} ms is outside the model")
    print(f"results are in {folder}")
