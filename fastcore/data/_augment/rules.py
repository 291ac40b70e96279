"""One rule for each transform that can be fused.

A rule draws its parameters from the transform's own random state, in MONAI's order, and applies them to views. The
table at the end also says which options of a transform keep it from being fused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai import transforms as T
from monai.config import USE_COMPILED
from monai.transforms.utils import map_spatial_axes
from monai.utils import ensure_tuple_rep, fall_back_tuple, get_equivalent_dtype

from fastcore._ops.gather.spec import BORDER, LINEAR, NEAREST, OUTPUTS, REFLECTION, ZEROS
from fastcore.data._augment.lookup import lookups
from fastcore.data._augment.sample import Sample
from fastcore.data._augment.view import View

Views = dict[Any, View]  # of the transform's keys; they have one spatial shape

_MODES = {"nearest": NEAREST, "bilinear": LINEAR, "trilinear": LINEAR, "linear": LINEAR}
_PADDINGS = {"zeros": ZEROS, "border": BORDER, "reflection": REFLECTION}


class Rule(NamedTuple):
    apply: Callable[[Any, Views, Sample], list[Sample] | None]  # a list if it makes several samples of one
    obstacle: Callable[[Any], str | None] = lambda transform: None  # among its options
    misfit: Callable[[Any, Views, Sample], str | None] = lambda transform, views, sample: None  # in this sample


def _first(views: Views) -> View:
    return next(iter(views.values()))


def _happens(t: Any) -> bool:
    t.randomize(None)
    return bool(t._do_transform)


def _axes(ndim: int, spatial: Any) -> list[int]:
    """MONAI's map_spatial_axes, without its cost for the usual arguments."""
    given = (spatial,) if type(spatial) is int else spatial
    usual = type(given) is tuple and all(type(axis) is int and axis >= 0 for axis in given)
    return [axis + 1 for axis in given] if usual else map_spatial_axes(ndim, spatial)


def _draw_box(cropper: Any, shape: Sequence[int]) -> tuple[list[int], list[int]]:
    cropper.randomize(shape)
    slices = cropper._slices if cropper.random_center else T.CenterSpatialCrop(cropper._size).compute_slices(shape)
    return [s.start for s in slices], [s.stop - s.start for s in slices]


def spatial_crop(t: Any, views: Views, sample: Sample) -> None:
    box = _draw_box(t.cropper, _first(views).shape[1:])
    for view in views.values():
        view.crop(*box)


def spatial_crops(t: Any, views: Views, sample: Sample) -> list[Sample]:
    t.randomize()
    t.cropper.set_random_state(seed=int(t.sub_seed))
    boxes = [_draw_box(t.cropper.cropper, _first(views).shape[1:]) for _ in range(t.cropper.num_samples)]
    return [sample.piece(views, box, {"patch_index": index}) for index, box in enumerate(boxes)]


