import copy
import pickle
import threading

import monai.data
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms

from fastcore._lazy import executor
from fastcore._lazy.compact import CompactArray
from fastcore._ops import narrow
from fastcore.data import CacheDataset, DataLoader, ThreadDataLoader, _budget
from tests.data.samples import KEYS, Copy, assert_same, cases, pipeline


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"copy_cache": False},
        {"cache_rate": 0.5},
        {"num_workers": 3},
        {"hash_as_key": True},
        {"runtime_cache": True},
    ],
    ids=str,
)
def test_samples_equal_monais(options):
    ours, theirs = (
        kind(cases(), pipeline(), progress=False, **options) for kind in (CacheDataset, monai.data.CacheDataset)
    )
    for index in [0, 1, 2, 3] * 2:
        assert_same(ours[index], theirs[index])


CROPS = [
    lambda: transforms.RandSpatialCropd(KEYS, 6, random_size=True),
    lambda: transforms.RandSpatialCropd("label", 99),
    lambda: transforms.RandSpatialCropSamplesd((*KEYS, "absent"), 6, 2, allow_missing_keys=True),
    lambda: transforms.RandCropByPosNegLabeld(KEYS, "label", 6, num_samples=3, image_key="image", image_threshold=0.5),
    lambda: transforms.RandCropByPosNegLabeld(KEYS, "label", 1, num_samples=9),
    lambda: transforms.RandCropByPosNegLabeld(KEYS, "label", 6, image_key="label", image_threshold=-1),
    lambda: transforms.RandCropByPosNegLabeld("image", "label", 6, fg_indices_key="label_fg_indices"),
    lambda: transforms.RandCropByLabelClassesd(KEYS, "label", 6, num_classes=2, num_samples=2),
    lambda: transforms.RandCropByLabelClassesd(KEYS, "label", 6, indices_key="label_cls_indices"),
    lambda: transforms.RandCoarseDropoutd(KEYS, 3, 4, prob=1.0),
    lambda: transforms.RandCoarseShuffled(KEYS, 3, 4, prob=1.0),
]


@pytest.fixture(params=[True, False], ids=["tracked", "untracked"])
def tracking(request):
    monai.data.set_track_meta(request.param)
    yield
    monai.data.set_track_meta(True)


@pytest.mark.parametrize("random", CROPS)
@pytest.mark.parametrize("kind", ["tensor", "numpy"])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.usefixtures("tracking")
def test_no_transform_damages_the_cache(random, kind, lazy):
    """With copy_cache=False, samples equal those of MONAI's safe setting."""
    datasets = []
    for make, copy_cache in ((CacheDataset, False), (monai.data.CacheDataset, True)):
        head = [transforms.FgBgToIndicesd("label"), transforms.ClassesToIndicesd("label", num_classes=2)]
        steps = [*head, transforms.EnsureTyped(KEYS, kind), random(), transforms.NormalizeIntensityd(KEYS, 1.0, 2.0)]
        compose = transforms.Compose(steps, lazy=lazy and monai.data.get_track_meta()).set_random_state(1)
        datasets.append(make(cases(1), compose, progress=False, copy_cache=copy_cache))
    for _ in range(3):
        ours, theirs = (dataset[0] for dataset in datasets)
        assert_same(ours, theirs)
        for piece in ours if isinstance(ours, list) else [ours]:
            for key in piece.keys() - {"id", "label_cls_indices"}:
                piece[key][...] = 7


@pytest.mark.parametrize("fuse", [True, False])
def test_a_crop_copies_only_itself(monkeypatch, fuse):
    shapes, allocate = [], executor.allocate
    monkeypatch.setattr(executor, "allocate", lambda shape, *rest: shapes.append(shape) or allocate(shape, *rest))
    monkeypatch.delattr(CompactArray, "read")
    CacheDataset(cases(1), transforms.RandSpatialCropd(KEYS, 4), progress=False, fuse=fuse)[0]
    assert shapes == [(1, 4, 4, 4)] * 2


