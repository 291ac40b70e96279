"""Puts one scan on another's grid, by swapping and reversing axes. It never interpolates."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np
from nibabel import orientations

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.formats import NIFTI, OTHER_VOLUME, format_of
from fastcore.cli.scans.header import Header, Scan, describe_shape

_TOLERANCE = 0.1  # in voxels, at the worst corner. Headers round their numbers, but never by this much.
_UNCHANGED = np.array([[0, 1], [1, 1], [2, 1]])
_TRANSPOSED = np.array([[1, 1], [0, 1], [2, 1]])


def check_alignment(header: Header, like: Header) -> None:
    """Raise the error that `align` would, from the headers alone."""
    _placement(header, like)


def align(scan: Scan, like: Header) -> Scan:
    """`scan` on the grid of `like`, so that equal indices mean the same place. Its voxels are a view where possible."""
    orientation, offset = _placement(scan.header, like)
    voxels = np.moveaxis(orientations.apply_orientation(np.moveaxis(scan.voxels, 0, -1), orientation), -1, 0)
    if voxels.shape[1:] != like.shape:
        voxels = np.pad(voxels, [(0, 0), *zip(offset, like.shape - offset - voxels.shape[1:], strict=True)])
    return Scan(replace(scan.header, shape=like.shape, affine=like.affine, positioned=like.positioned), voxels)


def _placement(header: Header, like: Header) -> tuple[np.ndarray, np.ndarray]:
    """nibabel's orientation that turns the axes of `header` into those of `like`, and its first voxel's index there."""
    positioned = header.positioned and like.positioned
    if positioned:
        orientation = orientations.io_orientation(np.linalg.solve(like.affine, header.affine))
    else:
        orientation = _orientation_without_position(header, like)
    shape = tuple(header.shape[axis] for axis in np.argsort(orientation[:, 0]))
    offset, differences = np.zeros(3, int), []
    if positioned:
        affine = header.affine @ orientations.inv_ornt_aff(orientation, header.shape)
        to_index = np.linalg.solve(like.affine, affine)[:3]
        # 3D Slicer crops a segmentation to its contents, and all that lies outside is background.
        start = np.rint(to_index[:, 3]).astype(int)
        if header.path.name.lower().endswith(".seg.nrrd") and (start >= 0).all() and all(start + shape <= like.shape):
            offset, expected_shape = start, shape
        else:
            expected_shape = like.shape
        corners = np.array([[*corner, 1] for corner in itertools.product(*((0, size - 1) for size in shape))]).T
        if np.abs(to_index @ corners - corners[:3] - offset[:, None]).max() > _TOLERANCE:
            differences = _differences(affine, like)
    else:
        expected_shape = like.shape
    if shape != expected_shape:
        more = "".join(f"; {difference}" for difference in differences)
        raise UserError(
            f"{header.path} has shape {describe_shape(header.shape)}, but {like.path} has shape "
            f"{describe_shape(like.shape)}{more}; resample one to the other's grid"
        )
    if differences:
        raise UserError(
            f"{header.path} cannot be aligned with {like.path}: {'; '.join(differences)}; "
            "correct its header, or resample it to that grid"
        )
    return orientation, offset


def _orientation_without_position(header: Header, like: Header) -> np.ndarray:
    """Voxels are matched by index, as far as the formats agree on the order of the axes."""
    formats = [format_of(each.path) for each in (header, like)]
    if formats[0].picture == formats[1].picture:
        return _UNCHANGED
    if max(header.shape[2], like.shape[2]) > 1:
        raise UserError(
            f"{header.path} cannot be aligned with {like.path}: a picture has no position or orientation, "
            "and the other file has; save both in one format"
        )
    return _UNCHANGED if NIFTI in formats or OTHER_VOLUME in formats else _TRANSPOSED  # ITK's x counts columns


def _differences(affine: np.ndarray, like: Header) -> list[str]:
    """In words, how `affine` differs from that of `like`, whose order of axes it has."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    cosines = (affine[:3, :3] / spacing * like.affine[:3, :3] / like.spacing).sum(0)
    angle = np.arccos(np.clip((cosines.sum() - 1) / 2, -1, 1))
    shift = np.linalg.norm(affine[:3, 3] - like.affine[:3, 3])
    origins = f"{_numbers(affine[:3, 3])} against {_numbers(like.affine[:3, 3])}"
    voxels_moved = {
        f"its spacing is {_numbers(spacing)} mm against {_numbers(np.array(like.spacing))}": (
            np.abs(spacing / like.spacing - 1) * like.shape
        ).max(),
        f"its direction is rotated by {np.degrees(angle):.3g} degrees": angle * max(like.shape),
        f"its origin is shifted by {shift:.4g} mm, {origins}": shift / min(like.spacing),
    }
    threshold = min(_TOLERANCE / 3, max(voxels_moved.values()))
    return [text for text, moved in voxels_moved.items() if moved >= threshold]


def _numbers(values: np.ndarray) -> str:
    return f"({', '.join(f'{value + 0:.5g}' for value in values)})"
