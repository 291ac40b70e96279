"""A softmax before an argmax is not stored, and the labels are MONAI's."""

import pytest
import torch
from monai import transforms as T
from monai.data import MetaTensor

from fastcore._ops import select
from tests.patch.comparing import same_as_stock

pytestmark = pytest.mark.skipif(not select.extension(), reason="it tests the C++ backend")
KEYS = ("a", "b")


def logits(dtype=torch.float32):
    """With ties that only rounding makes."""
    return MetaTensor((torch.randint(3, (4, 5, 6, 7)) * torch.where(torch.rand(5, 6, 7) < 0.5, 1e-9, 1)).to(dtype))


def pair():
    return {key: logits() for key in KEYS}


@pytest.mark.parametrize(
    ("first", "second", "item", "skipped"),
    [
        (T.Activations(softmax=True), T.AsDiscrete(argmax=True), logits, 1),
        (T.Activations(softmax=True), T.AsDiscrete(argmax=True, to_onehot=4, dtype=torch.uint8), logits, 1),
        (T.Activationsd(KEYS, softmax=True), T.AsDiscreted(KEYS, argmax=True), pair, 2),
        (T.Activationsd(KEYS, (False, True), (True, False)), T.AsDiscreted(KEYS, argmax=True), pair, 1),
        (T.Activationsd(KEYS, softmax=True), T.AsDiscreted(KEYS, (True, False), threshold=(None, 0.3)), pair, 1),
        (T.Activationsd(KEYS, softmax=True), T.AsDiscreted("a", argmax=True), pair, 0),
        (T.Activations(softmax=True), T.AsDiscrete(argmax=True), lambda: logits(torch.bfloat16), 0),
        (T.Activations(softmax=True), T.AsDiscrete(argmax=True), lambda: torch.rand(6), 0),
    ],
)
def test_the_labels_are_monais(calls, first, second, item, skipped):
    same_as_stock(lambda: T.Compose([first, second])(item()), check=True)
    assert calls.count(("cpp", "softmax_argmax")) == skipped
