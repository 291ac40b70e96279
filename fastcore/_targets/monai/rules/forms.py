"""Reads a transform's array form and its dictionary form in one way: their options, keys and draws."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from monai.data import MetaTensor, get_track_meta
from monai.transforms import MapTransform
from torch import Tensor

from fastcore._compat.transforms import TRANSFORMS, has_fired
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.metadata import Metadata
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample
from fastcore._targets.monai.sample import ARRAY, Sample, materialize_keys

_ARRAY_FORMS: dict[type, str] = {}  # the attribute in which a class keeps its array form, if it has one


def array_form(transform: Any) -> Any:
    """The transform to which a dictionary transform hands each image, or else the transform itself."""
    if (name := _ARRAY_FORMS.get(type(transform))) is None:
        parts = vars(transform).items() if isinstance(transform, MapTransform) else ()
        name = _ARRAY_FORMS[type(transform)] = next((name for name, part in parts if isinstance(part, TRANSFORMS)), "")
    return getattr(transform, name, transform) if name else transform


def with_options(transform: Any, images: Images, owner: Any, *names: str) -> list[tuple[Any, ...]]:
    """Each image, followed by the named options. Where its key has none, or None, they are those of `owner`."""
    if ARRAY in images:
        return [(images[ARRAY], *[getattr(owner, name) for name in names])]
    columns = [[getattr(owner, name) if own is None else own for own in getattr(transform, name)] for name in names]
    return [(images[key], *own) for key, *own in zip(transform.keys, *columns, strict=True) if key in images]


def first_image(images: Images) -> LazyImage:
    return next(iter(images.values()))


def common_shape(images: Images) -> tuple[int, ...]:
    """The spatial shape, for a rule that draws one set of parameters for all its keys."""
    shape = first_image(images).spatial_shape
    if any(image.spatial_shape != shape for image in images.values()):
        raise UnsupportedSample("its keys differ in size")
    return shape


def common_rank(*images: LazyImage) -> int:
    """The number of spatial axes."""
    if any(image.ndim != images[0].ndim for image in images):
        raise UnsupportedSample("its keys differ in their number of axes")
    return images[0].ndim - 1


def present_keys(transform: Any, sample: Sample) -> list[Any]:
    """For a rule that takes no images: the keys that it is to change."""
    if ARRAY in sample.values:
        return [ARRAY]
    keys = [key for key in transform.keys if key in sample.values]
    if len(keys) < len(transform.keys) and not transform.allow_missing_keys:
        raise UnsupportedSample(sample.why_no_image(next(key for key in transform.keys if key not in keys)))
    if len(set(keys)) < len(keys):
        raise UnsupportedSample(f"its keys name {max(keys, key=keys.count)!r} twice")
    return keys


def apply_to_value(function: Callable[..., Any], sample: Sample, key: Any, *arguments: Any) -> None:
    """Run MONAI's code on one key, and leave the others lazy."""
    materialize_keys([sample], [key])
    sample.set(key, function(sample.values[key], *arguments))


def convert_to_tensor(image: LazyImage) -> None:
    """What `converts_to_tensor` does, for a rule that must first see the image's own type."""
    tracked = get_track_meta()
    if image.metadata.kind is not (MetaTensor if tracked else Tensor):
        image.metadata = Metadata.default(tracked, image.ndim)


def own_metadata(image: LazyImage) -> Metadata:
    """The metadata of a torch op's result: a copy of the input's, or none while metadata is not tracked."""
    if image.metadata.is_tracked and not get_track_meta():
        return Metadata.default(False, image.ndim)
    return image.metadata.private_copy()


def draw(transform: Any, data: Any = None) -> bool:
    """Call the transform's `randomize`, and return whether it fires."""
    transform.randomize(data)
    return has_fired(transform)


def draw_both(transform: Any, data: Any = None, always: bool = False) -> bool:
    """Draw for a transform, and then for its array form if it has fired, or `always`. Returns whether it fires."""
    if (inner := array_form(transform)) is transform:
        return draw(transform, data)
    if inner.prob != 1:
        raise UnsupportedSample(f"the {type(inner).__name__} inside it has a prob; set the outer transform's instead")
    if (fires := draw(transform)) or always:
        inner.randomize(data)
    return fires


def wrap_records(transform: Any, image: LazyImage) -> None:
    """A random transform nests the last record in its own. A dictionary form first has its array form do so."""
    if has_fired(transform) and (inner := array_form(transform)) is not transform:
        image.metadata.wrap_record(inner, image.spatial_shape)
    image.metadata.wrap_record(transform, image.spatial_shape)
