import pytest
import torch

from fastcore._ops.iou import iou_counts
from fastcore._ops.masks import Segmentation, SegmentationPair
from tests.faults.case import FaultCase


def mean_iou(masks, labels):
    from fastcore.metrics import MeanIoU

    return [MeanIoU(num_classes=3, ignore_empty=False)(masks, labels)]


FAULT_CASE = FaultCase(
    lambda length: [torch.rand(2, 3, length).round(), torch.randint(3, (2, 1, length)).float()], mean_iou, large=20_000
)


def test_the_counts_are_exact_over_several_chunks(backend):
    prediction, labels = torch.randint(4, (2, 1, 1, 40_001), device=backend.device)
    prediction[..., 5000:30_000], keep = 0, torch.rand(labels.shape, device=backend.device) < 0.9
    pair = SegmentationPair(Segmentation(prediction, True), Segmentation(labels, True), range(1, 4), None, keep)
    voxels = [prediction[keep & (prediction == labels)], prediction[keep], labels[keep]]
    assert iou_counts(pair)[0].T.tolist() == [indices.bincount()[1:].tolist() for indices in voxels]
    assert backend.ran() == ["count"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.int64])
def test_a_lone_voxel_is_found_anywhere_among_the_zeros(backend, dtype):
    """C++ skips tiles of 256 zeros. Each channel has its voxel in another tile, of a whole chunk and of a short one."""
    positions = torch.arange(0, 16384 + 7 * 256 + 50, 257, device=backend.device)
    masks = torch.zeros(1, len(positions), 16384 + 7 * 256 + 50, dtype=dtype, device=backend.device)
    side = Segmentation(masks.scatter_(2, positions.view(1, -1, 1), 1), False)
    assert iou_counts(SegmentationPair(side, side, range(len(positions)), None, None)).eq(1).all()
    assert backend.ran() == ["count"]
