"""The data flow of MONAI's `MBConvBlock`, all of whose layers have private names."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

_DEPTHWISE = "_depthwise_conv_padding _depthwise_conv _bn1 _swish"
CHAINS = f"_expand_conv _bn0 _swish {_DEPTHWISE}, {_DEPTHWISE}, _project_conv _bn2"
Chain = Callable[[Tensor], Tensor]


def run_block(block: Any, expand_and_convolve: Chain, convolve: Chain, project: Chain, input: Tensor) -> Tensor:
    wide = convolve(input) if block.expand_ratio == 1 else expand_and_convolve(block._expand_conv_padding(input))
    if block.has_se:
        gate = block._se_reduce(block._se_reduce_padding(block._se_adaptpool(wide)))
        wide = block._se_expand(block._se_expand_padding(block._swish(gate))).sigmoid() * wide
    output = project(block._project_conv_padding(wide))
    if not (block.id_skip and block.stride == 1 and block.in_channels == block.out_channels):
        return output
    if rate := block.drop_connect_rate:
        output = sys.modules[type(block).__module__].drop_connect(output, p=rate, training=block.training)
    return output + input