def test_masks_and_indices_are_held_narrow():
    dataset = CacheDataset(cases(), [Copy(), transforms.FgBgToIndicesd("label")], progress=False)
    voxels, background = 4 * 12 * 13 * 14, sum((case["label"] == 0).sum().item() for case in cases())
    info, foreground = dataset.cache_info(), 8 * (voxels - background)  # too short to be worth narrowing
    assert info.bytes_by_device == {"cpu": 5 * voxels + 2 * background + foreground}
    assert (info.items, info.spilled, info.original_bytes) == (4, 0, 16 * voxels)
    assert str(info) == "4 items in 0.1 MB on cpu, from 0.1 MB"
    assert [dataset[0][key].dtype for key in ("label", "label_bg_indices")] == [torch.float32, torch.int64]


def test_strides_and_shared_arrays_survive():
    mask = torch.rand(9, 40, 7).round().permute(2, 0, 1)
    sample = CacheDataset([{"a": mask, "b": mask}], progress=False, as_contiguous=False)[0]
    assert (sample["a"].stride(), sample["a"] is sample["b"]) == (mask.stride(), True)
    assert torch.equal(sample["a"], mask)


ITEM = 5 * 12 * 13 * 14  # bytes


@pytest.mark.parametrize("runtime_cache", [False, True])
def test_a_budget_on_the_host_leaves_the_rest_uncached(caplog, runtime_cache):
    dataset = CacheDataset(cases(), Copy(), progress=False, cache_bytes=2.5 * ITEM, runtime_cache=runtime_cache)
    assert_same(list(dataset), cases())
    assert (dataset.cache_info().items, dataset.cache_info().nbytes, len(caplog.records)) == (2, 2 * ITEM, 1)


# The meta device stands in for a GPU: it shows where each array goes, though not its values.
def test_what_does_not_fit_on_the_device_waits_on_the_host(caplog):
    dataset = CacheDataset(cases(5), progress=False, device="meta", cache_bytes=2.5 * ITEM, cache_num=4)
    assert dataset.cache_info().bytes_by_device == {"meta": 2 * ITEM, "cpu": 2 * ITEM}
    assert ["2 items did not fit" in record.message for record in caplog.records] == [True]
    assert [(sample["label"].device.type, sample["label"].dtype) for sample in dataset] == [("meta", torch.float32)] * 5
    assert dataset[3]["image"].affine.is_cpu


def test_the_default_budget_is_a_share_of_the_free_memory(monkeypatch):
    monkeypatch.setattr(_budget, "_free_bytes", lambda device: 6 * ITEM)
    assert CacheDataset(cases(), progress=False, device="meta").cache_info().spilled == 1


def test_running_out_of_memory_sends_items_to_the_host(monkeypatch):
    to, moves = torch.Tensor.to, []

    def limited(tensor, *args, **options):
        if args == (torch.device("meta"),) and len(moves) == 5:
            raise torch.OutOfMemoryError("full")
        moves.extend(args[:1] if args == (torch.device("meta"),) else ())
        # Meta tensors cannot be copied back.
        return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else to(tensor, *args, **options)

    monkeypatch.setattr(torch.Tensor, "to", limited)
    info = CacheDataset(cases(), progress=False, device="meta").cache_info()
    assert (info.items, info.bytes_by_device) == (4, {"meta": ITEM, "cpu": 3 * ITEM})

    class Hungry(transforms.Transform):
        def __call__(self, item):
            if item["id"] == 2 and not fed:
                fed.append(True)
                raise torch.OutOfMemoryError("full")
            return item

    fed, moves[:] = [], []
    info = CacheDataset(cases(), Hungry(), progress=False, device="meta").cache_info()
    assert (info.items, info.spilled) == (4, 3)


@pytest.mark.parametrize("options", [{"device": "meta"}, {"transform": transforms.EnsureTyped(KEYS, device="meta")}])
def test_worker_processes_cannot_read_a_cache_on_a_device(options):
    dataset = torch.utils.data.Subset(CacheDataset(cases(), progress=False, **options), [0, 1])
    with pytest.raises(ValueError, match="cache is on meta, which worker processes cannot use"):
        DataLoader(dataset, num_workers=1)
    assert next(iter(ThreadDataLoader(dataset, num_workers=1, use_thread_workers=True)))["image"].is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("idiom", [False, True])
