import numpy as np
import torch
from monai import transforms as T

from tests.lazy.harness import KEYS, SHAPES, Case, volume


def with_background(rank, seed):
    item = volume(SHAPES[rank], seed)
    item["image"][:, :4] = 0
    return item


def with_gaps(rank, seed):
    item = volume(SHAPES[rank], seed)
    item["image"][0, 1], item["image"][1, 2], item["image"][1, 3] = torch.nan, torch.inf, -torch.inf
    return item


def of_bytes(rank, seed):
    return volume(SHAPES[rank], seed, dtype=torch.uint8)


def measured(build, atol=1e-5, **options):
    """Statistics are summed in another order than torch's. A later step may magnify that, or meet a threshold."""
    return Case(build, atol, combines=False, **options)


CASES = {
    "random scale": Case(lambda rank: T.RandScaleIntensityd("image", 0.3, 0.7)),
    "random scale, by channel": Case(lambda rank: T.RandScaleIntensityd(KEYS, 0.3, 0.7, True), combines=False),
    "random scale, array": Case(lambda rank: T.RandScaleIntensity(0.3, 0.7, channel_wise=True)),
    "random shift": Case(lambda rank: T.RandShiftIntensityd("image", 0.2, prob=0.7, channel_wise=True)),
    "random shift, safe": Case(
        lambda rank: T.RandShiftIntensityd("image", 240, safe=True, prob=1), item=of_bytes, combines=False
    ),
    "random shift, array": Case(lambda rank: T.RandShiftIntensity(0.2, prob=0.7)),
    "shift": Case(lambda rank: T.ShiftIntensityd("image", 0.1)),
    "shift, array": Case(lambda rank: T.ShiftIntensity(-1, safe=True)),
    "scale": Case(lambda rank: T.ScaleIntensityd("image"), combines=False),
    "scale, by channel": Case(lambda rank: T.ScaleIntensityd("image", -1, 2, channel_wise=True), combines=False),
    "scale by a factor, array": Case(lambda rank: T.ScaleIntensity(None, None, 0.3)),
    "range": Case(lambda rank: T.ScaleIntensityRanged("image", 0.1, 0.8, 0, 1, clip=True)),
    "range, array": Case(lambda rank: T.ScaleIntensityRange(-3, 2, -1.0, 0.5)),
    "threshold": Case(lambda rank: T.ThresholdIntensityd("image", 0.4, cval=0.4)),
    "threshold, array": Case(lambda rank: T.ThresholdIntensity(0.4, above=False, cval=-1)),
    "fill empty": Case(lambda rank: T.SignalFillEmptyd("image", replacement=0.3), item=with_gaps, combines=False),
    "fill empty, array": Case(lambda rank: T.SignalFillEmpty()),
    "shift by deviation": measured(lambda rank: T.StdShiftIntensityd("image", 0.5, True), item=with_background),
    "shift by deviation, array": measured(lambda rank: T.StdShiftIntensity(-1, channel_wise=True)),
    "random shift by deviation": measured(lambda rank: T.RandStdShiftIntensityd(KEYS, 1.0, 0.7, True, True)),
    "random shift by deviation, array": measured(lambda rank: T.RandStdShiftIntensity(1.0, 0.7)),
    "percentiles": measured(lambda rank: T.ScaleIntensityRangePercentilesd("image", 0.5, 99.5, 0, 1, clip=True)),
    "percentiles, array": measured(lambda rank: T.ScaleIntensityRangePercentiles(5, 100, -1, 2, False, True, True)),
    "normalize": measured(lambda rank: T.NormalizeIntensityd("image")),
    "normalize nonzero": measured(
        lambda rank: T.NormalizeIntensityd(KEYS, nonzero=True, channel_wise=True), item=with_background
    ),
    "normalize, given": Case(lambda rank: T.NormalizeIntensityd("image", 0.5, 2)),
    "normalize, given by channel": Case(
        lambda rank: T.NormalizeIntensity(torch.tensor([0.4, 0.5]), np.array([0.2, 0]), channel_wise=True)
    ),
    "gamma": measured(lambda rank: T.AdjustContrastd("image", 2)),
    "gamma, array": measured(lambda rank: T.AdjustContrast(0.7, invert_image=True)),
    "random gamma": measured(lambda rank: T.RandAdjustContrastd("image", 0.7, retain_stats=True, invert_image=True)),
    "random gamma, array": measured(lambda rank: T.RandAdjustContrast(0.7)),
    "histogram": measured(lambda rank: T.RandHistogramShiftd(KEYS, (3, 12), 0.7)),
    "histogram, array": measured(lambda rank: T.RandHistogramShift(prob=0.7)),
    "bias field": measured(lambda rank: T.RandBiasFieldd(KEYS, prob=0.7)),
    "bias field, array": measured(lambda rank: T.RandBiasField(2, (-0.2, 0.2), prob=0.7)),
    "noise": Case(lambda rank: T.RandGaussianNoised("image", 0.7)),
    "noise, shared": Case(lambda rank: T.RandGaussianNoised(("label", "image"), 0.7, 0.1), combines=False),
    "noise, array": Case(lambda rank: T.RandGaussianNoise(0.7, sample_std=False)),
    "smooth": Case(lambda rank: T.GaussianSmoothd("image", (0.6, 0, 5)[-rank:]), 1e-6),
    "smooth, array": Case(lambda rank: T.GaussianSmooth(1, "sampled"), 1e-6),
    "random smooth": Case(lambda rank: T.RandGaussianSmoothd("image", prob=0.7), 1e-6),
    "random smooth, array": Case(lambda rank: T.RandGaussianSmooth(prob=0.7, approx="scalespace"), 1e-6),
    "dropout": Case(lambda rank: T.RandCoarseDropoutd(KEYS, 2, 3, True, 0, 5, 6, 0.7)),
    "dropout, random fill": Case(lambda rank: T.RandCoarseDropoutd(KEYS, 3, 4, prob=0.7), combines=False),
    "dropout around the holes": Case(lambda rank: T.RandCoarseDropoutd("image", 3, 4, False, 0.5, prob=0.7)),
    "dropout around the holes, array": Case(lambda rank: T.RandCoarseDropout(3, 4, False, (1, 2), prob=0.7)),
}
