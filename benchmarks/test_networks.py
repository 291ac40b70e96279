"""The forward and backward pass of medical networks, one prediction, and the memory kept for the backward pass."""

import copy
import functools

import pytest
import torch
from monai.networks.nets import DynUNet, SegResNet, UNet

from fastcore._ops import buffers
from fastcore.nn import accelerate
from tests.nn.networks import saved_bytes

TITLE = "Networks"


def unet(classes):
    return UNet(3, 1, classes, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)


NETWORKS = {  # and the shape of the input
    "UNet 2x1x96^3, 2 classes": (lambda: unet(2), (2, 1, 96, 96, 96)),
    "UNet 2x1x96^3, 14 classes": (lambda: unet(14), (2, 1, 96, 96, 96)),
    "SegResNet 1x4x64^3": (lambda: SegResNet(3, 16, 4, 3), (1, 4, 64, 64, 64)),
    "DynUNet 2x1x48^3": (
        lambda: DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, (32, 64, 128, 256)),
        (2, 1, 48, 48, 48),
    ),
}
PREDICTION = "UNet 2x1x96^3, 14 classes, prediction"
CASES = NETWORKS | {PREDICTION: NETWORKS["UNet 2x1x96^3, 14 classes"]}
COMPILED = "UNet 2x1x96^3, 14 classes"  # the README's. Compiling takes a minute for each network


def CONTENDERS(case, device):
    return ["fastcore", "MONAI", "MONAI channels last"] + ["MONAI compiled"] * (case == COMPILED)


def built(case, device="cpu"):
    torch.manual_seed(0)
    make, shape = CASES[case]
    return make().to(device), torch.randn(shape, device=device)


def step(name, stock, image, is_training):
    """On a GPU it runs under autocast, as users' steps do."""
    model = copy.deepcopy(stock).train(is_training)
    if name == "fastcore":
        accelerate(model)
    elif name != "MONAI":
        model, image = (each.to(memory_format=torch.channels_last_3d) for each in (model, image))
    forward = torch.compile(model, dynamic=False) if name == "MONAI compiled" else model

    def run():
        with torch.set_grad_enabled(is_training), torch.autocast(image.device.type, enabled=image.is_cuda):
            output = forward(image)
        if is_training:
            model.zero_grad()
            output.backward(output.detach())
        return output.detach(), next(model.parameters()).grad

    return run


@functools.lru_cache(maxsize=1)
def contenders(case, device):
    torch.compiler.reset()
    stock, image = built(case, device)
    runs = {name: step(name, stock, image, case != PREDICTION) for name in CONTENDERS(case, device)}
    expected = runs["MONAI"]()
    for name in runs.keys() - {"MONAI"}:
        for found, right in list(zip(runs[name](), expected, strict=True))[: 1 if case == PREDICTION else 2]:
            assert (found - right).float().norm() <= (0.05 if device == "cuda" else 0.005) * right.float().norm(), name
    return runs


def test_network(race, entry, request):
    case, device, contender = entry
    run = contenders(case, device)[contender]
    if request.node.name.endswith("-0]"):  # the first turn reads the peak memory, which idle buffers would hide
        buffers.release()
    race(run)


@pytest.mark.parametrize("case", NETWORKS)
def test_memory_kept_for_the_backward_pass(report, case):
    stock, image = built(case)
    for name, model in (("fastcore", accelerate(copy.deepcopy(stock))), ("MONAI", stock)):
        report(f"{case}: MB kept for the backward pass", name, saved_bytes(model, image) / 1e6)
