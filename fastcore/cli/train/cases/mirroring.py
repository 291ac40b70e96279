"""Finds the axes along which patches can be mirrored without teaching the network that left is right."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from nibabel.orientations import io_orientation

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.labels import Labels
from fastcore.cli.train.cases.survey import Survey

AXIS_NAMES = "xyz"

_SIDES = {"left", "right", "l", "r", "lt", "rt", "lh", "rh"}
_OFF_CENTRE = 0.02  # as a share of the scan's length
_CONSISTENT = 0.8  # as a share of the cases


def mirror_axes(given: Sequence[str], labels: Labels, surveys: list[Survey], spatial_dims: int) -> tuple[int, ...]:
    """The network's axes for --mirror.

    "auto" takes a scan's left-right axis, or every axis of pictures, and then drops those that the labels depend on.
    """
    if (words := {"auto", "none"} & set(given)) and len(given) > 1:
        raise UserError(f"--mirror takes {words.pop()} alone, or axes; got {' '.join(given)}")
    sided = [name for name in labels.regions.values() if _names_a_side(name)]
    anatomical = all(survey.positioned for survey in surveys)
    if "none" in given or ("auto" in given and sided):
        return ()
    if "auto" in given:
        if anatomical and not all(_runs_left_right(survey, spatial_dims) for survey in surveys):
            return ()
        one_sided = _one_sided_axes(surveys, spatial_dims)
        return tuple(axis for axis in range(1 if anatomical else spatial_dims) if axis not in one_sided)
    axes = tuple(sorted({AXIS_NAMES.index(name) for name in given}))
    if axes[-1] >= spatial_dims:
        raise UserError("--mirror has z, but the images are 2D")
    if sided and anatomical and 0 in axes:
        raise UserError(f"--mirror x would swap left and right, but there is a label {sided[0]!r}; leave x out")
    return axes


def _runs_left_right(survey: Survey, spatial_dims: int) -> bool:
    """Whether the network's first axis does. In a sagittal slice, none does."""
    return io_orientation(np.array(survey.affine))[survey.network_axes(spatial_dims)[0][0], 0] == 0


def _names_a_side(name: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)  # as in kidney_left, LeftKidney or Parotid_L
    return any(word.lower() in _SIDES or word.lower().startswith(("left", "right")) for word in words)


def _one_sided_axes(surveys: list[Survey], spatial_dims: int) -> set[int]:
    """Those along which some class keeps to one side, of the scan's centre or of the other classes."""
    offsets = defaultdict(list)
    for survey in surveys:
        if survey.centroids:
            axes, flipped = survey.network_axes(spatial_dims)
            centroids = np.array(list(survey.centroids.values()))[:, axes]
            centroids[:, flipped] *= -1
            for value, own, relative in zip(survey.centroids, centroids, centroids - centroids.mean(0), strict=True):
                offsets[value].append([own, relative])
    is_one_sided = np.zeros(spatial_dims, bool)
    for found in offsets.values():
        for sign in (1, -1):
            is_one_sided |= ((sign * np.array(found) > _OFF_CENTRE).mean(0) >= _CONSISTENT).any(0)
    return set(is_one_sided.nonzero()[0].tolist())
