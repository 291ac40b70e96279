"""Draws the worst cases: for each, the slice in which most voxels are wrong."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from nibabel.orientations import apply_orientation, io_orientation

from fastcore.cli.evaluate.matching import LabelMaps

_ERRORS = {"missed": "#3987e5", "extra": "#f08a24", "wrong class": "#e858c0"}
# The strong colours first, and no greys, which would vanish on a scan.
_PALETTE = matplotlib.colormaps["tab20"]([n for n in (*range(0, 20, 2), *range(1, 20, 2)) if n not in (14, 15)])


@dataclass(frozen=True)
class Slice:
    """Arrays of shape (rows, columns), with the top row first."""

    title: str
    label: np.ndarray
    prediction: np.ndarray
    image: np.ndarray | None
    aspect: float  # a pixel's height over its width


def worst_slice(title: str, maps: LabelMaps, image: np.ndarray | None) -> Slice:
    """The slice lies across the thickest voxels or, among equals, the shortest axis. `image` is (x, y, z)."""
    header = maps.header
    axis = min((2, 1, 0), key=lambda a: (header.shape[a] > 1, -round(header.spacing[a], 2), header.shape[a]))
    plane = tuple(each for each in range(3) if each != axis)
    wrong = np.count_nonzero(maps.prediction != maps.label, plane)
    index = int((wrong if wrong.any() else np.count_nonzero(maps.label, plane)).argmax())
    # A picture is shown as it is stored. In a scan, superior or else anterior is up.
    turn = np.array([[0, 1], [1, 1]])
    if header.positioned:
        world = io_orientation(header.affine)[list(plane)]
        up = world[:, 0].argmax()
        turn = np.array([[0, -sign] if each == up else [1, sign] for each, (_, sign) in enumerate(world)])

    def cut(volume: np.ndarray) -> np.ndarray:
        return apply_orientation(np.moveaxis(volume, axis, 0)[index], turn).copy()

    height, width = (header.spacing[plane[each]] for each in np.argsort(turn[:, 0]))
    where = f"\nslice {index} of axis {axis}" if header.shape[axis] > 1 else ""
    return Slice(
        title + where, cut(maps.label), cut(maps.prediction), None if image is None else cut(image), height / width
    )


def save_picture(path: Path, slices: Sequence[Slice], names: dict[int, str]) -> None:
    """A column for each case, with its label, its prediction and their difference. `names` are those of the values."""
    shown = {value for each in slices for part in (each.label, each.prediction) for value in np.unique(part).tolist()}
    values = sorted(shown - {0})
    colours = np.array([(0, 0, 0, 0), *(_PALETTE[n % len(_PALETTE)] for n in range(len(values)))])
    error_colours = matplotlib.colors.to_rgba_array(["none", *_ERRORS.values()])
    # Names come from the user's files: a "$" in one starts no formula, and the font may lack its letters.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(figsize=(2.7 * len(slices) + 2.4, 8.4), layout="constrained")
        panels: Any = figure.subplots(3, len(slices), squeeze=False)
        for each, column in zip(slices, panels.T, strict=True):
            label, prediction = (
                np.searchsorted(values, part, "right") * (part != 0) for part in (each.label, each.prediction)
            )
            errors = np.select([label == prediction, prediction == 0, label == 0], [0, 1, 2], 3)
            for panel, overlay in zip(
                column, (colours[label], colours[prediction], error_colours[errors]), strict=True
            ):
                _draw(panel, each, overlay)
            column[0].set_title(_printable(each.title), fontsize="small")
        for panel, name in zip(panels[:, 0], ("label", "prediction", "difference"), strict=True):
            panel.set_ylabel(name)
        if 0 < len(values) <= len(_PALETTE):  # past that, the colours repeat
            texts = [_printable(names.get(value, str(value)))[:28] for value in values]
            handles = [Patch(color=colour) for colour in colours[1:]]
            figure.legend(handles, texts, loc="outside right upper", fontsize="small")
        handles = [Patch(color=colour) for colour in _ERRORS.values()]
        figure.legend(handles, list(_ERRORS), loc="outside right lower", fontsize="small")
        figure.savefig(path, format="png", dpi=100)


def _draw(panel: Any, case: Slice, overlay: np.ndarray) -> None:
    if case.image is None:
        panel.imshow(case.label != 0, cmap="gray", vmin=0, vmax=4, interpolation="nearest")
    else:
        low, high = np.percentile(case.image, (1, 99))
        panel.imshow(case.image, cmap="gray", vmin=low, vmax=high)
    panel.imshow(overlay * (1, 1, 1, 1 if case.image is None else 0.65), interpolation="nearest", aspect=case.aspect)
    panel.set(xticks=[], yticks=[])


def _printable(text: str) -> str:
    """A file's name may hold bytes that are not text."""
    return text.encode(errors="replace").decode()
