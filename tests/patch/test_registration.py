"""Registration under the patch gives MONAI's results."""

import monai
import pytest
import torch
from monai.data import MetaTensor
from monai.losses import BendingEnergyLoss, DiffusionLoss, LocalNormalizedCrossCorrelationLoss
from monai.networks.blocks import DVF2DDF, Warp
from torch.utils.checkpoint import checkpoint

from fastcore._compat import releases
from fastcore._ops import grid_sample, select
from tests.patch.comparing import patched, same_as_stock

pytestmark = [
    pytest.mark.skipif(not select.extension(), reason="it tests the C++ backend"),
    pytest.mark.filterwarnings("ignore:.*(native grid_sample|non-tuple sequence)"),
]
jitters = pytest.mark.skipif(not releases.SINCE_1_6_1, reason="in an older MONAI, jitter raises")


def replaced(report, name):
    return sum(count for key, count in report.replaced.items() if name in key)


def trained(module, *shapes, wrap=lambda tensor, _: tensor, overwrites=None):
    def program():
        leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
        inputs = [wrap(leaf * 1, index) for index, leaf in enumerate(leaves)]
        output = module(*inputs)
        if overwrites is not None:
            inputs[overwrites].mul_(3)
        output.sin().sum().backward()
        return output.detach(), [leaf.grad.as_subclass(torch.Tensor) for leaf in leaves]

    return program


def with_affine(tensor, index):
    return MetaTensor(tensor, torch.eye(4) * (index + 2))


@pytest.mark.parametrize("sizes", [(9, 11), (6, 7, 9)])
@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_warp_even_if_its_field_is_overwritten(sizes, padding):
    shapes = (2, 2, *sizes), (2, len(sizes), *sizes)
    program = trained(Warp(padding_mode=padding), *shapes, wrap=with_affine, overwrites=1)
    assert replaced(same_as_stock(program, check=True), "Warp") == 1


def test_a_velocity_field_is_integrated_in_a_checkpoint():
    integrate = DVF2DDF(3)
    program = trained(lambda field: checkpoint(integrate, field, use_reentrant=False), (1, 3, 6, 7, 9))
    assert replaced(same_as_stock(program, 1e-4), "Warp") >= 3


@pytest.mark.parametrize(
    ("module", "shapes"),
    [
        (lambda: Warp("nearest"), [(1, 1, 5, 6), (1, 2, 5, 6)]),
        (lambda: Warp(padding_mode="reflection"), [(1, 1, 5, 6), (1, 2, 5, 6)]),
        pytest.param(lambda: Warp(jitter=True), [(1, 1, 5, 6), (1, 2, 5, 6)], marks=jitters),
        (lambda: LocalNormalizedCrossCorrelationLoss(2, reduction="none"), [(1, 1, 5, 6)] * 2),
        (lambda: BendingEnergyLoss(reduction="none"), [(1, 2, 5, 6)]),
        (DiffusionLoss, [(1, 1, 9)]),
    ],
)
def test_other_options_run_monais_code(module, shapes):
    assert not same_as_stock(trained(module(), *shapes)).replaced


@pytest.mark.parametrize("kernel", ["rectangular", "triangular", "gaussian"])
@pytest.mark.parametrize(("sizes", "reduction"), [((9, 11), "sum"), ((6, 7, 9), "mean")])
def test_local_correlation(kernel, sizes, reduction):
    loss = LocalNormalizedCrossCorrelationLoss(len(sizes), 5, kernel, reduction, smooth_nr=1e-3)
    report = same_as_stock(trained(loss, *[(2, 2, *sizes)] * 2, wrap=with_affine), 1e-4, check=True)
    assert replaced(report, "LocalNormalizedCrossCorrelationLoss") == 1


def test_a_flat_image_correlates_as_in_float64():
    loss, images = LocalNormalizedCrossCorrelationLoss(3, 5), 100 + 1e-2 * torch.rand(2, 1, 1, 9, 9, 9)
    torch.testing.assert_close(patched(lambda: loss(*images))[0], loss(*images.double()).float())


@pytest.mark.parametrize("kind", [BendingEnergyLoss, DiffusionLoss])
@pytest.mark.parametrize(("sizes", "normalize", "reduction"), [((9, 11), False, "sum"), ((6, 7, 9), True, "mean")])
def test_roughness_even_if_its_field_is_overwritten(kind, sizes, normalize, reduction):
    loss = kind(normalize, reduction)
    program = trained(lambda x: loss(x) / 1000, (2, len(sizes), *sizes), wrap=with_affine, overwrites=0)
    assert replaced(same_as_stock(program, check=True), kind.__name__) == 1


def test_voxelmorph_on_a_batch_with_metadata():
    def program():
        model = monai.networks.nets.VoxelMorph(monai.networks.nets.VoxelMorphUNet(3, 2, 4, (4, 4), (4,)))
        moving, fixed = (monai.data.list_data_collate([with_affine(torch.rand(1, 8, 8, 8), i)]) for i in range(2))
        warped, field = model(moving, fixed)
        return warped, field, LocalNormalizedCrossCorrelationLoss()(warped, fixed) + BendingEnergyLoss()(field)

    assert replaced(same_as_stock(program), "Warp") == 8


class Transformer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.flow = torch.nn.Conv3d(2, 3, 1)

    def forward(self, image):
        return torch.nn.functional.grid_sample(image, self.flow(image).permute(0, 2, 3, 4, 1), align_corners=False)


def test_any_network_that_samples_a_grid(monkeypatch):
    if select.extension().isa() == "baseline":
        pytest.skip("networks' ops need AVX2")
    calls, sample = [], grid_sample.grid_sample
    monkeypatch.setattr(grid_sample, "grid_sample", lambda *args: calls.append(1) or sample(*args))
    same_as_stock(trained(Transformer(), (1, 2, 16, 16, 17)), 1e-3, check=True)
    assert calls
