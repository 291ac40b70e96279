"""The forward and backward pass of stock losses and warps that only the patch replaces."""

import functools

import torch
from monai import losses
from monai.networks.blocks import DVF2DDF, Warp

from fastcore import patch

TITLE = "Warps and other losses, under the patch"
DEVICES = ["cpu"]
IMAGE, FIELD = (1, 1, 96, 96, 80), (1, 3, 96, 96, 80)
CASES = {  # the module, and its inputs' shapes. The first input gets a gradient
    "DVF2DDF 3x96x96x80, 3 steps": (lambda: DVF2DDF(3), FIELD),
    "Warp 8x2x192^2": (Warp, (8, 2, 192, 192), (8, 2, 192, 192)),
    "Local correlation 96x96x80, window 9": (lambda: losses.LocalNormalizedCrossCorrelationLoss(3, 9), IMAGE, IMAGE),
    "Bending energy 3x96x96x80": (losses.BendingEnergyLoss, FIELD),
    "Cross-entropy 2x14x64^3": (lambda: cross_entropy(14, 2, 64, 64, 64), (2, 14, 64, 64, 64)),
    "Cross-entropy 32x6": (lambda: cross_entropy(6, 32), (32, 6)),
    "BCE 2x3x64^3": (torch.nn.BCEWithLogitsLoss, *[(2, 3, 64, 64, 64)] * 2),
    "SSIM 2x1x64^3": (lambda: losses.SSIMLoss(3), *[(2, 1, 64, 64, 64)] * 2),
    "SSIM 8x1x192^2": (lambda: losses.SSIMLoss(2), *[(8, 1, 192, 192)] * 2),
    "clDice 2x2x64^3": (losses.SoftclDiceLoss, *[(2, 2, 64, 64, 64)] * 2),
    "Focal 2x3x64^3": (losses.FocalLoss, *[(2, 3, 64, 64, 64)] * 2),
}
CONTENDERS = ["fastcore", "MONAI"]


def cross_entropy(classes, *shape):
    return functools.partial(torch.nn.CrossEntropyLoss(), target=torch.randint(classes, shape))


@functools.lru_cache(maxsize=1)
def prepared(case):
    make, *shapes = CASES[case]
    torch.manual_seed(0)
    module, (first, *rest) = make(), (torch.rand(shape) for shape in shapes)
    upstream = torch.rand_like(module(first.requires_grad_(), *rest))
    return lambda: torch.autograd.grad(module(first, *rest), first, upstream)


def test_patched_losses(race, entry):
    case, _, contender = entry
    run = prepared(case)
    expected = run()[0]
    try:
        if contender == "fastcore":
            patch.install(quiet=True)
        assert (run()[0] - expected).norm() <= 1e-3 * expected.norm()
        race(run)
    finally:
        patch.uninstall()
