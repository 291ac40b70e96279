"""Puts one scan on another's grid, by swapping and reversing axes. It never interpolates."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

import numpy as np
from nibabel import affines, orientations

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.formats import NIFTI, OTHER_VOLUME, format_of
from fastcore.cli.scans.header import MAX_VALUES, TOLERANCE, Header, Scan, describe_shape

_UNCHANGED = np.array([[0, 1], [1, 1], [2, 1]])
_TRANSPOSED = np.array([[1, 1], [0, 1], [2, 1]])


@dataclass(frozen=True)
class _Fit:
    orientation: np.ndarray  # nibabel's, which turns the scan's axes into the grid's
    offset: np.ndarray  # the index there of the scan's first voxel
    grid: Header  # the reading of the other header that the scan fits


def check_alignment(header: Header, like: Header, by_index: bool = False) -> None:
    """Raise the error that `align` would, from the headers alone."""
    _best_fit(header, like, by_index)


def align(scan: Scan, like: Header, by_index: bool = False) -> Scan:
    """`scan` on the grid of `like`, so that equal indices mean the same place. Its voxels are a view where possible.

    With `by_index`, a scan of the same shape is taken as it is, whatever its affine says.
    """
    fit = _best_fit(scan.header, like, by_index)
    voxels = turned(scan.voxels, fit.orientation)
    if voxels.shape[1:] != fit.grid.shape:
        voxels = np.pad(voxels, [(0, 0), *zip(fit.offset, fit.grid.shape - fit.offset - voxels.shape[1:], strict=True)])
    if like.slices is not None and fit.grid.slices is None:
        voxels = voxels[..., np.rint(like.slice_indices()).astype(int)]
    return Scan(replace(like, path=scan.header.path, channels=len(voxels), segments=scan.header.segments), voxels)


def turned(voxels: np.ndarray, orientation: np.ndarray) -> np.ndarray:
    """A view of (channels, x, y, z), with its axes swapped and reversed as nibabel's `orientation` says."""
    return np.moveaxis(orientations.apply_orientation(np.moveaxis(voxels, 0, -1), orientation), -1, 0)


def scoring_grid(label: Header, prediction: Header, by_index: bool = False) -> Header:
    """The label's grid, unless the prediction's has the extent, the spacing or the unit that it lacks."""
    if label.cropped and prediction.positioned and not (by_index and label.shape == prediction.shape):
        return _around(label, prediction) if prediction.cropped else prediction
    has_no_spacing = [np.allclose(each.spacing, 1) for each in (label, prediction)]
    is_placeholder = (by_index or not (label.positioned or label.unit)) and has_no_spacing == [True, False]
    # The same numbers in another unit, or from a form that the prediction's header overrules
    numbers, own = [prediction.former_affine, _without_unit(prediction, label)], sorted(label.spacing)
    has_its_numbers = any(np.allclose(sorted(affines.voxel_sizes(n)), own, 1e-3, 0) for n in numbers if n is not None)
    is_lacking = is_placeholder or (has_its_numbers and label.former_affine is None)
    return prediction if is_lacking and not prediction.cropped else label


def _around(first: Header, second: Header) -> Header:
    """The grid of `first`, extended to hold `second`."""
    corners = np.rint(np.linalg.solve(first.affine, second.affine)[:3] @ _corners(second.shape))
    start, stop = np.minimum(corners.min(1), 0), np.maximum(corners.max(1) + 1, first.shape)
    if np.prod(stop - start) > MAX_VALUES:
        return first
    affine = first.affine @ affines.from_matvec(np.eye(3), start)
    return replace(first, shape=tuple(map(int, stop - start)), affine=affine)


def _best_fit(header: Header, like: Header, by_index: bool) -> _Fit:
    if by_index and (header.shape == like.shape or not header.cropped):
        header = replace(header, positioned=False)
    fits, errors = [], []
    own = [each for each in _readings(header, like) if each.shape == header.shape]
    for grid, reading in itertools.product(_readings(like, header), own):
        try:
            fits.append(_fit(reading, grid))
        except UserError as error:
            errors.append(error)
            continue
        # Two forms can be mirror images. A file that has just one of them was written from the other's voxels as they
        # are stored, so a fit that turns nothing goes first.
        if (fits[-1].orientation == _UNCHANGED).all() or _has_two_forms(header) == _has_two_forms(like):
            return fits[-1]
    if not fits:
        raise errors[0]
    return fits[0]


def _has_two_forms(header: Header) -> bool:
    return header.other_affine is not None and not np.allclose(header.other_affine, header.affine, atol=1e-3)


def _readings(header: Header, partner: Header) -> list[Header]:
    """Our reading of a header, then those of other programs, one of which may have written its partner."""
    others = (header.other_affine, header.former_affine, _without_unit(header, partner))
    readings = [header, *(replace(header, affine=each) for each in others if each is not None)]
    if header.slices is not None and partner.slices is None:  # ITK stacks uneven slices at their mean step
        count, stretch = len(header.slices), np.linalg.norm(header.slices[-1] - header.slices[0]) / header.spacing[2]
        shape, scale = (*header.shape[:2], count), np.diag([1, 1, stretch / (count - 1), 1])
        readings += [replace(each, shape=shape, affine=each.affine @ scale, slices=None) for each in readings]
    return readings


def _without_unit(header: Header, partner: Header) -> np.ndarray | None:
    """The numbers that a partner which names no unit has copied."""
    if partner.unit is not None or header.unit is None or header.unit == 1:
        return None
    return np.diag([*[1 / header.unit] * 3, 1]) @ header.affine


def _corners(shape: tuple[int, ...]) -> np.ndarray:
    return np.array([[*corner, 1] for corner in itertools.product(*((0, size - 1) for size in shape))]).T


def _fit(header: Header, like: Header) -> _Fit:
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
        start = np.rint(to_index[:, 3]).astype(int)
        if header.cropped and (start >= 0).all() and all(start + shape <= like.shape):
            offset, expected_shape = start, shape
        else:
            expected_shape = like.shape
        corners = _corners(shape)
        if np.abs(to_index @ corners - corners[:3] - offset[:, None]).max() > TOLERANCE:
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
    return _Fit(orientation, offset, like)


def _orientation_without_position(header: Header, like: Header) -> np.ndarray:
    """Voxels are matched by index, as far as the formats agree on the order of the axes."""
    formats = [format_of(each.path) for each in (header, like)]
    if like.turn is not None and header.turn is None and header.shape != like.shape and formats[0].picture:
        return like.turn  # only the photo's pixels as they are stored can have this shape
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
    threshold = min(TOLERANCE / 3, max(voxels_moved.values()))
    return [text for text, moved in voxels_moved.items() if moved >= threshold]


def _numbers(values: np.ndarray) -> str:
    return f"({', '.join(f'{value + 0:.5g}' for value in values)})"
