"""Small networks, and how an accelerated one is compared with stock."""

import contextlib
import copy
import itertools
from unittest import mock

import torch
import torch.nn.functional as F
from monai.networks import nets
from monai.networks.nets.efficientnet import MBConvBlock
from torch import nn

from fastcore._ops.convolution import table
from fastcore._targets.monai import attention
from fastcore._targets.torch.networks import calls as module_calls
from fastcore._targets.torch.networks import norm, shortcuts, tokens
from fastcore.nn import accelerate


@contextlib.contextmanager
def replacing_small_layers():
    """They are otherwise left to torch, which is faster on them."""
    table.choose_by_shape.cache_clear()
    limits = {"MIN_SIZES": dict.fromkeys(norm.MIN_SIZES, (1, 2)), "MIN_CUDA_BYTES": 0, "_LANES": 1}
    with (
        mock.patch.object(table, "MIN_MULTIPLICATIONS", 1),
        mock.patch.multiple(norm, **limits),
        mock.patch.object(module_calls, "MIN_SHRINKING_INPUT", 0),
        mock.patch.object(shortcuts, "MIN_DENSE_ELEMENTS", 1),
        replacing_small_transformers(),
    ):
        yield
    table.choose_by_shape.cache_clear()


@contextlib.contextmanager
def replacing_small_transformers():
    """Their linear layers too, on any CPU with AVX2."""
    cpus = dict.fromkeys(itertools.product([False, True], ["avx2", "avx512"]), torch.inf)
    sizes = {"MIN_MULTIPLICATIONS": 1, "MIN_SIDE": 2, "MIN_NORM_ROWS": 1}
    tokens.take_products()
    with mock.patch.multiple(tokens, PRODUCT_CPUS=cpus, **sizes), mock.patch.object(attention, "MIN_SCORES", 1):
        yield


class HandWritten(nn.Module):
    """It shares an activation, reads a norm's output twice, changes one in place, and calls `view`."""

    def __init__(self):
        super().__init__()
        self.act = nn.PReLU()
        self.stem = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), self.act)
        self.norm = nn.InstanceNorm3d(4, affine=True, track_running_stats=True)
        self.conv = nn.Conv3d(4, 6, 3, padding="same")
        self.tail = nn.Sequential(nn.GroupNorm(2, 6), nn.LeakyReLU(0.1, inplace=True))
        self.head = nn.Linear(6, 2)

    def forward(self, image):
        normed = self.norm(self.stem(image))
        features = self.tail(self.conv(self.act(normed) + normed))
        features = F.relu(self.tail[0](features), inplace=True)
        return self.head(features.view(len(image), 6, -1).mT)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nets.DiffusionModelUNet(2, 1, 1, 1, (4, 8), (False, False), 2, resblock_updown=True)
        for parameter in self.net.parameters():  # MONAI starts some layers at zero
            nn.init.normal_(parameter, std=0.3)

    def forward(self, image):
        return self.net(image, torch.arange(len(image)))


def resnet(block, **options):
    return nets.ResNet(block, [1, 2, 1, 1], [4, 4, 6, 6], 2, 1, num_classes=3, **options)


def mobile_blocks():
    blocks = (MBConvBlock(2, 4, 4, 3, stride, [18, 20], ratio, 0.25) for stride, ratio in ((1, 1), (1, 3), (2, 2)))
    return nn.Sequential(*blocks)


def dynunet(axes, **options):
    return nets.DynUNet(axes, 1, 2, [3] * 4, [1, 2, 2, 1], [2, 2, 1], (4, 6, 8, 8), **options)


# Each network, and the shape of its input.
NETWORKS = {
    "UNet": (lambda: nets.UNet(3, 1, 3, (4, 8, 8), (2, 2), num_res_units=2), (2, 1, 20, 16, 28)),
    "UNet 2D": (lambda: nets.UNet(2, 2, 3, (4, 8, 8), (2, 2), norm="batch", dropout=0.1), (3, 2, 36, 44)),
    "BasicUNet": (lambda: nets.BasicUNet(2, 1, 2, (4, 4, 4, 8, 8, 4)), (2, 1, 67, 53)),
    "DynUNet": (lambda: dynunet(3, deep_supervision=True), (1, 1, 16, 20, 12)),
    "DynUNet residual": (lambda: dynunet(2, res_block=True), (2, 1, 36, 44)),
    "SegResNet": (lambda: nets.SegResNet(3, 8, 2, 3, blocks_down=(1, 1), blocks_up=(1,)), (1, 2, 10, 12, 14)),
    "SegResNetDS": (lambda: nets.SegResNetDS(2, 4, blocks_down=(1, 1)), (2, 1, 20, 22)),
    "AttentionUnet": (lambda: nets.AttentionUnet(3, 1, 2, (4, 8, 8), (2, 2)), (2, 1, 12, 16, 20)),
    "VNet": (lambda: nets.VNet(2, 1, 2, act="prelu"), (2, 1, 32, 32)),
    "UNETR": (lambda: nets.UNETR(1, 2, 32, 4, 8, 8, 2, spatial_dims=2), (2, 1, 32, 32)),
    "DenseNet121": (lambda: nets.DenseNet121(2, 1, 3, init_features=8, growth_rate=4), (3, 1, 70, 66)),
    "ResNet": (lambda: resnet("basic", shortcut_type="A", no_max_pool=True), (3, 1, 30, 34)),
    "ResNet bottleneck": (lambda: resnet("bottleneck"), (3, 1, 60, 66)),
    "DiffusionModelUNet": (Denoiser, (2, 1, 12, 16)),
    "EfficientNet blocks": (mobile_blocks, (4, 4, 18, 20)),
    "hand-written": (HandWritten, (2, 1, 7, 9, 11)),
}


def chain(norm=nn.InstanceNorm3d, activation=nn.ReLU):
    """Its input has the shape of `image()`. With ReLU, the backward pass recomputes the last layer's input."""
    return nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), norm(4, affine=True), activation(), nn.Conv3d(4, 3, 3))


def image():
    return torch.randn(2, 2, 5, 6, 7)


def accelerated_copy(model):
    return accelerate(copy.deepcopy(model))


def results(model, input, call=None):
    """The output, gradients and buffers after one step, by name."""
    torch.manual_seed(1)
    input = input.detach().requires_grad_()
    model.zero_grad()
    output = (call or model)(input)
    # Not a sum, whose gradient a last norm would cancel.
    (output * torch.arange(output.numel()).view(output.shape).cos().to(output)).sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), "input": input.grad, **gradients, **dict(model.named_buffers())}


def assert_same(found, expected):
    """For small models, in which rounding moves no value across an activation's kink."""
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-4)


def norms_run(calls):
    """How many of our norms have run forwards since the last look. They must all be the extension's."""
    seen, calls[:] = list(calls), []
    assert ("reference", "measure") not in seen
    return seen.count(("cpp", "measure"))


def saved_bytes(model, input):
    """What autograd keeps for the backward pass, apart from the parameters."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(input)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())
