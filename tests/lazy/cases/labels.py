import numpy as np
import torch
from monai import transforms as T

from tests.lazy.harness import KEYS, SHAPES, Case, volume


def alone(build, **options):
    return Case(build, combines=False, **options)


def classes(dtype):
    def item(rank, seed):
        found = volume(SHAPES[rank], seed)
        return found | {"label": (4 * found["image"][:1] ** 3).floor().to(dtype)}

    return item


def mask(rank):
    return np.random.RandomState(0).normal(size=(2, *SHAPES[rank]))


CASES = {
    "map": alone(lambda rank: T.MapLabelValued("label", (1, 2, 0.5), (2, -7, 1)), item=classes(torch.float32)),
    "map bytes": alone(lambda rank: T.MapLabelValued("label", (1, 2, 300), (2, 1, 5)), item=classes(torch.uint8)),
    "map bytes, array": alone(
        lambda rank: [T.Flip(0), T.MapLabelValue((1, 3), (-1, 700), torch.int64)],
        item=lambda *args: classes(torch.uint8)(*args)["label"],
    ),
    "mask": alone(lambda rank: [T.Flipd(KEYS, 0), T.MaskIntensityd(KEYS, mask_key="label")]),
    "mask, array": alone(lambda rank: T.MaskIntensity(mask(rank))),
    "largest": alone(
        lambda rank: [T.Flipd("label", 0), T.KeepLargestConnectedComponentd("label", (1, 2), num_components=1)],
        item=classes(torch.float32),
    ),
    "largest, array": alone(lambda rank: [T.AsDiscrete(argmax=True), T.KeepLargestConnectedComponent(connectivity=1)]),
    "indices": alone(lambda rank: T.FgBgToIndicesd("label", image_key="image", image_threshold=0.5)),
    "indices of bytes": alone(
        lambda rank: [T.Flipd("label"), T.FgBgToIndicesd("label")], item=classes(torch.uint8), ranks=(3,)
    ),
    "indices, array": alone(lambda rank: [T.AsDiscrete(threshold=0.5), T.FgBgToIndices()]),
}
