"""One rule for each MONAI transform that can be fused, filed by family. Importing a family registers its rules."""

from fastcore._lazy.rules import crop, elastic, flip, label_crop, pad, resize, spacing, warp, weighted_crop  # noqa: F401
from fastcore._lazy.rules.registry import RULES, Images, Rule, UnsupportedSample

__all__ = ["RULES", "Images", "Rule", "UnsupportedSample"]
