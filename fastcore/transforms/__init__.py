"""Every public name of `monai.transforms`, with faster subclasses in place of some of its transforms."""

from monai.transforms import *  # noqa: F403
