import math

from monai import transforms as T

from tests.lazy.harness import KEYS, Case

RANGES = {"rotate_range": (0.5,) * 3, "translate_range": (9, 2), "scale_range": (0.3, 0.3)}
BOTH = ("bilinear", "nearest")


def linear(build, **options):
    return Case(build, atol=1e-4, **options)


def nearest(build, **options):
    """The property test allows no tie."""
    return Case(build, atol=1e-4, ties=1e-3, combines=False, **options)


CASES = {
    "affine": linear(lambda rank: T.RandAffined(KEYS, prob=0.7, padding_mode="zeros", **RANGES)),
    "affine, nearest": nearest(lambda rank: T.RandAffined(KEYS, prob=0.7, mode=BOTH, shear_range=0.2, **RANGES)),
    "affine, to a size": linear(lambda rank: T.RandAffined(KEYS, (9, 30, 8)[:rank], 0.5, 0.4, padding_mode="border")),
    "affine, array": linear(lambda rank: T.RandAffine(0.5, **RANGES)),
    "rotate": linear(lambda rank: T.RandRotated(KEYS, 0.5, 0.3, (0.1, 2), 0.7)),
    "rotate, nearest": nearest(lambda rank: T.RandRotated(KEYS, 3, prob=0.7, mode=BOTH, padding_mode="reflection")),
    "rotate, growing": linear(
        lambda rank: T.RandRotated(KEYS, 1, 1, 1, 0.7, False, padding_mode="zeros", align_corners=True, dtype=float)
    ),
    "rotate, array": linear(lambda rank: T.RandRotate(0.5, 0.5, prob=0.7)),
    "fixed affine": linear(lambda rank: T.Affined(KEYS, 0.4, 0.1, (2, -1.5), (1.2, 0.9), padding_mode="zeros")),
    "fixed affine, nearest": linear(lambda rank: T.Affined(KEYS, scale_params=(2, 2), mode=BOTH), combines=False),
    "fixed affine, array": linear(lambda rank: T.Affine(0.3, spatial_size=(9, 30, -1)[:rank], image_only=True)),
    "fixed angle": linear(lambda rank: T.Rotated(KEYS, 0.7, False, padding_mode="zeros")),
    "fixed angle, nearest": linear(lambda rank: T.Rotated(KEYS, math.pi / 2, mode=BOTH), combines=False),
    "fixed angle, array": linear(lambda rank: T.Rotate(0.3 if rank == 2 else (0.3, 0, -1))),
    "distort": linear(lambda rank: T.RandGridDistortiond(KEYS, 3, 0.7, 0.3)),
    "distort, array": nearest(lambda rank: T.RandGridDistortion(4, 0.7, 0.1, "nearest", "reflection")),
    "elastic 2-D": linear(lambda rank: T.Rand2DElasticd(KEYS, (5, 7), (0.2, 1), prob=0.7, **RANGES), ranks=(2,)),
    "elastic 2-D, array": nearest(
        lambda rank: T.Rand2DElastic(6, (1, 2), 0.6, spatial_size=(21, 31), mode="nearest"), ranks=(2,)
    ),
    "elastic 3-D": linear(lambda rank: T.Rand3DElasticd(KEYS, (1, 3), (20, 50), prob=0.7, **RANGES), ranks=(3,)),
    "elastic 3-D, array": linear(
        lambda rank: T.Rand3DElastic((2, 7), (50, 150), 0.6, spatial_size=(8, -1, 9), padding_mode="zeros"), ranks=(3,)
    ),
}
