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
