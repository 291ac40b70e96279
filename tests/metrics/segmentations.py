"""Label maps to score, and the comparison with MONAI."""

import warnings

import monai.metrics
import pytest
import torch

import fastcore.metrics
from fastcore._compat import releases

HAS_IGNORE_INDEX = releases.IOU_IGNORES_VOXELS  # 1.6.1 has the option, with another meaning
needs_recent_monai = pytest.mark.skipif(not HAS_IGNORE_INDEX, reason="the values are those of MONAI 1.6.2")


def label_map(shape, classes, batch=1, noise=0.0):
    """Boxes with ragged edges, many of which touch the border or each other. Some classes are missing."""
    labels = torch.zeros(batch, 1, *shape, dtype=torch.int64)
    for sample in labels:
        for index in torch.randint(1, max(classes, 2), (classes + 1,)).tolist():
            ends = [sorted(torch.randint(-size // 4, size + size // 4 + 1, (2,)).tolist()) for size in shape]
            box = sample[(0, *(slice(max(low, 0), max(high, 0) + 1) for low, high in ends))]
            box[torch.rand(box.shape) < 0.97] = index
    return torch.where(torch.rand(labels.shape) < noise, torch.randint(max(classes, 2), labels.shape), labels)


def one_hot(labels, classes):
    """Float masks. A lone class is the one whose value is 1."""
    indices = torch.arange(classes) if classes > 1 else torch.ones(1)
    return (labels == indices.view(-1, *[1] * (labels.dim() - 2))).float()


def with_warnings(metric, *tensors, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scores = metric(*tensors, **options)
    return scores, [str(warning.message) for warning in caught if "is all 0" in str(warning.message)]


def compare(name, options, masks, given=None, num_classes=None, **call):
    """Checks fastcore's scores and warnings on `given` against MONAI's on `masks`, and returns the scores."""
    given = given or masks
    ours = getattr(fastcore.metrics, name)(**options, num_classes=num_classes)
    found, found_warnings = with_warnings(ours, *given, **call)
    expected, expected_warnings = with_warnings(
        getattr(monai.metrics, name)(**options), *(tensor.cpu().double() for tensor in masks), **call
    )
    assert found.device == given[0].device
    torch.testing.assert_close(found.cpu().double(), expected.double(), rtol=1e-6, atol=0, equal_nan=True)
    assert found_warnings == expected_warnings
    return found
