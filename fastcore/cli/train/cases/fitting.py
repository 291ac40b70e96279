"""Chooses a run's plan and patch size from the training cases, wherever the flags leave them open."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.networks import network_stride
from fastcore.cli.stored_run.plan import Plan, Window, describe_sizes
from fastcore.cli.train.cases.mirroring import AXIS_NAMES, mirror_axes
from fastcore.cli.train.cases.survey import Survey
from fastcore.cli.train.cases.task import Options, Task

_CROP_BELOW = 0.75  # zeros are cropped if the median case then keeps less than this share of its voxels
_AIR = -800  # only Hounsfield units go below this in nearly every scan
_WINDOW_PERCENTILES, _WINDOW_MARGIN = (0.5, 99.5), 0.1
# The most voxels in a default patch, by the network's size and the number of axes.
_PATCH_VOXELS = {"small": {2: 192**2, 3: 48**3}, "medium": {2: 256**2, 3: 80**3}, "large": {2: 512**2, 3: 128**3}}


def choose_plan(
    surveys: list[Survey], spatial_dims: int, labels: Labels, channel_names: Sequence[str], flags: Options
) -> Plan:
    kept = [math.prod(stop - start for start, stop in each.bounds) / math.prod(each.shape) for each in surveys]
    return Plan(
        spatial_dims=spatial_dims,
        reorient=True,
        reads_units=True,
        spacing=_spacing(flags.spacing, surveys, spatial_dims),
        crop_zeros=bool(np.median(kept) < _CROP_BELOW) if flags.crop_zeros is None else flags.crop_zeros,
        windows=_windows(surveys, channel_names, flags),
        mirror_axes=mirror_axes(flags.mirror or ["auto"], labels, surveys, spatial_dims),
    )


def _spacing(given: Sequence[float] | None, surveys: list[Survey], spatial_dims: int) -> tuple[float, ...]:
    if given:
        if len(given) not in (1, spatial_dims):
            raise UserError(f"--spacing needs 1 or {spatial_dims} lengths; got {' '.join(map(str, given))}")
        return tuple(given) * (spatial_dims // len(given))
    # The lower of two middle values, so that it is the spacing of some scan, which then needs no resampling.
    median = np.quantile([survey.spacing(spatial_dims) for survey in surveys], 0.5, axis=0, method="lower")
    return tuple(float(f"{length:.6g}") for length in median)


def _windows(surveys: list[Survey], names: Sequence[str], flags: Options) -> tuple[Window | None, ...]:
    channels = range(surveys[0].channels)
    if flags.window and flags.intensity == "zscore":
        raise UserError("--window cannot be combined with --intensity zscore; drop one")
    if flags.window and not flags.window[0] < flags.window[1]:
        raise UserError(f"--window needs LOW below HIGH; got {flags.window[0]:g} {flags.window[1]:g}")
    if len(names) != len(channels):
        names = [names[0] if len(names) == 1 else ""] * len(channels)
    windowed = [
        flags.intensity != "zscore" and _is_ct(names[n], [each.lowest[n] for each in surveys]) for n in channels
    ]
    if flags.intensity == "window" or (flags.window and not any(windowed)):
        windowed = [True] * len(channels)
    given = (flags.window[0], flags.window[1]) if flags.window else None
    return tuple((given or _window(surveys, n)) if windowed[n] else None for n in channels)


def _is_ct(name: str, lowest: list[float]) -> bool:
    """By the channel's name in dataset.json or, if that names no other modality, by its values."""
    words = set(re.findall(r"[A-Z0-9]+", unicodedata.normalize("NFKC", name).upper()))
    if words & {"CT", "CTA", "CBCT", "CECT", "NCCT", "CCTA", "CTRES"}:
        return True
    is_other = any(re.fullmatch(r"MR\w*|T[12]\w*|FLAIR|ADC|DWI|PET|SUV|ZSCORE", word) for word in words)
    return not is_other and bool(np.mean(np.less(lowest, _AIR)) >= 0.9)


def _window(surveys: list[Survey], channel: int) -> Window:
    """The range of the labelled voxels, widened so that what surrounds them is not clipped to their own values."""
    pooled = np.concatenate([survey.quantiles[channel] for survey in surveys])
    if not len(pooled):
        raise UserError("no training case has labelled voxels to choose an intensity window from; pass --window")
    low, high = np.percentile(pooled, _WINDOW_PERCENTILES)
    margin = _WINDOW_MARGIN * (high - low if high - low > 1e-3 * abs(high) else abs(high) or 1)
    return float(f"{low - margin:.6g}"), float(f"{high + margin:.6g}")


def patch_size(task: Task, given: Sequence[int] | None, model_size: str) -> tuple[int, ...]:
    """The size that the user gave. Or else the median case's, shortened where it is longest in millimetres."""
    dims, stride = task.plan.spatial_dims, network_stride(model_size)
    if given:
        if len(given) not in (1, dims) or any(size % stride or size < 2 * stride for size in given):
            raise UserError(
                f"--patch-size needs 1 or {dims} sizes, each a multiple of {stride} from {2 * stride} up; "
                f"got {' '.join(map(str, given))}"
            )
        return tuple(given) * (dims // len(given))
    step, spacing = max(8, stride), task.plan.spacing or (1,) * dims
    median = np.median([case.shape[1:] for case in task.all_training], axis=0)
    sizes = [max(2 * stride, int(length) // step * step) for length in median]
    while math.prod(sizes) > _PATCH_VOXELS[model_size][dims]:
        shrinkable = [axis for axis in range(dims) if sizes[axis] > max(16, 2 * stride)]
        sizes[max(shrinkable, key=lambda axis: sizes[axis] * spacing[axis])] -= step
    return tuple(sizes)


def describe_plan(plan: Plan) -> str:
    """In the words of the flags that override it."""
    if plan.spacing is None:
        return "arrays as they are stored, intensity zscore"
    intensity = ["zscore" if each is None else f"window {each[0]:g} to {each[1]:g}" for each in plan.windows]
    mirror = " ".join(AXIS_NAMES[axis] for axis in plan.mirror_axes) or "none"
    parts = [
        f"orientation RAS, spacing {describe_sizes(plan.spacing)} mm",
        f"intensity {' / '.join(intensity if len(set(intensity)) > 1 else intensity[:1])}",
        *(["zeros cropped"] if plan.crop_zeros else []),
        f"mirror {mirror}",
    ]
    return ", ".join(parts)
