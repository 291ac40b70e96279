"""MONAI's blocks that call a norm and then an activation from their own `forward`, rewritten around that chain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastcore.nn._chains import run_chain
from fastcore.nn._known import is_known_class, source_checksum

Chain = Callable[[Tensor], Tensor]


def _only_chain(block: Any, chain: Chain, input: Tensor) -> Tensor:
    return chain(input)


def _residual(block: Any, chain: Chain, input: Tensor) -> Tensor:
    return chain(input).add_(input)


def _projected_residual(block: Any, chain: Chain, input: Tensor) -> Tensor:
    projection = [getattr(block, name) for name in ("conv3", "norm3") if hasattr(block, name)]
    return block.lrelu(chain(input).add_(run_chain(projection, input)))


def _vnet_down(block: Any, chain: Chain, input: Tensor) -> Tensor:
    smaller = chain(input)
    return block.act_function2(block.ops(_dropped(block, smaller)) + smaller)


def _vnet_up(block: Any, chain: Chain, input: Tensor, skip: Tensor) -> Tensor:
    input, skip = _dropped(block, input), block.dropout2(skip)  # in the order in which MONAI draws the masks
    joined = torch.cat([chain(input), skip], 1)
    return block.act_function2(block.ops(joined) + joined)


def _dropped(block: Any, input: Tensor) -> Tensor:
    return input if block.dropout is None else block.dropout(input)


class Block(NamedTuple):
    checksum: int  # of the source of MONAI's `forward`. Any other version of it runs as it is
    chain: str  # the names of the children that feed each other and nothing else
    forward: Callable[..., Tensor]
    inputs: int = 1

    def layers(self, module: nn.Module) -> list[nn.Module]:
        return [getattr(module, name) for name in self.chain.split()]


BLOCKS = {
    "UnetBasicBlock": Block(0x923FC4D1, "conv1 norm1 lrelu conv2 norm2 lrelu", _only_chain),
    "UnetResBlock": Block(0x50B39791, "conv1 norm1 lrelu conv2 norm2", _projected_residual),
    "ResBlock": Block(0x938A2184, "norm1 act conv1 norm2 act conv2", _residual),
    "SegResBlock": Block(0x141924AC, "norm1 act1 conv1 norm2 act2 conv2", _residual),
    "LUConv": Block(0xFBBC2370, "conv_block act_function", _only_chain),
    "DownTransition": Block(0x241D9E7E, "down_conv bn1 act_function1", _vnet_down),
    "UpTransition": Block(0x2A649B40, "up_conv bn1 act_function1", _vnet_up, inputs=2),
    "OutputTransition": Block(0xEBF8B2B2, "conv_block act_function1 conv2", _only_chain),
}


def find_block(kind: type[nn.Module]) -> Block | None:
    block = BLOCKS.get(kind.__name__)
    return block if block and is_known_class(kind) and source_checksum(kind.forward) == block.checksum else None
