"""What the disk cache stores and gives back, also from damaged files and among several processes."""

import collections
import errno
import inspect
import sys
import threading
import time
import warnings
from pathlib import Path

import monai.data
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms
from monai.data import MetaTensor
from monai.utils import SpaceKeys

import fastcore.transforms
from fastcore._compat import releases
from fastcore.data import DataLoader, PersistentDataset
from fastcore.data._caching import source_files
from fastcore.data._caching.entry import Entry
from tests import forks
from tests.data.samples import KEYS, assert_same
from tests.support import run, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:NvImgCodec")  # MONAI 1.6.1 warns of that


@pytest.fixture
def scans(tmp_path):
    rng = np.random.default_rng(0)
    items = [{key: str(tmp_path / f"{key} é {i}.nii") for key in KEYS} for i in range(2)]
    for item in items:
        save(item["image"], rng.normal(size=(12, 13, 14)).astype(np.float32))
        save(item["label"], rng.integers(3, size=(12, 13, 14), dtype=np.uint8))
    return items


def wait_until_settled(path):
    """A file is checked at each read until its clock has ticked, which takes seconds on some file systems."""
    time.sleep(source_files.seconds_until_settled(source_files.file_status(str(path), path.stat())) + 0.01)


def preparation(top=2.0):
    return [
        transforms.LoadImaged(KEYS, ensure_channel_first=True),
        transforms.Orientationd(KEYS, "LPS", labels=None),
        transforms.Spacingd(KEYS, (0.9, 1.0, 1.1), mode=("bilinear", "nearest")),
        transforms.ScaleIntensityRanged("image", 0.0, top, 0.0, 1.0),
        transforms.NormalizeIntensityd("image", nonzero=True),
        transforms.CropForegroundd(KEYS, "label"),
        transforms.ResizeWithPadOrCropd(KEYS, 12),
        transforms.FgBgToIndicesd("label"),
        transforms.EnsureTyped(KEYS),
    ]


def test_a_hit_equals_a_miss_and_monais_miss(tmp_path, scans, misses):
    expected = monai.data.PersistentDataset(scans, preparation(), None)[0]
    steps = preparation()
    for again in (steps, steps, preparation()):
        dataset = PersistentDataset(scans, again, tmp_path / "cache")
        for _ in range(2):
            assert_same(sample := dataset[0], expected)
            sample["image"].zero_()
    assert len(misses) == 2
    assert type(sample["image"]) is MetaTensor


def test_the_random_tail_runs_as_in_monai(tmp_path, scans):
    """Both start from the fused preparation, so that they can be compared exactly."""
    crop = lambda: transforms.RandSpatialCropd(KEYS, 4)  # noqa: E731
    ours = PersistentDataset(scans, transforms.Compose([*preparation(), crop()]).set_random_state(1), tmp_path / "c")
    prepared = [fastcore.transforms.Compose(preparation())(scans[0])]
    theirs = monai.data.PersistentDataset(prepared, transforms.Compose(crop()).set_random_state(1), None)
    assert_same([ours[0], ours[0]], [theirs[0], theirs[0]])
    *shared, added = inspect.signature(PersistentDataset).parameters.values()
    assert (shared, added.name) == (list(inspect.signature(monai.data.PersistentDataset).parameters.values()), "fuse")


ATOMS = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    st.sampled_from(
        [
            *(
                SpaceKeys.RAS,
                Path("a b"),
                slice(1, None),
                range(3),
                1j,
                torch.Size([2]),
                torch.int8,
                torch.device("cpu"),
            ),
            *(np.float32(0.1), np.str_("é"), np.dtype(">i2"), np.float32, np.array(b"n+1", "S4"), np.empty((0, 3))),
            *(np.arange(2000.0), np.arange(2000, dtype=">u4"), np.eye(40).T[::-1], np.arange(3000, dtype=np.uint16)),
            *(
                torch.ones(()),
                torch.empty(0, 2),
                torch.ones(2000).bfloat16(),
                torch.eye(50)[:, ::2] / 3,
                torch.ones(3) > 0,
            ),
        ]
    ),
)


@given(
    st.recursive(
        ATOMS,
        lambda inner: st.one_of(
            st.lists(inner),
            st.tuples(inner, inner),
            st.dictionaries(st.text() | st.integers(), inner).map(collections.OrderedDict),
        ),
        max_leaves=12,
    )
)
def test_any_sample_comes_back_as_it_was(tmp_path, value):
    dataset = PersistentDataset([{"x": value, "again": value}], [], tmp_path, reset_ops_id=False)
    assert_same([dataset[0], dataset[0]], [dataset.data[0]] * 2)


