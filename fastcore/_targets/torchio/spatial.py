"""The transforms that resample through SimpleITK. It still builds each map, and resamples where a voxel has a tie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._compat.torchio_resample import resampler_of
from fastcore._lazy.executor import read_values
from fastcore._lazy.image import LazyImage
from fastcore._ops.warp import Grid, warp
from fastcore._targets.backends import compiled_backend
from fastcore._targets.target import Reporter, Unsupported
from fastcore._targets.torchio.voxels import (
    AUGMENTATION,
    PREPROCESSING,
    Step,
    SubjectStep,
    check_is_stock,
    check_voxels,
    contiguous,
    in_itk_order,
)

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_ROUNDING = 1e-14  # of a coordinate, for each voxel of its distance from the world's origin
_SKEW = 1e-5  # in control points' spacings. ITK lays them out from the image's corners, rounded to float32
_PROBE = 1024.0  # millimetres between the points that give a linear transform's matrix


def _matrix(direction: Sequence[float], spacing: Sequence[float], origin: Sequence[float]) -> np.ndarray:
    """From voxel coordinates to ITK's world."""
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([np.reshape(direction, (3, 3)) * spacing, origin])
    return matrix


def _matrix_of_image(image: Any) -> np.ndarray:
    return _matrix(image.GetDirection(), image.GetSpacing(), image.GetOrigin())


def _matrix_of_transform(transform: Any) -> np.ndarray:
    shift, *ends = np.array([transform.TransformPoint(point.tolist()) for point in np.eye(4, 3, -1) * _PROBE])
    return _matrix((np.array(ends) - shift).T, [1 / _PROBE] * 3, shift)


def _space(data: Tensor, affine: np.ndarray) -> Any:
    """A blank SimpleITK image that lies where the voxels do."""
    import SimpleITK
    from torchio.data.io import get_sitk_metadata_from_ras_affine

    space = SimpleITK.Image(list(data.shape[1:]), SimpleITK.sitkUInt8)
    return _placed(space, *get_sitk_metadata_from_ras_affine(np.asarray(affine, np.float64)))


def _placed(image: Any, origin: Sequence[float], spacing: Sequence[float], direction: Sequence[float]) -> Any:
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    return image


def _linear_grid(source: np.ndarray, reads: np.ndarray, shape: Sequence[int]) -> Grid:
    """`source` maps the source's voxels to the world, and `reads` the output's to where in the world they read."""
    inverse = np.linalg.inv(source)
    first, second, third, start = (inverse @ reads)[:3].T
    rows = np.empty((shape[0], shape[1], 3, 2))
    rows[..., 0] = np.outer(range(shape[0]), first)[:, None] + (np.outer(range(shape[1]), second) + start)
    rows[..., 1] = third
    basis = np.stack([np.ones(shape[2]), np.arange(shape[2])])
    farthest = np.abs(inverse[:3]) @ np.abs(reads) @ (*shape, 1)
    return Grid(torch.from_numpy(rows), torch.from_numpy(basis), _ROUNDING * farthest.max())


def _spline_grid(space: Any, spline: Any) -> Grid:
    """The grid of a cubic B-spline transform whose control points run along the image's axes, in any order."""
    import SimpleITK

    matrix, shape, controls = _matrix_of_image(space), space.GetSize(), spline.GetCoefficientImages()
    to_controls = np.linalg.solve(_matrix_of_image(controls[0]), matrix)[:3]
    order = np.abs(to_controls[:, :3]).argmax(0)  # for each of the image's axes, the control points' that runs along it
    steps, starts = to_controls[order, :3], to_controls[order, 3]
    if (np.abs(steps - np.diag(steps.diagonal())) @ shape).max() > _SKEW:
        raise Unsupported("control points that do not run along the image's axes")
    shifts = np.stack([SimpleITK.GetArrayFromImage(each).T.transpose(order) for each in controls], -1)
    weights = []
    for length, count, step, start in zip(shape, shifts.shape[:3], steps.diagonal(), starts, strict=True):
        distances = np.abs(start + step * np.arange(length) - np.arange(count)[:, None])
        weights.append(torch.from_numpy((2 - distances).clip(0) ** 3 - 4 * (1 - distances).clip(0) ** 3) / 6)
    in_voxels = torch.from_numpy(shifts @ np.linalg.inv(matrix[:3, :3]).T)
    rows = torch.einsum("bj,ibcx->ijxc", weights[1], torch.einsum("ai,abcx->ibcx", weights[0], in_voxels))
    still = _linear_grid(matrix, matrix, shape)
    return Grid(torch.cat([still.rows, rows], 3), torch.cat([still.basis, weights[2]]), still.tie)


