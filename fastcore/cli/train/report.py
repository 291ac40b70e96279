"""Writes a finished run's metrics.json and training.png, and prints its summary."""

from __future__ import annotations

import textwrap

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fastcore.cli.common.results import write_json, writing_whole
from fastcore.cli.info import version
from fastcore.cli.stored_run.loading import FIGURE, FORMAT_VERSION, METRICS
from fastcore.cli.train.loop import Trainer
from fastcore.cli.train.validation import Preview

PHASES = ("setup", "data", "model", "loss", "optimizer", "other", "validation")


def report(trainer: Trainer, backends: str, preview: Preview) -> None:
    folder, task, last, best = trainer.folder, trainer.task, trainer.validations[-1], trainer.best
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
    figure = _plot(trainer, preview, f"{task.name}: held-out mean Dice {score}")
    with writing_whole(folder / FIGURE) as partial:
        figure.savefig(partial, format="png", dpi=120)
    print(f"held-out mean Dice {score}, backend {backends}")
    if best is not last:
        print(f"best.pt is from epoch {best['epoch']}, with {best['mean_dice']:.3f}")
    print("seconds in", ", ".join(f"{phase} {seconds[phase]:.2f}" for phase in PHASES))
    print(f"a step takes {per_step['whole']:.2f} ms, of which {per_step['outside_model']:.2f} ms is outside the model")
    print(f"results are in {folder}")


def _plot(trainer: Trainer, preview: Preview, title: str) -> Figure:
    """The loss and the held-out Dice, and a predicted slice beside its label."""
    task, losses = trainer.task, trainer.losses
    scored = [each for each in trainer.validations if each["mean_dice"] is not None]
    colours = matplotlib.colormaps["tab10"]((np.arange(len(task.labels.regions) + 1)) % 10, alpha=0.55)
    colours[0] = 0

    # Names come from the user's files, and a "$" in one is not the start of a formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(12, 4.6), layout="constrained")
        curve, *panels = figure.subplots(1, 3)
        curve.plot(range(1, len(losses) + 1), losses, linewidth=0.8, marker="." if len(losses) < 20 else None)
        curve.plot([each["step"] for each in scored], [each["mean_dice"] for each in scored], marker="o")
        curve.set(xlabel="step", ylim=(0, None))
        curve.legend(["training loss", "held-out mean Dice"], loc="center right", fontsize="small")
        for panel, name, classes in zip(
            panels, ("prediction", "label"), (preview.prediction, preview.label), strict=True
        ):
            panel.imshow(preview.image.T, cmap="gray", origin="lower", aspect=preview.aspect)
            panel.imshow(colours[classes.T], origin="lower", interpolation="nearest", aspect=preview.aspect)
            panel.set(title=f"{preview.name}: {name}", xticks=[], yticks=[])
        names = list(task.labels.regions.values())[:10]  # the colours repeat after that
        handles = [Patch(color=colours[number]) for number in range(1, len(names) + 1)]
        panels[1].legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
        figure.suptitle(title)
        figure.supxlabel(textwrap.fill(task.credit, 170), fontsize="x-small")
    return figure
