"""What the lazy engine assumes of the private names in MONAI's transforms, MetaTensor and data sets, and in torch."""

import monai.data
import pytest
import torch
from monai import transforms as T
from monai.data import MetaTensor

from fastcore._compat import dataset_reading, meta_tensor, storage, transforms


def test_a_meta_tensor_keeps_its_state_in_these_attributes():
    tensor = MetaTensor(torch.zeros(1, 2, 3), meta={"name": "a"}, applied_operations=[{"class": "A"}])
    names = {"meta": meta_tensor.META, "is_batch": meta_tensor.IS_BATCH, "spatial_ndim": meta_tensor.SPATIAL_NDIM}
    names |= {
        "applied_operations": meta_tensor.APPLIED_OPERATIONS,
        "pending_operations": meta_tensor.PENDING_OPERATIONS,
    }
    assert set(vars(tensor)) <= set(names.values())
    assert all(vars(tensor)[name] is getattr(tensor, public) for public, name in names.items() if name in vars(tensor))
    assert vars(MetaTensor(torch.zeros(1, 2, 3))).keys() == meta_tensor.default_attributes(3).keys()


def test_random_transforms_draw_into_these_attributes():
    image = torch.rand(1, 5, 6)
    crop, flip, turn = T.RandSpatialCrop(3), T.RandAxisFlip(1.0), T.RandRotate90(1.0)
    assert torch.equal(crop(image), image[:, transforms.drawn_slices(crop)[0], transforms.drawn_slices(crop)[1]])
    assert transforms.drawn_size(crop) == (3, 3)
    assert torch.equal(flip(image), image.flip(transforms.drawn_axis(flip) + 1))
    assert torch.equal(turn(image), image.rot90(transforms.drawn_quarter_turns(turn), (1, 2)))
    never = T.RandFlip(0.0)
    never(image)
    assert [transforms.has_fired(each) for each in (turn, never, T.Flip())] == [True, False, True]


@pytest.mark.parametrize("options", [{}, {"cache_num": 1}, {"hash_as_key": True}, {"runtime_cache": True}], ids=str)
def test_a_cache_dataset_returns_what_its_slot_holds(options):
    dataset = monai.data.CacheDataset([1, 2, 1], T.Lambda(lambda x: {"x": x}), progress=False, **options)
    for index in range(3):
        sample, slot = dataset[index], dataset_reading.cache_slot(dataset, index)
        assert index >= dataset.cache_num if slot is None else getattr(dataset, dataset_reading.CACHE)[slot] is sample
        assert dataset_reading.load_item(dataset, index) == sample


def test_a_persistent_dataset_applies_its_random_transforms_to_persistent_item(tmp_path):
    dataset = monai.data.PersistentDataset([torch.ones(1, 2)], [T.ShiftIntensity(1), lambda x: 2 * x], tmp_path)
    assert dataset_reading.first_random(dataset.transform) == 1
    assert (dataset_reading.persistent_item(dataset, 0).tolist(), dataset[0].tolist()) == ([[2, 2]], [[4, 4]])


def test_subclass_dispatch_can_be_suspended():
    with storage.without_subclass_dispatch():
        assert type(MetaTensor(torch.zeros(2)) + 1) is torch.Tensor


def test_a_tensor_can_be_made_in_shared_memory():
    tensor = storage.empty_in_shared_memory((2, 3), torch.int16)
    assert (tensor.shape, tensor.dtype, tensor.is_shared()) == ((2, 3), torch.int16, True)
