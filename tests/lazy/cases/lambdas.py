import torch
from monai import transforms as T
from monai.data import get_track_meta

from tests.lazy.harness import KEYS, Case

FLIP = T.Flip(0)


def alone(build, **options):
    return Case(build, combines=False, **options)


def flipped_lazily(image):
    return FLIP(image, lazy=get_track_meta())


def doubled(image):
    return image * 2


CASES = {
    "keys": alone(lambda rank: [T.Flipd(KEYS), T.Lambdad((*KEYS, "id"), doubled), T.Flipd(KEYS, 0)]),
    "bare result": alone(lambda rank: T.Lambdad("label", lambda label: torch.ones(label.shape))),
    "other key": alone(lambda rank: T.Lambdad(KEYS, doubled, overwrite=("twice", False)), is_invertible=False),
    "pending result": alone(lambda rank: T.Lambdad("image", flipped_lazily), is_invertible=False),
    "random": alone(lambda rank: [T.Flipd(KEYS), T.RandLambdad(KEYS, doubled, prob=0.6)]),
    "array": alone(lambda rank: [T.Flip(), T.Lambda(doubled, torch.neg), T.Flip(0)]),
    "array to list": alone(lambda rank: [T.Lambda(lambda image: [image, -image]), T.Flip(0)], is_invertible=False),
    "random, array": alone(lambda rank: T.RandLambda(doubled, 0.6)),
}
