"""The detection transforms. MONAI's own code moves the boxes, which are few, while their images stay lazy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from monai import transforms as T
from monai.apps.detection.transforms import array as box_arrays
from monai.apps.detection.transforms import dictionary as D
from monai.utils import ensure_tuple, fall_back_tuple

from fastcore._compat.transforms import drawn_quarter_turns, drawn_zoom, has_fired, set_drawn_zoom
from fastcore._lazy.executor import read_values
from fastcore._lazy.image import LazyImage
from fastcore._lazy.voxel_index import search
from fastcore._targets.monai.rules.crop import crop_to_slices, piece_of
from fastcore._targets.monai.rules.flip import flip_and_record, plane_of, spatial_axes, turn_and_record
from fastcore._targets.monai.rules.forms import common_shape, convert_to_tensor, draw, draw_both, first_image
from fastcore._targets.monai.rules.label_crop import checked_guide, readable_indices
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.rules.resize import least_zoom, zoom_and_record, zoom_options
from fastcore._targets.monai.sample import Sample, materialize_keys
from fastcore._tree import wrap_as_subclass

_READ_THE_AFFINE = (D.AffineBoxToImageCoordinated, D.AffineBoxToWorldCoordinated)


@rule(D.ConvertBoxModed, D.ConvertBoxToStandardModed, D.StandardizeEmptyBoxd, takes_images=False)
@rule(D.ClipBoxToImaged, *_READ_THE_AFFINE, takes_images=False)
def change_boxes(transform: Any, images: Images, sample: Sample) -> None:
    """These read only the shape or the metadata of the boxes' image."""
    keys = [*transform.keys, *getattr(transform, "label_keys", ())]
    keys += [*map(T.TraceableTransform.trace_key, transform.keys)]
    stand_ins, reads_affine = {}, isinstance(transform, _READ_THE_AFFINE)
    for key in ensure_tuple(getattr(transform, "box_ref_image_keys", ())):
        if key in keys or not (image := sample.image(key)) or (reads_affine and not image.metadata.is_tracked):
            keys += [key, getattr(transform, "image_meta_key", key)]
        elif reads_affine:
            stand_ins[key] = wrap_as_subclass(torch.empty(0), image.metadata.kind, image.metadata.final_attributes())
    materialize_keys([sample], keys)
    results = transform(sample.values | stand_ins)
    sample.values.update({key: value for key, value in results.items() if key not in stand_ins})


@rule(D.FlipBoxd, D.RandFlipBoxd, takes_images=False)
def flip_boxes(transform: Any, images: Images, sample: Sample) -> None:
    images, flipper, is_random = _images(transform, sample), transform.flipper, type(transform) is D.RandFlipBoxd
    axes = spatial_axes(first_image(images), flipper.spatial_axis)
    fires = draw(transform) if is_random else True
    for image in _as_tensors(images.values()):
        if fires:
            flip_and_record(flipper, image, axes)
        if is_random:
            _nest_record(transform, image)
    size = torch.Size(first_image(images).spatial_shape)
    for key in transform.box_keys:
        boxes = transform.box_flipper(sample.values[key], size) if fires else sample.values[key]
        _set_boxes(transform, sample, key, boxes, spatial_size=size)


@rule(D.RotateBox90d, takes_images=False)
def turn_boxes(transform: Any, images: Images, sample: Sample) -> None:
    images, rotator = _images(transform, sample), transform.img_rotator
    shape, plane = first_image(images).spatial_shape, plane_of(first_image(images), rotator.spatial_axes)
    for image in _as_tensors(images.values()):
        turn_and_record(rotator, image, plane, rotator.k)
    for key in transform.box_keys:
        boxes = transform.box_rotator(sample.values[key], list(shape))
        _set_boxes(transform, sample, key, boxes, spatial_size=list(first_image(images).spatial_shape))


@rule(D.RandRotateBox90d, takes_images=False)
def rand_turn_boxes(transform: Any, images: Images, sample: Sample) -> None:
    images = _images(transform, sample)
    shape, plane = first_image(images).spatial_shape, plane_of(first_image(images), transform.spatial_axes)
    if not draw(transform) or not (turns := drawn_quarter_turns(transform)) % 4:
        return
    for image in _as_tensors(images.values()):
        turn_and_record(transform, image, plane, turns % 4, "Rotate90")
        _nest_record(transform, image)
    for key in transform.box_keys:
        boxes = box_arrays.RotateBox90(turns, transform.spatial_axes)(sample.values[key], list(shape))
        _set_boxes(transform, sample, key, boxes, rand_k=turns, spatial_size=list(first_image(images).spatial_shape))


@rule(D.ZoomBoxd, takes_images=False)
def zoom_boxes(transform: Any, images: Images, sample: Sample) -> None:
    images, zoomer = _images(transform, sample), transform.zoomer
    shape = first_image(images).spatial_shape
    if len(ensure_tuple(zoomer.zoom)) != len(shape):
        raise UnsupportedSample("it does not have one factor for each spatial axis")
    options = _zoom_options(transform, zoomer, images, zoomer.zoom)
    zoomer.zoom = _zoom_boxes(transform, sample, zoomer.zoom, shape)
    for image, how, padding in options:
        convert_to_tensor(image)
        zoom_and_record(zoomer, image, zoomer.zoom, how, padding)


