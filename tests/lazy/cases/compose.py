from monai import transforms as T

from tests.lazy.harness import KEYS, Case


def moves():
    return [T.RandFlipd(KEYS, 1.0, 0), T.Compose([T.RandFlipd(KEYS, 0.5, 1), T.RandAxisFlipd(KEYS, 1.0)])]


CASES = {
    "one of": Case(lambda rank: T.OneOf(moves(), (1, 2))),
    "one of, array": Case(lambda rank: T.OneOf([T.Flip(0), T.Rotate90()])),
    "some of": Case(lambda rank: T.SomeOf([*moves(), T.Rotate90d(KEYS)], num_transforms=(1, 3), replace=True)),
    "random order": Case(lambda rank: T.RandomOrder([*moves(), T.Rotate90d(KEYS)])),
}