def _around_centres(t: Any, views: Views, sample: Sample) -> list[Sample]:
    size, pieces = fall_back_tuple(t.cropper.spatial_size, _first(views).shape[1:]), []
    for index, centre in enumerate(t.cropper.centers):
        starts = [max(at - length // 2, 0) for at, length in zip(centre, size, strict=True)]
        pieces.append(sample.piece(views, (starts, size), {"patch_index": index, "crop_center": centre}))
    return pieces


def centres_of(t: Any, sample: Sample) -> list[Any]:
    """Where a label crop may be centred: the user's indices if there are any, which it takes out of the sample."""
    by_class, label = type(t) is T.RandCropByLabelClassesd, sample.view(t.label_key)
    given = [sample.indices(key) for key in ([t.indices_key] if by_class else [t.fg_indices_key, t.bg_indices_key])]
    if all(indices is not None for indices in given):
        return given[0] if by_class else given
    assert label is not None
    classes = None if not by_class else label.shape[0] if label.shape[0] > 1 else t.cropper.num_classes
    if by_class and classes is None:
        raise ValueError("a label with one channel holds class indices, so num_classes must be given")
    most = t.cropper.max_samples_per_class if by_class else None
    from_numpy = label.kind is np.ndarray or t.label_key in sample.were_numpy
    return lookups(label, sample.view(t.image_key), t.cropper.image_threshold, classes, most, from_numpy)


def pos_neg_crops(t: Any, views: Views, sample: Sample) -> list[Sample]:
    t.cropper.randomize(sample.view(t.label_key), *centres_of(t, sample))
    return _around_centres(t, views, sample)


def class_crops(t: Any, views: Views, sample: Sample) -> list[Sample]:
    t.cropper.randomize(sample.view(t.label_key), centres_of(t, sample))
    return _around_centres(t, views, sample)


def _label_misfit(t: Any, views: Views, sample: Sample) -> str | None:
    guides = [sample.view(key) for key in (t.label_key, t.image_key) if key == t.label_key or key in sample]
    fit = all(guide and guide.shape[1:] == _first(views).shape[1:] for guide in guides)
    return None if fit else "its label or image key is not an image of the same size"


def flip(t: Any, views: Views, sample: Sample) -> None:
    for view in views.values() if _happens(t) else ():
        for axis in _axes(view.ndim, t.flipper.spatial_axis):
            view.flip(axis - 1)


def _axes_misfit(axes: Any, views: Views, count: int | None = None) -> str | None:
    ndim = _first(views).ndim
    if type(axes) is int and 0 <= axes < ndim - 1 and count is None:
        return None
    found = _axes(ndim, axes)
    fit = all(0 < axis < ndim for axis in found) and len(set(found)) == len(found) == (count or len(found))
    return None if fit else "its axes are not distinct spatial axes"


def axis_flip(t: Any, views: Views, sample: Sample) -> None:
    happens = _happens(t)
    t.flipper.randomize(_first(views))
    for view in views.values() if happens else ():
        view.flip(t.flipper._axis)


def rotate90(t: Any, views: Views, sample: Sample) -> None:
    for view in views.values() if _happens(t) else ():
        first, second = (axis - 1 for axis in _axes(view.ndim, t.spatial_axes))
        for axis in ((), (second,), (first, second), (first,))[t._rand_k % 4]:
            view.flip(axis)
        if t._rand_k % 2:
            view.transpose(first, second)


def _resample(t: Any, views: Views, steps: list[np.ndarray], matrix: np.ndarray | None) -> None:
    for key, mode, padding in zip(t.keys, t.mode, t.padding_mode, strict=True):
        if key in views:
            views[key].resample(steps, _MODES[mode], _PADDINGS[padding], matrix)


def _resampler_obstacle(t: Any) -> str | None:
    unknown = [m for m in t.mode if m not in _MODES] + [p for p in t.padding_mode if p not in _PADDINGS]
    return f"it uses mode {unknown[0]}" if unknown else "MONAI's compiled resampler is in use" if USE_COMPILED else None


def affine(t: Any, views: Views, sample: Sample) -> None:
    happens, inner, shape = _happens(t), t.rand_affine, _first(views).shape[1:]
    inner.randomize()
    size = fall_back_tuple(inner.spatial_size, shape)
    if not happens and size == shape:
        for view in views.values():
            view.cast(torch.float32)
        return
    matrix = np.eye(len(shape) + 1)
    if happens:
        inner.rand_affine_grid(size, lazy=True)
        matrix = inner.rand_affine_grid.affine.float().cpu().double().numpy()
    for _ in views:
        inner.randomize()  # MONAI draws again for each key, and uses none of it
    steps = [np.outer(matrix[:-1, axis], np.arange(length) - (length - 1) / 2) for axis, length in enumerate(size)]
    steps[0] = steps[0] + matrix[:-1, -1:]
    matrix[:-1, -1] = sum(axis[:, 0] for axis in steps) + (np.array(shape) - 1) / 2
    _resample(t, views, steps, matrix)


def _affine_misfit(t: Any, views: Views, sample: Sample) -> str | None:
    shape = _first(views).shape[1:]
    between = any((a - b) % 2 for a, b in zip(fall_back_tuple(t.rand_affine.spatial_size, shape), shape, strict=True))
    grid = t.rand_affine.rand_affine_grid
    limits = (*grid.rotate_range, *grid.shear_range, *grid.translate_range, *grid.scale_range)
    # A fixed right angle or factor of two does that to whole planes, which MONAI then rounds by its own noise.
    between |= any(isinstance(pair, (tuple, list)) and len(pair) == 2 and pair[0] == pair[1] != 0 for pair in limits)
    return "nearest sampling could fall halfway between voxels" if between and "nearest" in t.mode else None


def grid_distortion(t: Any, views: Views, sample: Sample) -> None:
    if not _happens(t):
        return
    inner, shape, steps = t.rand_grid_distortion, _first(views).shape[1:], []
    inner.randomize(shape)
    for axis, (length, cells) in enumerate(
        zip(shape, ensure_tuple_rep(inner.grid_distortion.num_cells, len(shape)), strict=True)
    ):
        # Each cell is stretched by its own factor. The first that would pass the end reaches to it instead.
        width, places, low = length // cells, np.zeros(length), 0.0
        for cell, stretch in enumerate(inner.distort_steps[axis]):
            span = places[cell * width : (cell + 1) * width]
            high = low + width * stretch if len(span) == width else length
            span[:], low = np.linspace(low, high, len(span)), high
        steps.append(np.outer(np.eye(len(shape))[axis], places - (length - 1) / 2))
    _resample(t, views, steps, None)


def scale(t: Any, views: Views, sample: Sample) -> None:
    if _happens(t):
        t.scaler.randomize(_first(views))
        for view in views.values():
            view.rescale(np.add(1, t.scaler.factor), 0.0, _torch_dtype(t.scaler.dtype) or view.dtype)


def shift(t: Any, views: Views, sample: Sample) -> None:
    if _happens(t):
        t.shifter.randomize(_first(views))
        for view in views.values():
            view.rescale(1.0, t.shifter._offset, view.dtype)


def _intensity_misfit(inner: Any, views: Views) -> str | None:
    if inner.channel_wise and len({view.shape[0] for view in views.values()}) > 1:
        return "its keys differ in channels"
    return (
        "an image is not of real numbers"
        if any(view.dtype == torch.bool or view.dtype not in OUTPUTS for view in views.values())
        else None
    )


def coarse_dropout(t: Any, views: Views, sample: Sample) -> None:
    if _happens(t):
        t.dropper.randomize(_first(views).shape[1:])
        for view in views.values():
            for hole in t.dropper.hole_coords:
                view.punch(hole[1:], t.dropper.fill_value)


def _dropout_obstacle(t: Any) -> str | None:
    if not isinstance(t.dropper.fill_value, (int, float, np.number)):
        return "its fill_value is not one number"
    return None if t.dropper.dropout_holes else "dropout_holes=False"


def ensure_type(t: Any, views: Views, sample: Sample) -> None:
    for key, dtype in zip(t.keys, t.dtype, strict=True):
        if key in views:
            views[key].cast(_torch_dtype(dtype) or views[key].dtype)


def _torch_dtype(dtype: Any) -> torch.dtype | None:
    return (
        dtype
        if dtype is None or isinstance(dtype, torch.dtype)
        else get_equivalent_dtype(np.dtype(dtype), torch.Tensor)
    )


def _cast_obstacle(*dtypes: Any) -> str | None:
    try:
        plain = all(_torch_dtype(dtype) in (None, *OUTPUTS) and _torch_dtype(dtype) != torch.bool for dtype in dtypes)
    except (TypeError, ValueError):
        plain = False
    return None if plain else "a cast to that dtype"


def _device_misfit(t: Any, views: Views, sample: Sample) -> str | None:
    wanted = t.converter.device
    there = wanted is None or all(torch.empty(0, device=wanted).device == view.source.device for view in views.values())
    return None if there else "it moves the data to another device"


RULES: dict[type, Rule] = {
    T.RandSpatialCropd: Rule(spatial_crop),
    T.RandSpatialCropSamplesd: Rule(spatial_crops),
    T.RandCropByPosNegLabeld: Rule(pos_neg_crops, misfit=_label_misfit),
    T.RandCropByLabelClassesd: Rule(class_crops, misfit=_label_misfit),
    T.RandFlipd: Rule(flip, misfit=lambda t, views, _: _axes_misfit(t.flipper.spatial_axis, views)),
    T.RandAxisFlipd: Rule(axis_flip),
    T.RandRotate90d: Rule(rotate90, misfit=lambda t, views, _: _axes_misfit(t.spatial_axes, views, 2)),
    T.RandAffined: Rule(affine, _resampler_obstacle, _affine_misfit),
    T.RandGridDistortiond: Rule(grid_distortion, _resampler_obstacle),
    T.RandScaleIntensityd: Rule(
        scale, lambda t: _cast_obstacle(t.scaler.dtype), lambda t, views, _: _intensity_misfit(t.scaler, views)
    ),
    T.RandShiftIntensityd: Rule(
        shift,
        lambda t: "safe=True" if t.shifter._shifter.safe else "factor_key" if any(t.factor_key) else None,
        lambda t, views, _: _intensity_misfit(t.shifter, views),
    ),
    T.RandCoarseDropoutd: Rule(coarse_dropout, _dropout_obstacle),
    T.EnsureTyped: Rule(
        ensure_type,
        lambda t: _cast_obstacle(*t.dtype) if t.converter.data_type == "tensor" else "it makes NumPy arrays",
        _device_misfit,
    ),
}
