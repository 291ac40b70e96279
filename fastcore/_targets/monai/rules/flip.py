"""Flips and quarter turns."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from monai import transforms as T
from monai.utils import ensure_tuple

from fastcore._compat.transforms import drawn_axis, drawn_quarter_turns
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.rules.forms import array_form, common_rank, draw, draw_both, first_image, wrap_records
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.sample import Sample


@rule(T.Flip, T.Flipd)
def flip(transform: Any, images: Images, sample: Sample) -> None:
    flipper = array_form(transform)
    for image in images.values():
        flip_and_record(flipper, image, spatial_axes(image, flipper.spatial_axis))


@rule(T.RandFlip, T.RandFlipd)
def rand_flip(transform: Any, images: Images, sample: Sample) -> None:
    flipper = transform.flipper
    axes = [spatial_axes(image, flipper.spatial_axis) for image in images.values()]
    fires = draw(transform)
    for image, own_axes in zip(images.values(), axes, strict=True):
        if fires:
            flip_and_record(flipper, image, own_axes)
        image.metadata.wrap_record(transform, image.spatial_shape)


@rule(T.RandAxisFlip, T.RandAxisFlipd)
def rand_axis_flip(transform: Any, images: Images, sample: Sample) -> None:
    inner = array_form(transform)
    common_rank(*images.values())
    if fires := draw_both(transform, first_image(images), always=True):
        inner.flipper.spatial_axis = drawn_axis(inner)
    for image in images.values():
        if fires:
            flip_and_record(inner.flipper, image, [drawn_axis(inner)])
        wrap_records(transform, image)


@rule(T.Rotate90, T.Rotate90d)
def rotate90(transform: Any, images: Images, sample: Sample) -> None:
    rotator = array_form(transform)
    for image in images.values():
        turn_and_record(rotator, image, plane_of(image, rotator.spatial_axes), rotator.k)


@rule(T.RandRotate90, T.RandRotate90d)
def rand_rotate90(transform: Any, images: Images, sample: Sample) -> None:
    planes = [plane_of(image, transform.spatial_axes) for image in images.values()]
    fires = draw(transform)
    for image, plane in zip(images.values(), planes, strict=True):
        if fires:
            turn_and_record(transform, image, plane, drawn_quarter_turns(transform) % 4, "Rotate90")
        image.metadata.wrap_record(transform, image.spatial_shape)


def flip_axes(image: LazyImage, axes: list[int]) -> None:
    """As `Flip`, without its record."""
    for axis in axes:
        image.flip(axis)
        image.metadata.flip(axis, image.spatial_shape[axis])
    image.is_borrowed = True  # MONAI's result is a copy, even with no axes


def spatial_axes(image: LazyImage, given: Any) -> list[int]:
    """Counted from 0, without the channel axis."""
    rank = image.ndim - 1
    if type(given) is int and 0 <= given < rank:
        return [given]
    listed = range(rank) if given is None else given if type(given) is tuple else ensure_tuple(given)
    axes = [int(axis) % rank for axis in listed if isinstance(axis, int | np.integer) and -rank <= axis < rank]
    if len(set(axes)) < len(listed):
        raise UnsupportedSample(f"its axes, {given}, are not distinct axes of a {rank}-D image")
    return axes


def plane_of(image: LazyImage, given: Any) -> list[int]:
    if len(axes := spatial_axes(image, given)) != 2:
        raise UnsupportedSample("it is not given two axes")
    return axes


def flip_and_record(flipper: Any, image: LazyImage, axes: list[int]) -> None:
    flip_axes(image, axes)
    image.metadata.push_record(flipper, image.spatial_shape, {"axes": flipper.spatial_axis})


def turn_and_record(transform: Any, image: LazyImage, plane: list[int], turns: int, name: str | None = None) -> None:
    image.metadata.push_record(transform, image.spatial_shape, {"axes": plane, "k": turns}, name)
    quarter_turn(image, plane, turns % 4)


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
    image.is_borrowed = True  # MONAI's result is a copy, even after a whole turn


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