def _warped(
    data: Tensor, grid: Grid, interpolation: str, fill: Sequence[float], dtype: torch.dtype = torch.float32
) -> Tensor:
    if interpolation not in ("nearest", "linear"):
        raise Unsupported(f"{interpolation} interpolation")
    if interpolation == "linear" and not dtype.is_floating_point:
        raise Unsupported("interpolated integers, since rounding decides which of them are cut to the one below")
    compiled_backend("warp")
    if data.stride(3) > data.stride(1):  # a row would then read a cache line for each voxel
        data = contiguous(data)
    result = warp(data, grid, interpolation == "linear", torch.tensor(fill, dtype=torch.float64, device="cpu"), dtype)
    if result is None:
        raise Unsupported("a voxel reads halfway between two others, or is not finite")
    return result


def _looked_up(data: Tensor, space: Any, resampler: Any) -> Tensor | None:
    """The nearest voxels, between grids along the world's axes. None unless the output lies within the image.

    SimpleITK resamples one line of indices for each axis, and so decides the ties, which are common here.
    """
    import SimpleITK

    shape, indices = resampler.GetSize(), []
    first = np.array(space.TransformPhysicalPointToContinuousIndex(resampler.GetOutputOrigin()))
    for axis, is_along in enumerate(np.eye(3, dtype=bool)):
        sides = np.where(is_along, data.shape[1:], (first + 2).clip(1, data.shape[1:]).astype(int))
        probe = SimpleITK.GetImageFromArray(np.indices(sides.tolist(), np.int32)[axis].T + 1)  # 0 is outside
        _placed(probe, space.GetOrigin(), space.GetSpacing(), space.GetDirection())
        resampler.SetSize(np.where(is_along, shape, 1).tolist())
        indices.append(SimpleITK.GetArrayFromImage(resampler.Execute(probe)).ravel() - 1)
    resampler.SetSize(shape)
    if min(map(np.min, indices)) < 0 or (data.is_floating_point() and not data.sum().isfinite()):
        return None
    image = LazyImage(data, data.dtype, None, compiled_backend("gather"), False)
    image.look_up(indices)
    return read_values(image)


class Affine(SubjectStep):
    def changed(self, reporter: Reporter, transform: Any, subject: Any, image: Any) -> dict[str, Any]:
        from torchio.data.io import nib_to_sitk

        if transform.check_shape:
            subject.check_consistent_spatial_shape()
        data, matrix = image.data, _RAS_TO_LPS @ image.affine
        check_voxels(data)
        if image.type == "intensity":
            interpolation, fill = transform.image_interpolation, []
            reads_borders = transform.default_pad_value in ("mean", "otsu")
            for channel in data:
                in_itk = nib_to_sitk(channel[None], image.affine, force_3d=True) if reads_borders else None
                fill.append(float(transform.get_default_pad_value(channel, in_itk)))
        else:
            interpolation, fill = transform.label_interpolation, [transform.default_pad_label] * len(data)
        reads = _matrix_of_transform(transform.get_affine_transform(image)) @ matrix
        return {"data": _warped(data, _linear_grid(matrix, reads, data.shape[1:]), interpolation, fill)}


class Elastic(Step):
    def run(self, reporter: Reporter, transform: Any, /, tensor: Tensor, affine: Any, interpolation: str) -> Tensor:
        check_is_stock(transform)
        check_voxels(tensor)
        spline = transform.get_bspline_transform(space := _space(tensor, affine))
        result = _warped(tensor, _spline_grid(space, spline), interpolation, [each.min().item() for each in tensor])
        transform.parse_free_form_transform(spline, transform.max_displacement)  # it may warn
        return result


