"""batchgeneratorsv2's transforms one at a time, with options that nnU-Net's default pipeline does not use."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcore import patch

pytest.importorskip("nnunetv2")  # whose environment has the compared release of batchgeneratorsv2

from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.nnunet import random_binary_operator as binary
from batchgeneratorsv2.transforms.nnunet.seg_to_onehot import MoveSegAsOneHotToDataTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTransform
from batchgeneratorsv2.transforms.utils.seg_to_regions import ConvertSegmentationToRegionsTransform

TRANSFORMS = {
    "blur": lambda rank, a, b: GaussianBlurTransform((0.1, 1.5), a, b, 0.7),
    "low resolution": lambda rank, a, b: SimulateLowResolutionTransform(
        (0.3, 1.2), a, b, (0,) if b else None, None, 0.7
    ),
    "chosen channels": lambda rank, a, b: SimulateLowResolutionTransform((0.5, 1), a, b, None, (2, 0), 0.7),
    "gamma": lambda rank, a, b: GammaTransform((0.7, 1.5), 0.5, a, 0.7, 0.5),
    "one-hot": lambda rank, a, b: MoveSegAsOneHotToDataTransform(1 if a else -1, [3, 1], b),
    "scales": lambda rank, a, b: DownsampleSegForDSTransform([1, 0.5, [1, 1 / 3, 0.25][-rank:]]),
    "mask": lambda rank, a, b: MaskImageTransform([0, 2] if a else [], int(b), 0.1),
    "remove": lambda rank, a, b: RemoveLabelTransform(-1 if a else 2, 0, 1 if b else None),
    "regions": lambda rank, a, b: ConvertSegmentationToRegionsTransform([(1, 2, 3), [2], -1, []], int(a)),
    "spatial": lambda rank, a, b: SpatialTransform([9] * rank, 0, a, float(b), (0.1, 0.2), (1, 3), p_rotation=1),
}


def run(transform, shape, seed, change=lambda image: image):
    """The result, what became of the input, and the generators' next draws."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    # Crops, as SpatialTransform leaves them.
    image, labels = (
        change(torch.randn(4, *shape))[..., 1:],
        torch.randint(-1, 4, (2, *shape), dtype=torch.int16)[..., 1:],
    )
    return transform(image=image, segmentation=labels), image, labels, np.random.random(), torch.rand(1)


def compared(*arguments, **options):
    patch.uninstall()
    expected = run(*arguments)
    patch.install(quiet=True, **options)
    torch.testing.assert_close(run(*arguments), expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    return patch.report()


@pytest.mark.parametrize("name", TRANSFORMS)
@settings(max_examples=12)
@given(st.sampled_from([(6, 13), (72, 85), (6, 12, 17)]), st.booleans(), st.booleans(), st.integers(0, 999))
def test_it_gives_stocks_result_and_passes_its_check(name, shape, a, b, seed):
    transform = TRANSFORMS[name](len(shape), a, b)
    report = compared(transform, shape, seed, check=True)
    assert (report.replaced, report.beyond_rounding) == ({type(transform).__name__: 1}, [])
    assert report.differences.keys() == report.replaced.keys()


@pytest.mark.parametrize(
    ("transform", "change", "reason"),
    [
        (GammaTransform(0.8, 0, True, 1, 1), torch.zeros_like, "constant"),
        (GammaTransform(0.8, 0, True, 1, 1), lambda image: image.log(), "not finite"),
        (SimulateLowResolutionTransform(0.5, True, True, None), torch.Tensor.double, "float64"),
        (SimulateLowResolutionTransform(0.6, True, True, None, (1, 1)), torch.clone, "twice"),
        (DownsampleSegForDSTransform([0.4]), torch.clone, "does not divide"),
    ],
)
def test_what_is_left_to_stock(transform, change, reason):
    assert reason in compared(transform, (8, 13), 0, change).fallbacks[type(transform).__name__][0]


@settings(max_examples=15)
@given(st.sampled_from([(3, 9), (21, 34), (7, 12, 18)]), st.floats(1, 4), st.integers(0, 999))
def test_the_cascades_operators(shape, radius, seed):
    def transform(**sample):
        return binary.ApplyRandomBinaryOperatorTransform([-3, -2, -1], strel_size=radius)(**sample)

    thresholds = torch.tensor([0, -2, 1, 2]).view(-1, *[1] * len(shape))
    report = compared(transform, shape, seed, lambda image: (image > thresholds).float(), check=True)
    assert report.replaced.keys() == {"ApplyRandomBinaryOperatorTransform", "binary_dilation_torch"}
    assert (report.fallbacks, report.beyond_rounding) == ({}, [])


@pytest.mark.parametrize("shape", [(4, 6), (1, 3), (2, 5, 4)])
def test_a_lopsided_footprint(shape):
    mask, footprint = torch.rand(*[11] * len(shape)) < 0.03, torch.rand(shape) < 0.5
    expected = binary.binary_dilation_torch(mask, footprint)
    patch.install(quiet=True)
    torch.testing.assert_close(binary.binary_dilation_torch(mask, footprint), expected)
    assert patch.report().replaced == {"binary_dilation_torch": 1}
