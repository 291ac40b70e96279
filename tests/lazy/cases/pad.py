import torch
from monai import transforms as T

from tests.lazy.harness import KEYS, SHAPES, Case, volume


def with_background(rank, seed):
    """The image is 0 or less outside a box, which touches one border."""
    item = volume(SHAPES[rank], seed)
    inside = torch.zeros(SHAPES[rank])
    inside[(slice(0, 7), slice(3, 9 + seed), slice(5, 6))[:rank]] = 1
    item["image"] += inside - 1
    item["label"] *= inside
    return item


def foreground(build):
    return Case(build, item=with_background, combines=False)


CASES = {
    "to a size": Case(lambda rank: T.SpatialPadd(KEYS, (20, -1, 22)[:rank])),
    "nothing to add": Case(lambda rank: T.SpatialPadd(KEYS, 2, mode="mean"), combines=False),
    "with a value": Case(lambda rank: T.SpatialPadd(KEYS, 24, "end", constant_values=0.3)),
    "to a size, array": Case(lambda rank: T.SpatialPad(40, mode="symmetric")),
    "border": Case(lambda rank: T.BorderPadd(KEYS, (1, 2, 0, 3, 2, 0)[: 2 * rank], ("edge", "constant"))),
    "border, reflected": Case(lambda rank: T.BorderPadd(KEYS, 3, ("reflect", "wrap")), combines=False),
    "border, array": Case(lambda rank: T.BorderPad(2, value=-1)),
    "divisible": Case(lambda rank: T.DivisiblePadd(KEYS, 8, "replicate")),
    "divisible, array": Case(lambda rank: T.DivisiblePad((4, -1, 16)[:rank])),
    "or crop": Case(lambda rank: T.ResizeWithPadOrCropd(KEYS, (24, 9, -1)[:rank])),
    "or crop, array": Case(lambda rank: T.ResizeWithPadOrCrop((8, 40, 16)[:rank], mode="edge")),
    "foreground": foreground(lambda rank: T.CropForegroundd(KEYS, "image")),
    "foreground, padded": foreground(lambda rank: T.CropForegroundd(KEYS, "label", margin=2, k_divisible=4)),
    "foreground, smaller": foreground(
        lambda rank: T.CropForegroundd("image", "label", margin=3, allow_smaller=True, start_coord_key=None)
    ),
    "foreground, by a function": foreground(lambda rank: T.CropForegroundd(KEYS, "image", lambda x: x > 0.9, 1)),
    "foreground, array": Case(
        lambda rank: T.CropForeground(margin=1, mode="edge"), item=lambda *args: with_background(*args)["image"]
    ),
}
