"""SSIM and clDice give MONAI's results under the patch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.losses import SoftclDiceLoss, SSIMLoss, cldice
from monai.metrics import MultiScaleSSIMMetric
from torch.utils.checkpoint import checkpoint

from fastcore._ops import select, separable
from fastcore._targets.monai import structure_losses
from tests.ops import exact
from tests.patch.comparing import patched, same_as_stock
from tests.patch.test_registration import replaced, with_affine

pytestmark = pytest.mark.skipif(not select.extension(), reason="it tests the C++ backend")
SHAPES = [(2, 1, 19, 23), (1, 2, 12, 13, 17)]
few = settings(max_examples=25, deadline=None)
shapes = st.lists(st.integers(1, 7), min_size=4, max_size=5)


@pytest.fixture(autouse=True)
def small_input_is_replaced(monkeypatch):
    monkeypatch.setattr(structure_losses, "MIN_VOXELS", 1)


def trained(loss, shape, wrap=lambda tensor, _: tensor, levels=None):
    """With few levels, most windows have ties."""

    def program():
        leaves = [
            (torch.randint(levels, shape) / levels if levels else torch.rand(shape)).requires_grad_() for _ in "ab"
        ]
        value = loss(*(wrap(leaf * 1, index) for index, leaf in enumerate(leaves)))
        (value.sum() * leaves[0].numel()).backward()
        return value.detach(), [leaf.grad.as_subclass(torch.Tensor) for leaf in leaves]

    return program


@few
@given(shape=shapes, data=st.data())
def test_a_filter_equals_a_convolution_in_float64(calls, shape, data):
    taps = [torch.randn(data.draw(st.integers(1, size))) for size in shape[2:]]
    kernel = torch.stack(torch.meshgrid(*(each.double() for each in taps), indexing="ij")).prod(0)

    def stock(images):
        weight = kernel.to(images).expand(shape[1], 1, *kernel.shape)
        return getattr(F, f"conv{len(taps)}d")(images, weight, groups=shape[1])

    exact.assert_exact(lambda x: separable.filtered(x, [tuple(t.tolist()) for t in taps]), stock, torch.randn(shape))
    assert ("cpp", "resample") in calls


@few
@given(shape=shapes, window=st.tuples(*[st.sampled_from([3, 1])] * 3), has_nan=st.booleans())
def test_a_maximums_gradient_goes_where_torchs_does(shape, window, has_nan):
    window, images = window[5 - len(shape) :], torch.randint(3, shape).float()
    images[(images == 0) & (torch.rand(shape) < 0.2 * has_nan)] = torch.nan

    def stock(images):
        return getattr(F, f"max_pool{len(window)}d")(images, window, 1, [size // 2 for size in window])

    found = exact.with_gradients(lambda x: separable.dilated(x, window) * 1, images)
    torch.testing.assert_close(found, exact.with_gradients(stock, images), equal_nan=True)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "options",
    [{}, {"kernel_type": "uniform", "win_size": 4, "reduction": "none"}, {"data_range": 2.0, "kernel_sigma": 0.7}],
    ids=str,
)
def test_ssim(shape, options):
    program = trained(SSIMLoss(len(shape) - 2, **options), shape, with_affine)
    assert replaced(same_as_stock(program, 1e-4, check=True), "SSIM") == 1


def test_multi_scale_ssim_with_another_window_along_each_axis():
    metric = MultiScaleSSIMMetric(2, kernel_size=(3, 5), kernel_sigma=(1.0, 2.0), weights=(0.4, 0.6))

    def program():
        image = torch.rand(2, 3, 30, 41)
        with torch.inference_mode():
            return metric(image + torch.rand_like(image) / 4, image.double())

    assert replaced(same_as_stock(program), "SSIM") == 2


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("levels", [None, 3])
def test_cldice(shape, levels):
    shape = shape[0], 3, *shape[2:]
    program = trained(SoftclDiceLoss(), shape, with_affine, levels)
    assert replaced(same_as_stock(program, 1e-4, check=True), "skeleton") == 2


@pytest.mark.parametrize("loss", [lambda: SSIMLoss(3), SoftclDiceLoss], ids=["SSIM", "clDice"])
def test_a_checkpoint_and_a_second_derivative(loss):
    def penalty(first, second):
        (gradient,) = torch.autograd.grad(loss()(first, second), first, create_graph=True)
        return gradient.square().sum() + checkpoint(loss(), first, second, use_reentrant=False)

    assert same_as_stock(trained(penalty, SHAPES[1]), 1e-3).replaced


def test_a_changed_helper_of_monais_still_runs(monkeypatch):
    monkeypatch.setattr(cldice, "soft_dilate", lambda image: F.avg_pool2d(image, 3, 1, 1))
    same_as_stock(trained(SoftclDiceLoss(), (2, 2, 9, 11)), 1e-4)


@pytest.mark.parametrize(
    "wrap", [lambda x, _: x.double(), lambda x, _: x.to(memory_format=torch.channels_last)], ids=["float64", "layout"]
)
def test_other_input_runs_monais_code(wrap):
    assert not same_as_stock(trained(SoftclDiceLoss(), (2, 3, 9, 11), wrap)).replaced


def test_a_window_that_is_too_large_gets_torchs_error():
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        patched(trained(SSIMLoss(2), (1, 1, 9, 30)))