@rule(D.RandZoomBoxd, takes_images=False)
def rand_zoom_boxes(transform: Any, images: Images, sample: Sample) -> None:
    images, zoomer = _images(transform, sample), transform.rand_zoom
    shape = first_image(images).spatial_shape
    options = _zoom_options(transform, zoomer, images, least_zoom(zoomer, len(shape)))
    if fires := draw_both(transform, first_image(images), always=True):
        set_drawn_zoom(zoomer, _zoom_boxes(transform, sample, drawn_zoom(zoomer), shape))
    for image, how, padding in options:
        convert_to_tensor(image)
        if fires:
            zoom_and_record(zoomer, image, drawn_zoom(zoomer), how, padding, "Zoom")
            image.metadata.wrap_record(zoomer, shape)
        _nest_record(transform, image)


def _zoom_options(transform: Any, zoomer: Any, images: Images, least: Sequence[float]) -> list[tuple[Any, ...]]:
    """Rounding a factor to whole voxels, and then the size down, can cost up to two voxels."""
    own = {name: getattr(transform, name) for name in ("mode", "padding_mode", "align_corners")}
    by_key = SimpleNamespace(keys=transform.image_keys, dtype=[None] * len(images), **own)
    pairs = zip(least, first_image(images).spatial_shape, strict=True)
    return zoom_options(by_key, zoomer, images, [factor - 2 / length for factor, length in pairs])


def _zoom_boxes(transform: Any, sample: Sample, factors: Sequence[float], shape: Sequence[int]) -> list[float]:
    """Returns the factors as MONAI rounds them, to a whole number of voxels."""
    factors, size = [round(factor * n) / n for factor, n in zip(factors, shape, strict=True)], torch.Size(shape)
    for key in transform.box_keys:
        boxes = box_arrays.ZoomBox(factors, transform.keep_size)(sample.values[key], src_spatial_size=size)
        _set_boxes(transform, sample, key, boxes, zoom=factors, src_spatial_size=size)
    return factors


@rule(D.RandCropBoxByPosNegLabeld)
def crop_around_boxes(transform: Any, images: Images, sample: Sample) -> list[Sample]:
    shape, keys = common_shape(images), [transform.box_keys, *transform.label_keys]
    if tuple(images) != tuple(transform.image_keys):
        raise UnsupportedSample("one of its image_keys is missing")
    _require_boxes(sample, keys, images)
    guide = checked_guide(sample.image(transform.thresh_image_key), shape) if transform.thresh_image_key else None
    boxes, *labels = (sample.values[key] for key in keys)
    transform.spatial_size = fall_back_tuple(transform.spatial_size_, shape)
    given = [sample.values.pop(key, None) for key in (transform.fg_indices_key, transform.bg_indices_key)]
    are_given = all(each is not None for each in given)
    indices = map(readable_indices, given) if are_given else _center_indices(transform, boxes, shape, guide)
    transform.randomize(boxes, shape, *indices)
    pieces = []
    for center in transform.centers:
        wanted = T.SpatialCrop(roi_center=tuple(center), roi_size=transform.spatial_size).slices
        slices = [slice(int(max(s.start, 0)), int(min(s.stop, n))) for s, n in zip(wanted, shape, strict=True)]
        box_cropper = box_arrays.SpatialCropBox(roi_slices=slices)
        pieces.append(piece := piece_of(sample, images))
        for key in images:
            crop_to_slices(box_cropper, piece.values[key], slices, "SpatialCrop")
        kept_boxes, kept_labels = box_cropper(boxes, labels)
        for key, value in zip(keys, (kept_boxes, *kept_labels), strict=False):
            piece.set(key, value)
    return pieces


def _center_indices(transform: Any, boxes: Any, shape: tuple[int, ...], guide: LazyImage | None) -> list[Any]:
    """Where a crop's centre is near a box, and where it is not."""
    mask, rank = torch.zeros((1, *shape), dtype=torch.bool), len(shape)
    for box in transform.generate_fg_center_boxes_np(boxes, shape).tolist():
        mask[0][tuple(map(slice, box[:rank], box[rank:]))] = True
    guides = [(mask, mask.dtype), *([(read_values(guide), guide.dtype)] if guide else [])]
    return search(guides, transform.image_threshold, None, True, None, False)


def _images(transform: Any, sample: Sample) -> Images:
    """The images, all of one size, of a transform whose keys name boxes too. The boxes are made ready to change."""
    images = {}
    for key in transform.image_keys:
        if not (image := sample.image(key)):
            raise UnsupportedSample(sample.why_no_image(key))
        images[key] = image
    owners = set(transform.box_ref_image_keys)
    if not owners or not owners.issubset(images) or len(images) < len(transform.image_keys):
        raise UnsupportedSample("its boxes do not belong to one of its image_keys, or it names a key twice")
    common_shape(images)
    _require_boxes(sample, transform.box_keys, images)
    materialize_keys([sample], [transform.trace_key(key) for key in transform.box_keys])
    return images


def _require_boxes(sample: Sample, keys: Sequence[Any], images: Images) -> None:
    if unfit := [key for key in keys if key in images or key not in sample.values]:
        raise UnsupportedSample(f"the sample has no boxes or labels under {unfit[0]!r}")
    materialize_keys([sample], keys)


def _as_tensors(images: Iterable[LazyImage]) -> Iterator[LazyImage]:
    for image in images:
        convert_to_tensor(image)
        yield image


def _set_boxes(transform: Any, sample: Sample, key: Any, boxes: Any, **extra_info: Any) -> None:
    sample.set(key, boxes)
    transform.push_transform(sample.values, key, extra_info=extra_info | {"type": "box_key"})


def _nest_record(transform: Any, image: LazyImage) -> None:
    """As `Metadata.wrap_record`, but that the outer record has the size after the transform."""
    if (metadata := image.metadata).is_tracked:
        metadata.push_record(transform, image.spatial_shape, metadata.pop_record() if has_fired(transform) else {})