@pytest.mark.parametrize(
    "damage",
    [
        lambda raw: b"",
        lambda raw: raw[:-1],
        lambda raw: raw[:100],
        lambda raw: raw[:-9] + bytes([raw[-9] ^ 1]) + raw[-8:],
        lambda raw: raw.replace(b"torch.float32", b"torch.float16"),
        lambda raw: raw.replace(b"checksum", b"checksun"),
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, scans, damage):
    dataset = PersistentDataset(scans, preparation(), tmp_path / "cache")
    expected = dataset[0]
    (entry,) = dataset.cache_dir.iterdir()
    wait_until_settled(entry)  # so that the next read trusts the file from then on
    held = dataset[0]
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(UserWarning, match="is damaged"):
        assert_same(dataset[0], expected)
    assert_same([dataset[0], held], [expected] * 2)


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    dataset = PersistentDataset([1, 2, 3], [], tmp_path)
    before = dataset[0], list(tmp_path.iterdir())

    def full(path, contents):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.warns(UserWarning, match="No space left") as caught:
        assert list(dataset) == [1, 2, 3]
    assert (len(caught), list(tmp_path.iterdir())) == (1, before[1])


def test_what_needs_pickle_is_not_stored(tmp_path):
    unsafe = {"weights_only": False} if releases.SINCE_1_6_0 else {}
    dataset = PersistentDataset([1], transforms.Lambda(lambda x: threading.Event()), tmp_path, **unsafe)
    with pytest.warns(UserWarning, match="threading.Event, which cannot be stored without pickle"):
        assert isinstance(dataset[0], threading.Event)
    assert not list(tmp_path.iterdir())


def test_set_data_deletes_only_its_own_entries(tmp_path):
    foreign = [tmp_path / name for name in ("model.safetensors", "0123abcd.pt")]
    for path in foreign:
        path.touch()
    dataset = PersistentDataset([1], [], tmp_path)
    assert dataset[0] == 1
    dataset.set_data([2])
    assert (set(tmp_path.iterdir()), dataset[0]) == (set(foreign), 2)


def test_several_processes_share_a_folder(tmp_path, scans, misses):
    dataset = PersistentDataset(scans[:1] * 12, preparation(), tmp_path / "cache")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        batches = list(DataLoader(dataset, num_workers=3))
    assert all(torch.equal(batch["image"][0], dataset[0]["image"]) for batch in batches)
    assert (len(misses), len(list(dataset.cache_dir.iterdir()))) == (0, 1)


@pytest.mark.slow
def test_another_process_hits(tmp_path, scans):
    code = """
import sys, pathlib, torch
from fastcore.data import PersistentDataset
from monai.transforms import Lambdad
from tests.data.test_persistent import preparation
SKIP = {"a", "b", "c"}
steps = [*preparation(), Lambdad("image", lambda x: x if "d" in {"e", "f"} | SKIP else torch.relu(x))]
PersistentDataset([dict(image=sys.argv[1], label=sys.argv[2])], steps, sys.argv[3])[0]
print([path.stat().st_ino for path in pathlib.Path(sys.argv[3]).iterdir()])
"""
    arguments = ("-c", code, *scans[0].values(), tmp_path / "cache")
    # Two forks would share the seed of their hashes, and their objects' addresses.
    first, second = forks.python(*arguments).stdout, run(sys.executable, *arguments).stdout
    assert first == second != "[]\n"


def test_an_entry_is_checksummed_once_among_all_forked_workers(tmp_path, monkeypatch):
    dataset = PersistentDataset([torch.ones(2000)], [], tmp_path)
    dataset[0]
    wait_until_settled(*tmp_path.iterdir())
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context="fork")
    list(loader)
    monkeypatch.setattr(Entry, "_checksum", None)
    assert next(iter(loader)).sum() == dataset[0].sum() == 2000


def test_an_option_that_changes_after_many_hits_is_noticed(tmp_path):
    shift = transforms.ShiftIntensityd("image", 1.0)
    dataset = PersistentDataset([{"image": torch.zeros(1, 2, 2)}], [shift], tmp_path)
    assert [dataset[0]["image"].max() for _ in range(4)] == [1] * 4
    shift.shifter.offset = 2.0
    assert dataset[0]["image"].max() == 2
