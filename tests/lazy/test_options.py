"""Every rule gives MONAI's result, or an error where MONAI has one, however its options and its input are given."""

import contextlib
import os
import zlib

import pytest
import torch
from monai.data import MetaTensor

from fastcore._tree import map_leaves
from tests.lazy.cases import CASES
from tests.lazy.variations import changed_later, difference, respelt

pytestmark = pytest.mark.filterwarnings("ignore")
FAMILIES = sorted({name.partition(":")[0] for name in CASES})


def is_tried(variation):
    """All of them take a minute, so the suite tries a fixed fifth, and each flag as text."""
    is_sampled = zlib.crc32(repr(variation).encode()) % 5 == 0
    return "FASTCORE_TEST_ALL_OPTIONS" in os.environ or variation[-2:] == ("bool", "'False'") or is_sampled


def cases_of(family):
    return [(name, case, case.ranks[0]) for name, case in CASES.items() if name.startswith(f"{family}:")]


@pytest.mark.parametrize("vary", [respelt, changed_later])
@pytest.mark.parametrize("family", FAMILIES)
def test_options(calls, family, vary):
    """Each variation of an option is tried once: in the first case, of either form, that has it."""
    found = {}
    for name, case, rank in cases_of(family):
        items = [case.input(rank, seed) for seed in range(2)]
        for key, build in vary(case, rank):
            transforms = None
            with contextlib.suppress(Exception):  # MONAI's constructor may refuse it
                transforms = build() if key not in found and is_tried(key) else None
            if transforms:
                found[key] = name, difference(transforms, items, max(case.atol, 1e-5), case.ties)
    assert found
    assert {key: each for key, each in found.items() if each[1]} == {}


CONVERSIONS = {
    "bool": lambda image: image > 0.5,
    "uint8": lambda image: (image * 2).to(torch.uint8),
    "float64": lambda image: image.double(),
    "NumPy int64, reversed": lambda image: (image * 2).long().numpy()[:, ::-1],
}


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_inputs(calls, kind):
    found, convert = {}, CONVERSIONS[kind]
    for name, case in ((name, case) for name, case in CASES.items() if is_tried((name, kind))):
        rank = case.ranks[0]
        item = map_leaves(lambda leaf: convert(leaf) if isinstance(leaf, MetaTensor) else leaf, case.input(rank, 0))
        found[name] = difference(case.transforms(rank), [item], case.atol, case.ties)
    assert {name: each for name, each in found.items() if each} == {}
    assert ("cpp", "gather") in calls
