from monai import transforms as T

from tests.lazy.harness import KEYS, Case

CASES = {
    "fixed": Case(lambda rank: T.Flipd(KEYS, (0, -1))),
    "fixed, array": Case(lambda rank: T.Flip()),
    "random": Case(lambda rank: T.RandFlipd(KEYS, 0.7, -1)),
    "random, every axis": Case(lambda rank: T.RandFlipd("image", 0.7)),
    "random, array": Case(lambda rank: T.RandFlip(0.6, 1)),
    "random axis": Case(lambda rank: T.RandAxisFlipd(KEYS, 0.7)),
    "random axis, array": Case(lambda rank: T.RandAxisFlip(0.7)),
    "turn": Case(lambda rank: T.Rotate90d(KEYS, 3, (rank - 1, 0))),
    "turn, array": Case(lambda rank: T.Rotate90(2)),
    "random turn": Case(lambda rank: T.RandRotate90d(KEYS, 0.8, 4)),
    "random turn, last axis": Case(lambda rank: T.RandRotate90d(KEYS, 0.8, spatial_axes=(rank - 1, 0))),
    "random turn, array": Case(lambda rank: T.RandRotate90(0.8)),
}
