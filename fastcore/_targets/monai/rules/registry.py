"""What a rule is, and the table of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from monai.data import MetaTensor, get_track_meta
from monai.transforms import MapTransform, RandomizableTrait
from torch import Tensor

from fastcore._compat import releases
from fastcore._compat.transforms import has_fired
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.metadata import Metadata
from fastcore._targets.monai.sample import ARRAY, Sample, materialize_keys

Images = dict[Any, LazyImage]  # under those of the transform's keys that the sample has, or under `ARRAY`

# It draws the transform's parameters from the transform's own random state, in MONAI's order, and changes the images
# or the sample in place. One that makes several samples of one returns them.
Apply = Callable[[Any, Images, Sample], list[Sample] | None]


class UnsupportedSample(Exception):
    """Raised by a rule, with a reason that can follow "not fused, as". The transform then runs as MONAI wrote it.

    The rule of a random transform must raise it before it draws a number or changes an image. Any other rule may have
    changed its `images` by then, but nothing else in the sample.
    """


class Rule(NamedTuple):
    apply: Apply
    unsupported_options: Callable[[Any], str | None]
    takes_images: bool
    converts_to_tensor: bool
    takes_dicts: bool
    is_random: bool


RULES: dict[type, Rule] = {}


def rule(
    *kinds: type,
    unsupported_options: Callable[[Any], str | None] = lambda transform: None,
    takes_images: bool = True,
    converts_to_tensor: bool = True,
) -> Callable[[Apply], Apply]:
    """Register a function as the rule of some MONAI classes.

    Args:
        kinds: The classes, in array or dictionary form.
        unsupported_options: Given a transform, says why it cannot be fused, whatever the sample.
        takes_images: If false, the rule gets no images, and works on the sample's values, whatever they are.
        converts_to_tensor: Whether each image first becomes a MetaTensor, or a plain tensor while metadata is not
            tracked, as in most of MONAI's transforms.
    """

    def register(apply: Apply) -> Apply:
        for kind in kinds:
            form = (issubclass(kind, MapTransform), issubclass(kind, RandomizableTrait))
            RULES[kind] = Rule(apply, unsupported_options, takes_images, converts_to_tensor, *form)
        return apply

    return register


def first_image(images: Images) -> LazyImage:
    return next(iter(images.values()))


def common_spatial_shape(images: Images) -> tuple[int, ...]:
    """For a rule that draws one set of parameters for all its keys."""
    shape = first_image(images).spatial_shape
    if any(image.spatial_shape != shape for image in images.values()):
        raise UnsupportedSample("its keys differ in size")
    return shape


def require_exact_alignment(align_corners: Any) -> None:
    if align_corners and not releases.ALIGNS_CORNERS_EXACTLY:
        raise UnsupportedSample(releases.OLD_ALIGNMENT)


def with_options(transform: Any, images: Images, *options: Any) -> Iterator[tuple[Any, ...]]:
    """Each image of a dictionary transform, followed by its key's entry in each per-key option."""
    for key, *own in zip(transform.keys, *options, strict=True):
        if key in images:
            yield images[key], *own


def present_keys(transform: Any, sample: Sample) -> list[Any]:
    """For a rule that takes no images: the keys that it is to change."""
    if ARRAY in sample.values:
        return [ARRAY]
    keys = [key for key in transform.keys if key in sample.values]
    if len(set(keys)) < (len(keys) if transform.allow_missing_keys else len(transform.keys)):
        raise UnsupportedSample("a key is missing or repeated")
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


def draw_firing(transform: Any, data: Any = None) -> bool:
    """Call the transform's `randomize`, and return whether it fires."""
    transform.randomize(data)
    return has_fired(transform)
