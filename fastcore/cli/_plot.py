"""Draws training.png: the loss curve, and a predicted slice beside its label."""

from __future__ import annotations

import textwrap

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fastcore.cli._task import Task


def plot(task: Task, losses: list[float], prediction: np.ndarray, label: np.ndarray, title: str) -> Figure:
    """`prediction` and `label` are the first held-out case's label maps, with i + 1 for channel i."""
    case = task.held_out[0]
    image = case.image[0]
    if label.ndim == 3:  # across the thinnest axis, the slice with the most foreground
        axis = int(np.argmin(label.shape))
        best = int(np.moveaxis(label > 0, axis, 0).sum((1, 2)).argmax())
        image, label, prediction = (volume.take(best, axis) for volume in (image, label, prediction))
    colours = matplotlib.colormaps["tab10"]((np.arange(len(task.labels.regions) + 1)) % 10, alpha=0.55)
    colours[0] = 0

    # Names come from the user's files, and a "$" in one is not the start of a formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(12, 4.6), layout="constrained")
        curve, *panels = figure.subplots(1, 3)
        curve.plot(range(1, len(losses) + 1), losses, linewidth=0.8, marker="." if len(losses) < 20 else None)
        curve.set(title="Dice + BCE loss", xlabel="step", ylim=(0, None))
        for panel, name, classes in zip(panels, ("prediction", "label"), (prediction, label), strict=True):
            panel.imshow(image.T, cmap="gray", origin="lower")
            panel.imshow(colours[classes.T], origin="lower", interpolation="nearest")
            panel.set(title=f"{case.name}: {name}", xticks=[], yticks=[])
        names = list(task.labels.regions.values())[:10]  # the colours repeat after that
        handles = [Patch(color=colours[number]) for number in range(1, len(names) + 1)]
        panels[1].legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
        figure.suptitle(title)
        figure.supxlabel(textwrap.fill(task.credit, 170), fontsize="x-small")
    return figure
