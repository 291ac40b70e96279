"""Where MONAI's cache shares the caller's array, fastcore's sees an update in place too. Repeats are held once."""

import collections
import copy
import dataclasses
import functools
import pickle

import monai.data
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms as T

import fastcore.data
from tests.data.samples import assert_same
from tests.patch.comparing import patched

SHAPE = (1, 64, 64)


def inferred():
    with torch.inference_mode():
        return torch.zeros(SHAPE)


LABELS = {
    "tensor": lambda: torch.zeros(SHAPE),
    "uint8 tensor": lambda: torch.zeros(SHAPE, dtype=torch.uint8),
    "MetaTensor": lambda: monai.data.MetaTensor(torch.zeros(SHAPE)),
    "array": lambda: np.zeros(SHAPE, np.float32),
    "row of an array": lambda: np.zeros((3, *SHAPE), np.int64)[1],
    "tensor on an array": lambda: torch.from_numpy(np.zeros(SHAPE)),
    "shared tensor": lambda: torch.zeros(SHAPE).share_memory_(),
    "inference tensor": inferred,
}


def mark(label, row, value=1, through_numpy=False):
    with torch.inference_mode(isinstance(label, torch.Tensor) and label.is_inference()):
        label = label.numpy() if through_numpy else label
        label[...] = 0
        label[0, row, row] = value


def crop():
    return T.RandCropByPosNegLabeld("label", "label", 4, neg=0)


def seen(loader):
    label = next(iter(loader))["label"]
    return [int(at) for at in label.meta["crop_center"]], float(label.sum())


@pytest.mark.parametrize("head", [[], [T.EnsureTyped("label")], [T.SpatialPadd("label", 8)]], ids=["", "type", "pad"])
@pytest.mark.parametrize("kind", LABELS)
def test_a_label_that_is_updated_between_epochs(kind, head):
    for package in (monai.data, fastcore.data):
        mark(label := LABELS[kind](), 5)
        loader = package.DataLoader(package.CacheDataset([{"label": label}], [*head, crop()], progress=False))
        assert seen(loader) == ([5, 5], 1)
        mark(label, 50, 200)
        assert seen(loader) == ([50, 50], 200)
        assert float(loader.dataset[0][0]["label"].sum()) == 200


def test_a_write_through_numpy_that_no_narrow_dtype_holds():
    mark(label := torch.zeros(SHAPE), 5)
    loader = fastcore.data.DataLoader(fastcore.data.CacheDataset([{"label": label}], [crop()], progress=False))
    assert seen(loader) == ([5, 5], 1)
    for row in (30, 50):
        mark(label, row, 0.5, through_numpy=True)
        assert seen(loader) == ([row, row], 0.5)


WRITES = {
    "indexing": lambda label, new: label.copy_(new),
    "data": lambda label, new: label.data.copy_(new),
    "new data": lambda label, new: setattr(label, "data", new),
    "set_": lambda label, new: label.set_(new),
    "numpy": lambda label, new: np.copyto(label.numpy(), new.numpy()),
    "dlpack": lambda label, new: torch.from_dlpack(label).copy_(new),
    "storage": lambda label, new: label.untyped_storage().copy_(new.untyped_storage()),
}
STEPS = {
    "flip": lambda: T.RandFlipd("label", 0.5, 0),
    "turn": lambda: T.RandRotate90d("label", 0.5),
    "pad": lambda: T.BorderPadd("label", 0),
    "own": lambda: T.RandLambdad("label", lambda label: label + 0),
}


@given(
    writes=st.lists(st.sampled_from(list(WRITES)), min_size=1, max_size=2),
    steps=st.lists(st.sampled_from(list(STEPS)), max_size=2),
    kind=st.sampled_from(["tensor", "uint8 tensor", "MetaTensor"]),
    by_class=st.booleans(),
    runtime_cache=st.booleans(),
)
def test_any_write_shows_as_it_does_in_monais_cache(writes, steps, kind, by_class, runtime_cache):
    def program(package):
        torch.manual_seed(0)
        mark(label := LABELS[kind](), 5)
        last = T.RandCropByLabelClassesd("label", "label", 4, num_classes=3, warn=False) if by_class else crop()
        transforms = [*(STEPS[name]() for name in steps), last]
        dataset = package.CacheDataset([{"label": label}], transforms, progress=False, runtime_cache=runtime_cache)
        results = list(loader := package.DataLoader(dataset))
        for name in writes:
            WRITES[name](label, torch.randint(3, SHAPE, dtype=label.dtype))
            results += [*loader, *dataset[0]]
        return [(each["label"].as_tensor(), each["label"].meta["crop_center"]) for each in results]

    expected = program(monai.data)
    assert_same(program(fastcore.data), expected)
    assert_same(patched(lambda: program(monai.data))[0], expected)