class Resample(SubjectStep):
    def changed(self, reporter: Reporter, transform: Any, subject: Any, image: Any) -> dict[str, Any]:
        from torchio import ScalarImage

        target, is_scalar = transform.target, isinstance(image, ScalarImage)
        if transform.pre_affine_name is not None or transform.antialias:
            raise Unsupported("antialias=True" if transform.antialias else "pre_affine_name")
        is_target = image is (subject.get(target) if isinstance(target, str) else target)
        if is_target or (transform.scalars_only and not is_scalar):
            return {}
        check_voxels(data := image.data)
        interpolation = transform.image_interpolation if is_scalar else transform.label_interpolation
        resampler = resampler_of(transform, interpolation, space := _space(data, image.affine), subject)
        source, shape = _RAS_TO_LPS @ image.affine, resampler.GetSize()
        matrix = _matrix(resampler.GetOutputDirection(), resampler.GetOutputSpacing(), resampler.GetOutputOrigin())
        is_aligned = not np.stack([source, matrix])[:, :3, :3][:, ~np.eye(3, dtype=bool)].any()
        try:
            found = _looked_up(data, space, resampler) if is_aligned and interpolation == "nearest" else None
            if found is None:
                found = _warped(data, _linear_grid(source, matrix, shape), interpolation, [0] * len(data), data.dtype)
            data = in_itk_order(found)
        except Unsupported as reason:  # often so for only one of a subject's images
            reporter.note(f"SimpleITK resampled an image: {reason}")
            data = torch.as_tensor(transform.sitk_to_nib(resampler.Execute(image.as_sitk(force_3d=True)))[0])
        return {"data": data, "affine": _RAS_TO_LPS @ matrix}


class Motion(Step):
    """The moved images' spectra are spliced along the last axis, so the transforms along the other two cancel."""

    def run(
        self, reporter: Reporter, transform: Any, /, image: Any, transforms: Any, times: np.ndarray, interpolation: str
    ) -> Tensor:
        import SimpleITK

        check_is_stock(transform)
        check_voxels(data := torch.from_numpy(SimpleITK.GetArrayFromImage(image).T)[None])
        data, matrix, length = contiguous(data), _matrix_of_image(image), data.shape[3]
        order, ends = list(range(len(transforms))), [*(length * times).astype(int), length]
        transform.sort_spectra(order, times)
        owners = np.full(length, -1)  # of each frequency
        for index, start, stop in zip(order, [0, *ends[:-1]], ends, strict=True):
            owners[start:stop] = index
        owners, kept = np.fft.ifftshift(owners), np.arange(length // 2 + 1)
        spectrum, fill = torch.zeros((*data.shape[1:3], len(kept)), dtype=torch.complex64), [data.min().item()]
        for index, each in enumerate(transforms):
            grid = _linear_grid(matrix, _matrix_of_transform(each) @ matrix, data.shape[1:])
            moved = _warped(data, grid, interpolation, fill) if index else data.float()
            # Keeping the result's real part averages each frequency with its negative.
            shares = np.mean([owners[kept] == index, owners[-kept] == index], 0, dtype=np.float32)
            spectrum.addcmul_(torch.fft.rfft(moved[0]), torch.from_numpy(shares))
        return torch.fft.irfft(spectrum, length)


class ToItk(Step):
    """For whatever is left to SimpleITK, which would reverse the axes an element at a time."""

    def run(self, reporter: Reporter, /, data: Any, *args: Any, **kwargs: Any) -> Any:
        check_voxels(data)
        return self.original(in_itk_order(data), *args, **kwargs)


AFFINE = Affine(f"{AUGMENTATION}.spatial.random_affine:Affine.apply_transform", "torchio.data.image:Image")
ELASTIC = Elastic(f"{AUGMENTATION}.spatial.random_elastic_deformation:ElasticDeformation.apply_bspline_transform")
RESAMPLE = Resample(f"{PREPROCESSING}.spatial.resample:Resample.apply_transform", "torchio.data.image:Image")
MOTION = Motion(f"{AUGMENTATION}.intensity.random_motion:Motion.add_artifact")
TO_ITK = ToItk("torchio.data.io:nib_to_sitk")
