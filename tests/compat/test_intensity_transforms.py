"""What fastcore assumes of MONAI's random intensity transforms."""

import numpy as np
import torch
from monai import transforms as T

from fastcore._compat.transforms import drawn_coefficients, drawn_offset, inner_shifter


def test_a_random_shift_keeps_its_offsets_and_gives_safe_to_its_shifter():
    shift = T.RandShiftIntensity(1.0, safe=True, prob=1, channel_wise=True)
    shifted = shift(torch.zeros(3, 1, 1, dtype=torch.float64))
    assert shifted.flatten().tolist() == drawn_offset(shift)
    assert inner_shifter(shift).safe


def test_a_bias_field_keeps_its_coefficients():
    bias = T.RandBiasField(degree=2, prob=1)
    corner = bias(torch.ones(1, 2, 2))[0, 1, 1]  # where every Legendre polynomial is 1
    np.testing.assert_allclose(corner.item(), np.exp(sum(drawn_coefficients(bias))), rtol=1e-6)
