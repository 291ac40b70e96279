"""Every public name of `monai.transforms`, with faster subclasses in place of some of its transforms."""

# mypy: disable-error-code="assignment"
# ruff: noqa: F401, F403

from monai.transforms import *

from fastcore.transforms._components import FillHoles, KeepLargestConnectedComponent, RemoveSmallObjects
from fastcore.transforms._compose import Compose
from fastcore.transforms._discrete import Activations, AsDiscrete
from fastcore.transforms._invert import Invertd
from fastcore.transforms._post_dictionary import (
    Activationsd,
    AsDiscreted,
    FillHolesd,
    KeepLargestConnectedComponentd,
    RemoveSmallObjectsd,
)

ActivationsD = ActivationsDict = Activationsd
AsDiscreteD = AsDiscreteDict = AsDiscreted
FillHolesD = FillHolesDict = FillHolesd
InvertD = InvertDict = Invertd
KeepLargestConnectedComponentD = KeepLargestConnectedComponentDict = KeepLargestConnectedComponentd
RemoveSmallObjectsD = RemoveSmallObjectsDict = RemoveSmallObjectsd
