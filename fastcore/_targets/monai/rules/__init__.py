"""One rule for each MONAI transform that can be fused, filed by family. Importing a family registers its rules."""

from fastcore._targets.monai.rules import (  # noqa: F401
    contrast,
    conversion,
    crop,
    discrete,
    elastic,
    flip,
    intensity,
    invert,
    label_crop,
    noise,
    normalize,
    pad,
    reading,
    resize,
    spacing,
    structure,
    warp,
)
from fastcore._targets.monai.rules.registry import RULES, Images, Rule, UnsupportedSample

__all__ = ["RULES", "Images", "Rule", "UnsupportedSample"]
