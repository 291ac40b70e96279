"""Every public name of `monai.transforms`, with faster subclasses in place of some of its transforms."""

from monai.transforms import *  # noqa: F403

from fastcore.transforms._compose import Compose  # noqa: F401
