"""MONAI's networks and blocks whose data flow is known, and torchvision's and nnU-Net's. Nothing here imports them.

A block that calls a norm and then an activation from its own `forward` is rewritten around that chain.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastcore._compat import efficientnet
from fastcore._ops.norm.spec import SILU
from fastcore._targets.torch.networks.known import WRAPPERS, Wrapper, declare
from fastcore._targets.torch.networks.state import passed_on
from fastcore._targets.upstream import Upstream

Chain = Callable[..., Tensor]


def _unit(block: Any, residual: Chain, chain: Chain, input: Tensor) -> Tensor:
    shortcut = residual(input)
    return chain(input, lambda: shortcut)


def _skip_connection(block: Any, chain: Chain, input: Tensor) -> Tensor:
    return torch.cat([input, chain(input)], block.dim) if block.mode == "cat" else block.forward(input)


def _residual(block: Any, chain: Chain, input: Tensor) -> Tensor:
    return chain(input, lambda: passed_on(input))


def _projected_residual(block: Any, chain: Chain, input: Tensor) -> Tensor:
    def shortcut() -> Tensor:
        projected = block.conv3(input) if hasattr(block, "conv3") else input
        return block.norm3(projected) if hasattr(block, "norm3") else projected

    return chain(input, shortcut)


def _resnet_block(block: Any, chain: Chain, input: Tensor) -> Tensor:
    return chain(input, lambda: passed_on(input) if block.downsample is None else block.downsample(passed_on(input)))


def _keeps_input(block: Any) -> bool:
    """Whether its shortcut has no layer that works in place, which autograd forbids on an input that is passed on."""
    layers = block.downsample.modules() if isinstance(block.downsample, nn.Module) else ()
    return not any(getattr(layer, "inplace", False) for layer in layers)


def _encoder_block(block: Any, chain: Chain, input: Tensor) -> Tensor:
    if block.apply_stochastic_depth or block.apply_se:
        return block.forward(input)
    shortcut = block.skip(input)
    return chain(input, lambda: shortcut)


def _resnet_stages(network: Any, features: Tensor, skips_pooling: bool = False) -> Tensor:
    for name in ("maxpool", "layer1", "layer2", "layer3", "layer4", "avgpool")[skips_pooling:]:
        features = getattr(network, name)(features)
    return features


def _resnet(network: Any, stem: Chain, input: Tensor) -> Tensor:
    features = _resnet_stages(network, stem(input), bool(network.no_max_pool))
    features = features.view(len(features), -1)
    return features if network.fc is None else network.fc(features)


def _torchvision_resnet(network: Any, stem: Chain, input: Tensor) -> Tensor:
    return network.fc(torch.flatten(_resnet_stages(network, stem(input)), 1))


def _diffusion_block(
    block: Any, first: Chain, convolve: Chain, second: Chain, input: Tensor, embedding: Tensor
) -> Tensor:
    hidden, resize = first(input), block.downsample if block.upsample is None else block.upsample
    if resize is not None:
        input, hidden = resize(input), resize(hidden)
    hidden, shift = convolve(hidden), block.time_emb_proj(block.nonlinearity(embedding))
    hidden = second(hidden + shift[(slice(None),) * 2 + (None,) * (2 if block.spatial_dims == 2 else 3)])
    return block.skip_connection(input) + hidden


def _vnet_down(block: Any, chain: Chain, input: Tensor) -> Tensor:
    smaller = chain(input)
    return block.act_function2(block.ops(_dropped(block, smaller)) + smaller)


def _vnet_up(block: Any, chain: Chain, input: Tensor, skip: Tensor) -> Tensor:
    input, skip = _dropped(block, input), block.dropout2(skip)  # in the order in which MONAI draws the masks
    joined = torch.cat([chain(input), skip], 1)
    return block.act_function2(block.ops(joined) + joined)


def _dropped(block: Any, input: Tensor) -> Tensor:
    return input if block.dropout is None else block.dropout(input)


def _swish(layer: Any) -> tuple[int, float] | None:
    return (SILU, 0.0) if type(layer.alpha) in (int, float) and layer.alpha == 1 else None


def _with_metadata(output: Tensor, input: Any) -> Tensor:
    return input.update_meta([output.as_subclass(type(input))], None, (input,), {})[0]


_META_TENSOR = "monai.data.meta_tensor:MetaTensor"
WRAPPERS[_META_TENSOR] = Wrapper(Upstream(f"{_META_TENSOR}.__torch_function__"), _with_metadata)

declare("monai.networks.blocks.convolutions:ResidualUnit", "residual, conv +", _unit, shortcut="conv residual")
declare("monai.networks.blocks.dynunet_block:UnetBasicBlock", "conv1 norm1 lrelu conv2 norm2 lrelu")
declare(
    "monai.networks.blocks.dynunet_block:UnetResBlock", "conv1 norm1 lrelu conv2 norm2 += lrelu", _projected_residual
)
declare(
    "monai.networks.blocks.segresnet_block:ResBlock", "norm1 act conv1 norm2 act conv2 +=", _residual, shares_input=True
)
declare(
    "monai.networks.nets.segresnet_ds:SegResBlock", "norm1 act1 conv1 norm2 act2 conv2 +=", _residual, shares_input=True
)
declare("monai.networks.nets.vnet:LUConv", "conv_block act_function")
declare("monai.networks.nets.vnet:DownTransition", "down_conv bn1 act_function1", _vnet_down)
declare("monai.networks.nets.vnet:UpTransition", "up_conv bn1 act_function1", _vnet_up, inputs=2)
declare("monai.networks.nets.vnet:OutputTransition", "conv_block act_function1 conv2")
_BASIC, _BOTTLENECK = "conv1 bn1 {0} conv2 bn2 += {0}", "conv1 bn1 {0} conv2 bn2 {0} conv3 bn3 += {0}"
for _path, _chain, _name in (
    ("monai.networks.nets.resnet:ResNetBlock", _BASIC, "act"),
    ("monai.networks.nets.resnet:ResNetBottleneck", _BOTTLENECK, "act"),
    ("torchvision.models.resnet:BasicBlock", _BASIC, "relu"),
    ("torchvision.models.resnet:Bottleneck", _BOTTLENECK, "relu"),
):
    declare(_path, _chain.format(_name), _resnet_block, shares_input=True, is_usual=_keeps_input)
declare("monai.networks.nets.resnet:ResNet", "conv1 bn1 act", _resnet)
declare("torchvision.models.resnet:ResNet", "conv1 bn1 relu", _torchvision_resnet)
declare(
    "monai.networks.nets.diffusion_model_unet:DiffusionUNetResnetBlock",
    "norm1 nonlinearity, conv1, norm2 nonlinearity conv2",
    _diffusion_block,
    inputs=2,
)
declare("monai.networks.nets.efficientnet:MBConvBlock", efficientnet.CHAINS, efficientnet.run_block)
declare("monai.networks.blocks.activation:MemoryEfficientSwish", activation=lambda layer: (SILU, 0.0))
declare("monai.networks.blocks.activation:Swish", activation=_swish)
declare("monai.networks.layers.simplelayers:SkipConnection", "submodule", _skip_connection)
declare("monai.networks.nets.unet:UNet", "model")
for _name in ("", "121", "169", "201", "264"):
    declare(f"monai.networks.nets.densenet:DenseNet{_name}", "features class_layers", shrinks=True)
declare("monai.networks.nets.densenet:_DenseLayer", grows="layers")
declare("torchvision.models.densenet:_DenseBlock", joins=True)
declare(
    "torchvision.models.densenet:_DenseLayer",
    when_joined="norm1 relu1 conv1 norm2 relu2 conv2",
    is_usual=lambda layer: not (layer.memory_efficient or (layer.drop_rate > 0 and layer.training)),
)
_NNUNET = "dynamic_network_architectures.building_blocks"
declare(f"{_NNUNET}.simple_conv_blocks:ConvDropoutNormReLU", "all_modules")
declare(f"{_NNUNET}.simple_conv_blocks:StackedConvBlocks", "convs")
declare(f"{_NNUNET}.residual:BasicBlockD", "conv1 conv2 += nonlin2", _encoder_block)
declare(f"{_NNUNET}.residual:BottleneckD", "conv1 conv2 conv3 += nonlin3", _encoder_block)
# It also hands its deep supervision's outputs to the network, through a list.
declare("monai.networks.nets.dynunet:DynUNetSkipLayer", may_start_region=False)

_RUN_AS_WRITTEN = {
    "blocks.dynunet_block": "UnetOutBlock UnetUpBlock",
    "blocks.unetr_block": "UnetrBasicBlock UnetrPrUpBlock UnetrUpBlock",
    "nets.attentionunet": "AttentionBlock AttentionLayer AttentionUnet ConvBlock UpConv",
    "nets.basic_unet": "BasicUNet UpCat",
    "nets.dynunet": "DynUNet",
    "nets.segresnet": "SegResNet",
    "nets.vnet": "InputTransition VNet",
}
for _module, _names in _RUN_AS_WRITTEN.items():
    for _name in _names.split():
        declare(f"monai.networks.{_module}:{_name}")
