"""MONAI's networks and blocks whose data flow is known. Nothing here imports MONAI.

A block that calls a norm and then an activation from its own `forward` is rewritten around that chain.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcore._targets.torch.networks.known import WRAPPERS, Wrapper, declare
from fastcore._targets.upstream import Upstream

Chain = Callable[[Tensor], Tensor]


def _only_chain(block: Any, chain: Chain, input: Tensor) -> Tensor:
    return chain(input)


def _residual(block: Any, chain: Chain, input: Tensor) -> Tensor:
    return chain(input).add_(input)


def _projected_residual(block: Any, chain: Chain, input: Tensor) -> Tensor:
    output = chain(input)
    for name in ("conv3", "norm3"):
        input = getattr(block, name)(input) if hasattr(block, name) else input
    return block.lrelu(output.add_(input))


def _vnet_down(block: Any, chain: Chain, input: Tensor) -> Tensor:
    smaller = chain(input)
    return block.act_function2(block.ops(_dropped(block, smaller)) + smaller)


def _vnet_up(block: Any, chain: Chain, input: Tensor, skip: Tensor) -> Tensor:
    input, skip = _dropped(block, input), block.dropout2(skip)  # in the order in which MONAI draws the masks
    joined = torch.cat([chain(input), skip], 1)
    return block.act_function2(block.ops(joined) + joined)


def _dropped(block: Any, input: Tensor) -> Tensor:
    return input if block.dropout is None else block.dropout(input)


def _with_metadata(output: Tensor, input: Any) -> Tensor:
    return input.update_meta([output.as_subclass(type(input))], None, (input,), {})[0]


_META_TENSOR = "monai.data.meta_tensor:MetaTensor"
WRAPPERS[_META_TENSOR] = Wrapper(Upstream(f"{_META_TENSOR}.__torch_function__"), _with_metadata)

declare("monai.networks.blocks.convolutions:ResidualUnit", shortcut="conv residual")
declare("monai.networks.blocks.dynunet_block:UnetBasicBlock", "conv1 norm1 lrelu conv2 norm2 lrelu", _only_chain)
declare("monai.networks.blocks.dynunet_block:UnetResBlock", "conv1 norm1 lrelu conv2 norm2", _projected_residual)
declare("monai.networks.blocks.segresnet_block:ResBlock", "norm1 act conv1 norm2 act conv2", _residual)
declare("monai.networks.nets.segresnet_ds:SegResBlock", "norm1 act1 conv1 norm2 act2 conv2", _residual)
declare("monai.networks.nets.vnet:LUConv", "conv_block act_function", _only_chain)
declare("monai.networks.nets.vnet:DownTransition", "down_conv bn1 act_function1", _vnet_down)
declare("monai.networks.nets.vnet:UpTransition", "up_conv bn1 act_function1", _vnet_up, inputs=2)
declare("monai.networks.nets.vnet:OutputTransition", "conv_block act_function1 conv2", _only_chain)
# It also hands its deep supervision's outputs to the network, through a list.
declare("monai.networks.nets.dynunet:DynUNetSkipLayer", may_start_region=False)

_RUN_AS_WRITTEN = {
    "blocks.dynunet_block": "UnetOutBlock UnetUpBlock",
    "blocks.unetr_block": "UnetrBasicBlock UnetrPrUpBlock UnetrUpBlock",
    "layers.simplelayers": "SkipConnection",
    "nets.attentionunet": "AttentionBlock AttentionLayer AttentionUnet ConvBlock UpConv",
    "nets.basic_unet": "BasicUNet UpCat",
    "nets.densenet": "DenseNet DenseNet121 DenseNet169 DenseNet201 DenseNet264 _DenseLayer",
    "nets.dynunet": "DynUNet",
    "nets.segresnet": "SegResNet",
    "nets.unet": "UNet",
    "nets.vnet": "InputTransition VNet",
}
for _module, _names in _RUN_AS_WRITTEN.items():
    for _name in _names.split():
        declare(f"monai.networks.{_module}:{_name}")
