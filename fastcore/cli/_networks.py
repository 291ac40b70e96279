"""The networks behind --model and --model-size."""

from __future__ import annotations

from typing import Any

from monai.networks.nets import DynUNet, SegResNet, UNet
from torch import nn

_CLASSES: dict[str, Any] = {"unet": UNet, "segresnet": SegResNet, "dynunet": DynUNet}
_LEVELS = {"small": 3, "medium": 4, "large": 5}  # the number of resolutions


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
    return {"spatial_dims": spatial_dims, "in_channels": in_channels, "out_channels": out_channels, **own[model]}


def build_network(config: dict[str, Any]) -> nn.Module:
    return _CLASSES[config.get("model", "unet")](**config["network"])