def test_on_a_gpu_a_cache_within_its_budget_gives_the_same_samples(idiom):
    steps = [*[transforms.EnsureTyped(KEYS, device="cuda")] * idiom, transforms.RandSpatialCropd(KEYS, 99)]
    dataset = CacheDataset(cases(), steps, device=None if idiom else "cuda", cache_bytes=2 * ITEM)
    assert dataset.cache_info().bytes_by_device == {"cuda:0": 2 * ITEM, "cpu": 2 * ITEM}
    for batch, case in zip(ThreadDataLoader(dataset), cases(), strict=True):
        assert all(torch.equal(batch[key][0], case[key].cuda()) for key in KEYS)


def test_it_fills_on_threads_with_a_bar_and_reports_an_error(capsys):
    together = threading.Barrier(3, timeout=60)

    class Meet(transforms.Transform):
        def __call__(self, item):
            together.wait()
            return 1 / item

    assert list(CacheDataset([1, 2, 4], Meet(), num_workers=3)) == [1, 0.5, 0.25]
    assert "3/3" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="applying transform") as raised:
        CacheDataset([1, 0, 4], Meet(), num_workers=3, progress=False)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("options", "message"), [({"cache_bytes": -1}, "cache_bytes must be 0 or more"), ({"device": "cuda:99"}, "cuda:99")]
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        CacheDataset([1], **options)


def only_for_half(wide, out, cast=narrow.reference_cast):
    assert wide.dtype == torch.float16
    return cast(wide, out)


@given(
    dtype=st.sampled_from(["float32", "float64", "int64", "int32", "int16", "float16", "uint16", ">i4", "bool"]),
    top=st.sampled_from([1, 255, 256, 32767, 32768, 2**31]),
    odd=st.sampled_from([0, -1, 0.5, -0.0, np.nan, np.inf, 1e30]),
    where=st.integers(0, 1999),
    as_tensor=st.booleans(),
)
@pytest.mark.filterwarnings("error:invalid value")
@pytest.mark.parametrize("native", [True, False] if narrow.extension() else [False])
def test_storage_is_lossless(monkeypatch, native, dtype, top, odd, where, as_tensor):
    if native:
        monkeypatch.setattr(narrow.implementation("narrow", "reference"), "cast", only_for_half)
    else:
        monkeypatch.setenv("FASTCORE_BACKEND", "reference")
    values = np.linspace(0, top, 2000).round()
    values[where] = odd
    with np.errstate(all="ignore"):
        array = values.astype(dtype).reshape(40, 50)
    item = torch.from_numpy(array) if as_tensor and array.dtype.isnative else array
    dataset = CacheDataset([{"x": [item]}], Copy(), progress=False)
    (restored,) = dataset[0]["x"]
    if top <= 255 and str(odd) == "0" and dtype not in ("uint16", ">i4"):
        assert dataset.cache_info().nbytes == 2000
    assert (type(restored), restored.dtype, restored.shape) == (type(item), item.dtype, item.shape)
    assert np.asarray(restored).tobytes() == array.tobytes()


def test_writing_to_a_sample_leaves_the_cache_alone():
    dataset = CacheDataset(cases(), progress=False)
    for key in KEYS:
        dataset[0][key].zero_()
        dataset[0][key].meta["note"] = "changed"
        assert torch.equal(dataset[0][key], cases()[0][key])
        assert "note" not in dataset[0][key].meta


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"])
def test_a_copy_of_the_data_set_reads_the_same(clone):
    assert torch.equal(clone(CacheDataset(cases(), progress=False))[2]["label"], cases()[2]["label"])


def test_indexing():
    dataset = CacheDataset(cases(), cache_num=2, progress=False)
    assert [dataset[i]["id"] for i in range(-4, 4)] == [0, 1, 2, 3] * 2
    assert [item["id"] for item in dataset[1:3]] == [1, 2]
    with pytest.raises(IndexError, match="4 is out of range"):
        dataset[4]
    dataset.set_data(cases(3)[::-1])
    assert [item["id"] for item in dataset] == [2, 1, 0]


def test_duplicates_share_a_slot_that_fills_at_run_time():
    dataset = CacheDataset(["a", "a", "b"], hash_as_key=True, runtime_cache=True)
    assert list(dataset) == ["a", "a", "b"]
