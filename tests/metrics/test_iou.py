"""MeanIoU on every backend, against MONAI's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastcore.metrics import MeanIoU
from tests.faults.memory import ALL, layouts, lengths
from tests.metrics.segmentations import HAS_IGNORE_INDEX, compare, label_map, needs_recent_monai, one_hot


@given(
    shape=st.tuples(st.lists(st.integers(1, 5), max_size=2), lengths(256)).map(lambda axes: (*axes[0], axes[1])),
    classes=st.integers(1, 6),
    label_maps=st.tuples(st.booleans(), st.booleans()),
    dtypes=st.tuples(*[st.sampled_from(ALL)] * 2),
    two_layouts=st.tuples(layouts, layouts),
    options=st.fixed_dictionaries(
        {"include_background": st.booleans(), "ignore_empty": st.booleans()},
        optional={"ignore_index": st.sampled_from([0, 1, 100])} if HAS_IGNORE_INDEX else {},
    ),
    seed=st.integers(0, 1000),
)
def test_any_input(backend, shape, classes, label_maps, dtypes, two_layouts, options, seed):
    torch.manual_seed(seed)
    maps = [label_map(shape, classes, batch=2, noise=0.05) for _ in range(2)]
    if options.get("ignore_index") == 100 and classes > 1:
        maps[1][..., :2] = 100
    masks = [one_hot(labels, classes) for labels in maps]
    tensors = [
        layout((labels if is_label_map and classes > 1 and dtype != torch.bool else mask).to(dtype)).to(backend.device)
        for labels, mask, is_label_map, dtype, layout in zip(maps, masks, label_maps, dtypes, two_layouts, strict=True)
    ]
    scores = compare("MeanIoU", options, masks, tensors, classes)
    assert scores.dtype == (torch.float64 if torch.float64 in dtypes else torch.float32)
    assert backend.ran() == ["count"]


@needs_recent_monai
@pytest.mark.parametrize("soft", [(0, slice(None)), (1, slice(None)), (1, 0)], ids=["y_pred", "y", "ignored class"])
def test_soft_masks_are_summed(backend, soft):
    masks = torch.rand(2, 2, 3, 300, device=backend.device).round()
    masks[soft[0], 1, soft[1], 290] = 0.25
    compare("MeanIoU", {"include_background": False, "ignore_index": 0}, list(masks))
    assert "count" in backend.ran()


def test_more_voxels_than_float16_can_count(backend):
    masks = [one_hot(label_map((50, 51, 53), 3, noise=0.5), 3).half().to(backend.device) for _ in range(2)]
    assert compare("MeanIoU", {}, masks).isfinite().all()


def test_many_classes_in_uint16(backend):
    maps = list(torch.randint(300, (2, 1, 1, 900)))
    maps[0][..., :450] = maps[1][..., :450]
    given_as = [labels.to(backend.device).to(torch.uint16) for labels in maps]
    compare("MeanIoU", {}, [one_hot(labels, 300) for labels in maps], given_as, 300)


@needs_recent_monai
def test_a_negative_ignore_index_is_not_class_255(backend):
    labels = torch.tensor([[[0, 255]]], dtype=torch.uint8, device=backend.device)
    assert MeanIoU(ignore_index=-1, num_classes=256)(labels, labels)[0, 255] == 1


def test_samples_without_voxels():
    assert compare("MeanIoU", {}, [torch.ones(2, 2, 0)] * 2).isnan().all()
