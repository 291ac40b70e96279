"""Runs the same code without the patch and under it."""

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import set_determinism

from fastcore import patch


def seeded(program):
    set_determinism(0)
    return program()


def patched(program, **options):
    """The program's result under the patch, and the report."""
    patch.install(**options)
    try:
        result = seeded(program)
    finally:
        patch.uninstall()
    report = patch.report()
    assert [text for text in report.warnings if "failed" in text] == []
    assert [text for notes in report.fallbacks.values() for text in notes if "check could not" in text] == []
    return result, report


def assert_same(found, expected, tolerance=1e-5):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, (list, tuple)):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, MetaTensor):
        assert found.is_batch == expected.is_batch
        assert len(found.applied_operations) == len(expected.applied_operations)
        assert_same([found.as_tensor(), found.affine], [expected.as_tensor(), expected.affine], tolerance)
    elif isinstance(expected, (torch.Tensor, np.ndarray, float)):
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    else:
        assert found == expected


def same_as_stock(program, tolerance=1e-5, **options):
    """Asserts that the program gives the stock result under the patch, and returns the report."""
    expected = seeded(program)
    found, report = patched(program, **options)
    assert_same(found, expected, tolerance)
    assert report.beyond_rounding == [], report
    return report


def cases(count=3, shape=(12, 14, 10)):
    generator = torch.Generator().manual_seed(1)
    return [
        {
            "image": MetaTensor(torch.rand(1, *shape, generator=generator), torch.diag(torch.tensor([1, 1, 2, 1.0]))),
            "label": MetaTensor(
                torch.randint(3, (1, *shape), generator=generator).float(), torch.diag(torch.tensor([1, 1, 2, 1.0]))
            ),
        }
        for _ in range(count)
    ]
