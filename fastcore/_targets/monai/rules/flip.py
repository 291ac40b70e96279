"""Flips and quarter turns."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from monai import transforms as T
from monai.transforms.utils import map_spatial_axes

from fastcore._compat.transforms import drawn_axis, drawn_quarter_turns, has_fired
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, draw_firing, first_image, rule
from fastcore._targets.monai.sample import Sample


@rule(T.Flip, T.Flipd)
def flip(transform: Any, images: Images, sample: Sample) -> None:
    flipper = getattr(transform, "flipper", transform)
    for image in images.values():
        _flip(flipper, image, _spatial_axes(image, flipper.spatial_axis))


@rule(T.RandFlip, T.RandFlipd)
def rand_flip(transform: Any, images: Images, sample: Sample) -> None:
    flipper = transform.flipper
    axes = [_spatial_axes(image, flipper.spatial_axis) for image in images.values()]
    fires = draw_firing(transform)
    for image, own_axes in zip(images.values(), axes, strict=True):
        if fires:
            _flip(flipper, image, own_axes)
        image.metadata.wrap_record(transform, image.spatial_shape)


@rule(T.RandAxisFlip)
def rand_axis_flip(transform: Any, images: Images, sample: Sample) -> None:
    transform.randomize(first_image(images))
    _flip_drawn_axis(transform, first_image(images))


@rule(T.RandAxisFlipd, unsupported_options=lambda t: None if t.flipper.prob == 1 else "its flipper has a prob")
def rand_axis_flipd(transform: Any, images: Images, sample: Sample) -> None:
    if len({image.ndim for image in images.values()}) > 1:
        raise UnsupportedSample("its keys differ in their number of axes")
    fires = draw_firing(transform)
    transform.flipper.randomize(first_image(images))
    for image in images.values():
        if fires:
            _flip_drawn_axis(transform.flipper, image)
        image.metadata.wrap_record(transform, image.spatial_shape)


@rule(T.Rotate90, T.Rotate90d)
def rotate90(transform: Any, images: Images, sample: Sample) -> None:
    rotator = getattr(transform, "rotator", transform)
    for image in images.values():
        _turn(rotator, image, _plane(image, rotator.spatial_axes), rotator.k % 4)


@rule(T.RandRotate90, T.RandRotate90d)
def rand_rotate90(transform: Any, images: Images, sample: Sample) -> None:
    planes = [_plane(image, transform.spatial_axes) for image in images.values()]
    fires = draw_firing(transform)
    for image, plane in zip(images.values(), planes, strict=True):
        if fires:
            _turn(transform, image, plane, drawn_quarter_turns(transform) % 4, "Rotate90")
        image.metadata.wrap_record(transform, image.spatial_shape)


def flip_axes(image: LazyImage, spatial_axis: Any) -> None:
    """As `Flip`, without its record."""
    for axis in _spatial_axes(image, spatial_axis):
        _flip_axis(image, axis)


def _spatial_axes(image: LazyImage, given: Any) -> list[int]:
    """Counted from 0, without the channel axis."""
    rank = image.ndim - 1
    if type(given) is int and 0 <= given < rank:
        return [given]
    is_usual = type(given) is tuple and all(type(axis) is int and axis >= 0 for axis in given)
    axes = list(given) if is_usual else [int(axis) - 1 for axis in map_spatial_axes(image.ndim, given)]
    if not all(0 <= axis < rank for axis in axes) or len(set(axes)) < len(axes):
        raise UnsupportedSample("its axes are not distinct spatial axes")
    return axes


def _plane(image: LazyImage, given: Any) -> list[int]:
    if len(axes := _spatial_axes(image, given)) != 2:
        raise UnsupportedSample("it is not given two axes")
    return axes


def _flip_axis(image: LazyImage, axis: int) -> None:
    image.flip(axis)
    image.metadata.flip(axis, image.spatial_shape[axis])


def _flip(flipper: Any, image: LazyImage, axes: list[int]) -> None:
    for axis in axes:
        _flip_axis(image, axis)
    image.metadata.push_record(flipper, image.spatial_shape, {"axes": flipper.spatial_axis})


def _flip_drawn_axis(transform: Any, image: LazyImage) -> None:
    if has_fired(transform):
        transform.flipper.spatial_axis = drawn_axis(transform)
        _flip(transform.flipper, image, [transform.flipper.spatial_axis])
    image.metadata.wrap_record(transform, image.spatial_shape)


def _turn(transform: Any, image: LazyImage, plane: list[int], turns: int, name: str | None = None) -> None:
    image.metadata.push_record(transform, image.spatial_shape, {"axes": plane, "k": turns}, name)
    quarter_turn(image, plane, turns)


def quarter_turn(image: LazyImage, plane: list[int], turns: int) -> None:
    """As `Rotate90`, without its record."""
    first, second = plane
    image.metadata.multiply_affine(_turn_matrix(image.spatial_shape, first, second, turns))
    for axis in ((), (second,), (first, second), (first,))[turns]:
        image.flip(axis)
    if turns % 2:
        order = list(range(image.ndim - 1))
        order[first], order[second] = second, first
        image.permute(order)


@functools.lru_cache(1024)
def _turn_matrix(shape: tuple[int, ...], first: int, second: int, turns: int) -> np.ndarray:
    """With the rounded cosine of a right angle, as in MONAI: it decides ties in a later nearest resampling."""
    rank, cosine = len(shape), math.cos(math.pi / 2)
    turn, to_center, from_center = np.eye(rank + 1), np.eye(rank + 1), np.eye(rank + 1)
    turn[first, first], turn[first, second], turn[second, first], turn[second, second] = cosine, 1, -1, cosine
    from_center[:rank, rank] = (np.array(shape) - 1) / 2
    to_center[:rank, rank] = -from_center[:rank, rank]
    if turns % 2:
        to_center[[first, second], rank] = to_center[[second, first], rank]
    for _ in range(turns):
        to_center = turn @ to_center
    return from_center @ to_center