class Slotted:
    __slots__ = ("label",)

    def __init__(self, label):
        self.label = label

    def __call__(self, _):
        return {"label": self.label}


HOLDERS = {
    "deque": lambda label: (collections.deque([{"label": label}]), []),
    "UserList": lambda label: (collections.UserList([{"label": label}]), []),
    "slots": lambda label: ([0], [T.Lambda(Slotted(label))]),
    "a dict's method": lambda label: ([0], [T.Lambda({0: {"label": label}}.get)]),
    "decorated": lambda label: ([0], [T.Lambda(torch.no_grad()(lambda _: {"label": label}))]),
    "memoised": lambda label: ([0], [T.Lambda(functools.cache(lambda _: {"label": label}))]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_callers_array_is_found_wherever_it_is_held(holder):
    data, head = HOLDERS[holder](label := torch.zeros(SHAPE))
    loader = fastcore.data.DataLoader(fastcore.data.CacheDataset(data, [*head, crop()], progress=False))
    for row in (30, 50):
        mark(label.data, row)
        assert seen(loader) == ([row, row], 1)


def test_a_write_by_a_later_transform_does_not_reach_the_sample_that_was_read_before():
    def program(package):
        label = torch.zeros(SHAPE)
        steps = [T.RandFlipd("label", 1.0), T.Lambdad("name", lambda name: label.add_(1).numel())]
        dataset = package.CacheDataset([{"label": label, "name": 0}] * 2, steps, progress=False)
        return next(iter(package.DataLoader(dataset, batch_size=2)))["label"][:, 0, 0, 0].tolist()

    assert program(fastcore.data) == program(monai.data) == [0, 1]


def test_an_array_that_waits_on_the_host_for_a_device_is_a_copy_too():
    label = LABELS["uint8 tensor"]()
    dataset = fastcore.data.CacheDataset([{"label": label}], progress=False, device="meta", cache_bytes=0)
    label += 1
    assert not dataset._cache[0]["label"].values.any()


def test_an_updated_image_moves_the_background():
    item = {"image": torch.zeros(SHAPE), "label": torch.zeros(SHAPE)}
    item["label"][0, 9, 9] = 1
    negative = T.RandCropByPosNegLabeld("label", "label", 4, pos=0, image_key="image")
    loader = fastcore.data.DataLoader(fastcore.data.CacheDataset([item], [negative], progress=False))
    for row in (30, 50):
        mark(item["image"], row)
        assert seen(loader) == ([row, row], 0)


class LookUp(T.Transform):
    def __init__(self, table):
        self.table = table

    def __call__(self, item):
        return {"label": self.table[item]}


@pytest.mark.parametrize("by_closure", [False, True])
def test_a_label_from_a_transforms_table(by_closure):
    table = {name: np.zeros(SHAPE, np.float32) for name in range(300)}
    head = T.Lambda(lambda name: {"label": table[name]}) if by_closure else LookUp(table)
    loader = fastcore.data.DataLoader(fastcore.data.CacheDataset([299], [head, crop()], progress=False))
    for row in (30, 50):
        mark(table[299], row)
        assert seen(loader) == ([row, row], 1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
@pytest.mark.parametrize("kind", ["tensor", "array"])
def test_a_copy_of_the_data_set_follows_its_own_arrays(kind, clone):
    dataset = fastcore.data.CacheDataset([{"label": LABELS[kind]()}], [crop()], progress=False)
    mark(dataset.data[0]["label"], 5)
    twin = clone(dataset)
    assert seen(fastcore.data.DataLoader(twin)) == ([5, 5], 1)
    mark(twin.data[0]["label"], 50)
    assert [seen(fastcore.data.DataLoader(each))[0] for each in (dataset, twin)] == [[5, 5], [50, 50]]


def test_worker_processes_see_an_update():
    mark(label := torch.zeros(SHAPE), 5)
    dataset = fastcore.data.CacheDataset([{"label": label}], [crop()], progress=False)
    loader = fastcore.data.DataLoader(dataset, num_workers=1)
    for row in (30, 50):
        mark(label, row)
        assert seen(loader) == ([row, row], 1)


class Ones(T.Transform):
    """With `counts`, it makes something else of the same item each time."""

    def __init__(self, counts):
        self.counts, self.calls = counts, 0

    def __call__(self, item):
        self.calls += 1
        return {"label": torch.full(SHAPE, float(self.calls if self.counts else item["value"]))}


@pytest.mark.parametrize("runtime_cache", [False, True])
def test_an_item_that_is_listed_several_times_is_cached_once(runtime_cache):
    rare, common = ({"label": torch.full(SHAPE, value), "name": "a"} for value in (1.0, 2.0))
    items = [rare, common, rare, dict(rare)]
    dataset = fastcore.data.CacheDataset(items, T.Flipd("label"), progress=False, runtime_cache=runtime_cache)
    assert [int(sample["label"].max()) for sample in dataset] == [1, 2, 1, 1]
    assert dataset.cache_info().nbytes == 2 * 64 * 64


@pytest.mark.parametrize(("counts", "values"), [(False, [7, 8, 7]), (True, [1, 2, 3])])
def test_after_a_users_transform_repeats_share_only_equal_results(counts, values):
    items = [{"value": value} for value in (7, 8, 7)]
    dataset = fastcore.data.CacheDataset(items, Ones(counts), progress=False, cache_bytes=len(set(values)) * 64 * 64)
    assert [int(sample["label"].max()) for sample in dataset] == values
    assert (dataset.cache_info().items, dataset.cache_info().nbytes) == (3, len(set(values)) * 64 * 64)


def in_each_cache(program):
    """The program's result with MONAI's `CacheDataset`, which must also be that under the patch and of the drop-in."""
    expected = program(monai.data.CacheDataset)
    found, report = patched(lambda: program(monai.data.CacheDataset))
    assert "CacheDataset" in report.replaced or report.fallbacks
    assert found == program(fastcore.data.CacheDataset) == expected
    return expected


@dataclasses.dataclass
class Note:
    weight: float
    unset: int = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self):
        self.uses = []


def test_a_dataclass_in_an_item_stays_the_callers_and_each_sample_gets_a_whole_copy():
    def program(kind):
        note = Note(1.0)
        steps = T.Compose([T.Flipd("label", 0), T.RandFlipd("label")])
        dataset = kind([{"label": torch.zeros(SHAPE), "note": note}], steps, progress=False)
        dataset[0]["note"].uses.append("first")
        note.weight = 5.0
        return vars(dataset[0]["note"])

    assert in_each_cache(program) == {"weight": 5.0, "uses": []}


def test_without_as_contiguous_an_items_own_dicts_and_lists_stay_the_callers():
    def program(kind):
        item = {"label": torch.zeros(SHAPE), "points": [1]}
        dataset = kind([item], T.Compose([T.RandFlipd("label")]), as_contiguous=False, progress=False)
        item["points"].append(2)
        item["label"] = torch.ones(SHAPE)
        return dataset[0]["points"], float(dataset[0]["label"].mean())

    assert in_each_cache(program) == ([1, 2], 1.0)


def test_an_array_that_gets_a_channel_axis_is_read_before_a_transform_writes_to_it():
    def program(kind):
        label = monai.data.MetaTensor(torch.zeros(SHAPE[1:]))

        def count(image):
            label.add_(1)
            return image

        steps = [T.RandFlipd("image"), T.EnsureChannelFirstd("label", channel_dim="no_channel")]
        item = {"image": torch.zeros(SHAPE), "label": label}
        dataset = kind([item], T.Compose([*steps, T.Lambdad("image", count)]), progress=False)
        return [float(dataset[0]["label"].mean()) for _ in range(2)]

    assert in_each_cache(program) == [0.0, 1.0]
