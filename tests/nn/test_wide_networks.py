"""Networks with enough channels for Winograd's large tiles: their error against float64, and what they learn."""

import copy

import pytest
import torch
from monai.losses import DiceCELoss
from monai.networks import nets

from fastcore.nn import explain
from tests.nn.networks import accelerated_copy
from tests.ops.test_convolution import needs_avx2

pytestmark = needs_avx2

NETWORKS = {
    "DynUNet": (lambda: nets.DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], (32, 64, 128)), (1, 1, 16, 16, 24)),
    "thick slices": (
        lambda: nets.DynUNet(3, 1, 2, [(1, 3, 3), 3, 3], [1, (1, 2, 2), 2], [(1, 2, 2), 2], (32, 32, 64)),
        (1, 1, 4, 32, 32),
    ),
    "HighResNet": (lambda: nets.HighResNet(2, 1, 2), (2, 1, 32, 32)),
    "VNet": (lambda: nets.VNet(2, 1, 2), (1, 1, 64, 64)),
}


def uses_winograd(model, image):
    return any("Winograd" in row.reason for row in explain(model, image).layers)


@pytest.mark.parametrize("mean", [0, 30])
@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_the_output_is_close_to_float64(name, mean):
    make, shape = NETWORKS[name]
    stock, image = make().eval(), torch.randn(shape) + mean
    ours, exact = accelerated_copy(stock), copy.deepcopy(stock).double()(image.double())
    assert uses_winograd(ours, image)
    our_error, stock_error = ((model(image) - exact).norm() / exact.norm() for model in (ours, stock))
    assert our_error <= max(2e-5, 3 * stock_error)


def discs(count):
    """Faint discs in noise, and their masks."""
    centres, grid = (
        8 + 16 * torch.rand(count, 2, 1, 1),
        torch.stack(torch.meshgrid([torch.arange(32)] * 2, indexing="ij")),
    )
    mask = ((grid - centres).norm(dim=1, keepdim=True) < 7).float()
    return mask + torch.randn(mask.shape), mask


def dice_after_training(model):
    torch.manual_seed(1)
    optimizer, loss = torch.optim.Adam(model.parameters(), 3e-3), DiceCELoss(to_onehot_y=True, softmax=True)
    for _ in range(30):
        image, mask = discs(4)
        optimizer.zero_grad()
        loss(model(image), mask).backward()
        optimizer.step()
    image, mask = discs(32)
    found = model(image).argmax(1, keepdim=True)
    return float(2 * (found * mask).sum() / (found.sum() + mask.sum()))


def test_training_reaches_stocks_dice():
    stock = nets.DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], (32, 32, 64))
    ours = accelerated_copy(stock)
    assert uses_winograd(ours, discs(4)[0])
    expected = dice_after_training(stock)
    assert expected > 0.9
    assert dice_after_training(ours) == pytest.approx(expected, abs=0.005)
