"""The networks behind --model and --model-size."""

from __future__ import annotations

from typing import Any

from monai.networks.nets import DynUNet, SegResNet, UNet
from torch import nn

_CLASSES: dict[str, Any] = {"unet": UNet, "segresnet": SegResNet, "dynunet": DynUNet}
_LEVELS = {"small": 3, "medium": 4, "large": 5}  # the number of resolutions
# With residual units, MONAI's UNet ends in a convolution from every output to every output, at full resolution.
_MAX_RESIDUAL_OUTPUTS = 32


def network_stride(size: str) -> int:
    """A patch's sizes must be multiples of this."""
    return 2 ** (_LEVELS[size] - 1)


def network_arguments(model: str, size: str, spatial_dims: int, in_channels: int, out_channels: int) -> dict[str, Any]:
    """The arguments of MONAI's class. They are plain values, so that a checkpoint can hold them."""
    levels = _LEVELS[size]
    widths = tuple(min(320, (32 if size == "large" else 16) << level) for level in range(levels))
    halvings = (2,) * (levels - 1)
    own: dict[str, dict[str, Any]] = {
        "unet": {"channels": widths, "strides": halvings, "num_res_units": 1 + (size != "small"), "norm": "batch"},
        "segresnet": {
            "init_filters": {"small": 8, "medium": 16, "large": 32}[size],
            "blocks_down": (1, 2, 2, 4, 4)[:levels],
            "blocks_up": (1,) * (levels - 1),
        },
        "dynunet": {
            "kernel_size": (3,) * levels,
            "strides": (1, *halvings),
            "upsample_kernel_size": halvings,
            "filters": widths,
        },
    }
    if out_channels > _MAX_RESIDUAL_OUTPUTS:  # a second level at each resolution takes the place of those units
        doubled = tuple(width for width in widths for _ in range(2))[:-1]
        own["unet"] |= {"channels": doubled, "strides": (2, 1) * (levels - 1), "num_res_units": 0}
    return {"spatial_dims": spatial_dims, "in_channels": in_channels, "out_channels": out_channels, **own[model]}


def build_network(config: dict[str, Any]) -> nn.Module:
    return _CLASSES[config["model"]](**config["network"])
