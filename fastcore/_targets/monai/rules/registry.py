"""What a rule is, and the table of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from monai.transforms import MapTransform, RandomizableTrait

from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.sample import Sample
from fastcore._targets.upstream import Upstream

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
    calls_user_code: bool
    takes_dicts: bool
    is_random: bool
    is_postprocessing: bool
    upstream: Upstream  # the class's code


RULES: dict[type, Rule] = {}

# For `relies_on`: a transform that calls one of MONAI's layers does not name its `forward`.
SAMPLER = "monai.networks.layers.spatial_transforms:AffineTransform.forward"
SMOOTHER = "monai.networks.layers.simplelayers:GaussianFilter.forward"


def rule(
    *kinds: type,
    unsupported_options: Callable[[Any], str | None] = lambda transform: None,
    takes_images: bool = True,
    converts_to_tensor: bool = True,
    calls_user_code: bool = False,
    relies_on: Any = None,
) -> Callable[[Apply], Apply]:
    """Register a function as the rule of some MONAI classes.

    Args:
        kinds: The classes, in array or dictionary form.
        unsupported_options: Given a transform, says why it cannot be fused, whatever the sample.
        takes_images: If false, the rule gets no images, and works on the sample's values, whatever they are.
        converts_to_tensor: Whether each image first becomes a MetaTensor, or a plain tensor while metadata is not
            tracked, as in most of MONAI's transforms.
        calls_user_code: Whether the transform hands the values of its keys to a function, whoever wrote that.
        relies_on: A root (see `Upstream`) that the rule also stands for, and that the classes run without naming it.
    """

    def register(apply: Apply) -> Apply:
        for kind in kinds:
            form = (issubclass(kind, MapTransform), issubclass(kind, RandomizableTrait))
            origin = (kind.__module__.startswith("monai.transforms.post."), Upstream(kind, *filter(None, [relies_on])))
            RULES[kind] = Rule(
                apply, unsupported_options, takes_images, converts_to_tensor, calls_user_code, *form, *origin
            )
        return apply

    return register
