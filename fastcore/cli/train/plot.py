"""Draws training.png: the loss and the held-out Dice, and a predicted slice beside its label."""

from __future__ import annotations

import textwrap
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fastcore.cli.train.cases.task import Task
from fastcore.cli.train.validation import Preview


def plot(task: Task, losses: list[float], validations: list[dict[str, Any]], preview: Preview, title: str) -> Figure:
    """`validations` has the "step" and "mean_dice" of each."""
    scored = [each for each in validations if each["mean_dice"] is not None]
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
