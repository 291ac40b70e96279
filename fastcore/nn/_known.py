"""The modules whose data flow is known. MONAI's are listed by name, so that a torch user need not import it."""

from __future__ import annotations

import functools
import inspect
import zlib
from typing import Any

from torch import nn

from fastcore._compat.module_calls import classes_if_uncustomized, is_customized

CONVOLUTIONS = {nn.Conv2d: 2, nn.Conv3d: 3, nn.ConvTranspose2d: 2, nn.ConvTranspose3d: 3}  # with their spatial axes
INSTANCE_NORMS = {nn.InstanceNorm1d: 1, nn.InstanceNorm2d: 2, nn.InstanceNorm3d: 3}
BATCH_NORMS = {nn.BatchNorm1d: 1, nn.BatchNorm2d: 2, nn.BatchNorm3d: 3}
NORMS = {*INSTANCE_NORMS, *BATCH_NORMS, nn.GroupNorm}
ACTIVATIONS = {nn.ReLU, nn.LeakyReLU, nn.PReLU}
DROPOUTS = {nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d}

# No class here reads a MetaTensor's metadata, needs a certain memory layout, or changes a tensor through `.data`.
_TORCH_FILES = {"activation", "batchnorm", "container", "conv", "dropout", "flatten", "instancenorm", "linear"}
_TORCH_FILES |= {"normalization", "padding", "pooling", "upsampling"}
_MONAI_CLASSES = {
    "blocks.convolutions": {"ResidualUnit"},
    "blocks.dynunet_block": {"UnetBasicBlock", "UnetOutBlock", "UnetResBlock", "UnetUpBlock"},
    "blocks.segresnet_block": {"ResBlock"},
    "blocks.unetr_block": {"UnetrBasicBlock", "UnetrPrUpBlock", "UnetrUpBlock"},
    "layers.simplelayers": {"SkipConnection"},
    "nets.attentionunet": {"AttentionBlock", "AttentionLayer", "AttentionUnet", "ConvBlock", "UpConv"},
    "nets.basic_unet": {"BasicUNet", "UpCat"},
    "nets.densenet": {"DenseNet", "DenseNet121", "DenseNet169", "DenseNet201", "DenseNet264", "_DenseLayer"},
    "nets.dynunet": {"DynUNet", "DynUNetSkipLayer"},
    "nets.segresnet": {"SegResNet"},
    "nets.segresnet_ds": {"SegResBlock"},
    "nets.unet": {"UNet"},
    "nets.vnet": {"DownTransition", "InputTransition", "LUConv", "OutputTransition", "UpTransition", "VNet"},
}


def is_known(module: nn.Module) -> bool:
    """Whether calling the module runs a known `forward`, and nothing else."""
    return is_known_class(type(module)) and not is_customized(module)


def may_start_region(module: nn.Module) -> bool:
    """Whether no code but known `forward`s can see a tensor that is made in a call of it, other than its result."""
    # A skip layer of DynUNet also hands its deep supervision's outputs to the network, through a list.
    if type(module).__name__ == "DynUNetSkipLayer" or not is_known_class(type(module)):
        return False
    kinds = classes_if_uncustomized(module)
    return kinds is not None and all(map(is_known_class, kinds))


def is_sequential(kind: Any) -> bool:
    return kind.forward is nn.Sequential.forward and kind.__call__ is nn.Module.__call__


def is_residual_unit(kind: Any) -> bool:
    """Whether it is MONAI's ResidualUnit, in the version that returns `self.conv(x) + self.residual(x)`."""
    return kind.__name__ == "ResidualUnit" and is_known_class(kind) and source_checksum(kind.forward) == 0x44AEB9CD


def is_known_class(kind: Any) -> bool:
    return _is_known_class(kind, kind.forward)


@functools.lru_cache(maxsize=1024)
def _is_known_class(kind: Any, forward: Any) -> bool:
    home = getattr(forward, "__globals__", {}).get("__name__", "")  # it shows a patched `forward`, even a wrapped one
    if not home.startswith(("torch.nn.modules.", "monai.networks.")):
        return False
    return (
        is_sequential(kind)
        or kind.__module__.removeprefix("torch.nn.modules.") in _TORCH_FILES
        or kind.__name__ in _MONAI_CLASSES.get(kind.__module__.removeprefix("monai.networks."), ())
    )


@functools.cache
def source_checksum(function: Any) -> int | None:
    """Tells one version of a function from another, whatever its spacing. None if its source is not installed."""
    try:
        return zlib.crc32("".join(inspect.getsource(function).split()).encode())
    except OSError:
        return None
