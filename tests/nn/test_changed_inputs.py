"""Where torch saves a copy of a module's input, the program may change the input before the backward pass."""

import pytest
import torch
from monai.networks.nets.efficientnet import MBConvBlock
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.nn.networks import accelerated_copy, assert_same, results
from tests.nn.test_shortcuts import torchvision_dense


def padded():
    return nn.ZeroPad2d(1), nn.Conv2d(4, 4, 3, groups=4)


# Each takes four channels, and perhaps a slice of a wider tensor.
MODULES = {
    "padding": lambda: nn.Sequential(*padded()),
    "padding after an identity": lambda: nn.Sequential(nn.Identity(), nn.Dropout(0), *padded()),
    "EfficientNet's first block": lambda: MBConvBlock(2, 4, 4, 3, 1, [6, 7], 1, 0.25, drop_connect_rate=0),
    "torchvision's dense block": torchvision_dense,
    "group norm of a slice": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 4, 1)),
    "instance norm of a slice": lambda: nn.Sequential(nn.InstanceNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)),
}


class AddingInPlace(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.first, self.module = nn.Conv2d(3, 6 if "slice" in name else 4, 1), MODULES[name]()

    def forward(self, input):
        features = self.first(input)
        features[:, :4] += self.module(features[:, :4])[:, -4:]
        return features.square()


def offloaded(model, input):
    with torch.autograd.graph.save_on_cpu():
        return model(input)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize(
    "call",
    [nn.Module.__call__, offloaded, lambda model, x: checkpoint(model, x, use_reentrant=False)],
    ids=["plain", "offloaded", "checkpoint"],
)
def test_the_gradients_are_stocks(name, call):
    if name == "group norm of a slice" and torch.__version__ >= "2.14":
        pytest.skip("torch now saves the slice itself")
    stock, input = AddingInPlace(name), torch.randn(2, 3, 6, 7)
    assert_same(*(results(m, input, lambda x, m=m: call(m, x)) for m in (accelerated_copy(stock), stock)))
