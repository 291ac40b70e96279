"""One rule for each MONAI transform that can be fused, filed by family. Importing a module registers its rules."""

import importlib
import pkgutil

from fastcore._targets.monai.rules.registry import RULES, Images, Rule, UnsupportedSample

__all__ = ["RULES", "Images", "Rule", "UnsupportedSample"]

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
