"""When an entry of the disk cache still hits, and when a change to a transform or a source file rebuilds it."""

import collections
import copy
import functools
import os
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from monai import transforms

from fastcore.data import PersistentDataset
from fastcore.data._caching.fingerprint import fingerprint
from fastcore.data._caching.source_files import Sources, Stamper, file_status

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:NvImgCodec")  # MONAI 1.6.1 warns of that


def scaled(factor):
    return lambda x: x * factor


def defined(source, **names):
    exec(source, names := names | {"__name__": "users_script", "transforms": transforms})
    return names["made"]


def module_with(**names):
    module = types.ModuleType("users_config")
    vars(module).update(names)
    return module


CLASS = "class Own(transforms.Transform):\n factor = {}\n def __call__(self, x): return x * self.factor\nmade = Own()"


@pytest.mark.parametrize(
    "make",
    [
        lambda n: transforms.ScaleIntensity(None, None, factor=n - 1.0),
        lambda n: transforms.Lambda(scaled(n)),
        lambda n: transforms.Lambda(functools.partial(torch.mul, other=torch.full((2,), n))),
        lambda n: transforms.Lambda(defined(f"made = lambda x: x * {n}")),
        lambda n: transforms.Lambda(
            defined("def helper(x): return x * CFG['n']\nmade = lambda x: helper(x)", CFG={"n": n})
        ),
        lambda n: transforms.Lambda(torch.no_grad()(scaled(n))),
        lambda n: transforms.Lambda(defined(f"def made(x): return x * made.k\nmade.k = {n}")),
        lambda n: transforms.Lambda(defined("made = lambda x: x * getattr(cfg, 'N')", cfg=module_with(N=n))),
        lambda n: defined(CLASS.format(n)),
    ],
)
def test_a_changed_transform_is_never_served_stale(tmp_path, misses, make):
    for factor in (2, 3, 2):
        assert PersistentDataset([torch.ones(2)], make(factor), tmp_path)[0].tolist() == [factor] * 2
    assert len(misses) == 2


def test_a_helper_that_is_imported_late(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for factor in (2, 30):
        (tmp_path / "late_helper.py").write_text(f"N = {factor}")
        monkeypatch.delitem(sys.modules, "late_helper", raising=False)
        scale = transforms.Lambda(defined("def made(x):\n import late_helper\n return x * late_helper.N"))
        assert PersistentDataset([1], scale, tmp_path / "cache")[0] == factor


def test_a_transform_changed_after_construction(tmp_path):
    dataset = PersistentDataset([torch.ones(1)], shift := transforms.ShiftIntensity(1.0), tmp_path)
    first, shift.offset = dataset[0], 5.0
    assert (first.item(), dataset[0].item()) == (2, 6)


def test_a_transform_that_keeps_notes_still_hits(tmp_path):
    class Counts(transforms.Transform):
        calls = 0

        def __call__(self, item):
            self.calls += 1
            return item

    dataset = PersistentDataset([1, 2], counts := Counts(), tmp_path)
    assert ([*dataset, *dataset], counts.calls) == ([1, 2, 1, 2], 2)


def test_a_transform_that_cannot_be_fingerprinted(tmp_path, misses):
    def build(factor, **options):
        factors = (factor for _ in range(9))
        return PersistentDataset([1], transforms.Lambda(lambda x: x * next(factors)), tmp_path, **options)

    for factor in (2, 3):
        with pytest.warns(UserWarning, match="holds a generator, which cannot be fingerprinted"):
            dataset = build(factor)
        assert [dataset[0], dataset[0]] == [factor] * 2
    assert (len(misses), len(list(tmp_path.iterdir()))) == (2, 1)
    assert [build(4, hash_transform=lambda steps: b"mine")[0] for _ in range(2)] == [4, 4]
    assert len(misses) == 3


@pytest.mark.parametrize("named", ["scan.raw", "scan.mhd", "."])
def test_a_changed_source_is_never_served_stale(tmp_path, misses, named):
    (folder := tmp_path / "series").mkdir()
    source = folder / "scan.raw"
    read = transforms.Lambda(lambda item: source.read_text())
    for text in ("one", "two"):
        source.write_text(text)
        os.utime(source, (1, 1))  # the same size and time, as after `cp -p`
        dataset = PersistentDataset([{"image": [folder / named]}], read, tmp_path / "cache")
        assert [dataset[0], dataset[0]] == [text] * 2
    assert (len(misses), len(list(dataset.cache_dir.iterdir()))) == (2, 1)


class Row:
    """A table's row that counts how often a fingerprint reads it."""

    def __init__(self, age):
        self.age = age

    def __reduce__(self):
        COUNTS["rows"] += 1
        return int, (self.age,)


class Frame:
    """Like a data frame, it has a length, and pickles as new objects each time."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __reduce__(self):
        return list, (list(self.rows),)


class Holds(transforms.Transform):
    def __init__(self, table, offset=0):
        self.table, self.offset = table, offset

    def __call__(self, item):
        return item + self.offset + len(self.table)


COUNTS = collections.Counter()
TABLES = {
    "dict": lambda rows: dict(enumerate(rows)),
    "columns": lambda rows: {"age": rows},
    "nested": lambda rows: [rows[start : start + 20] for start in range(0, 400, 20)],
    "frame": Frame,
    "objects": np.array,
}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("in_a_closure", [False, True])
def test_a_table_is_not_read_for_an_item_that_has_an_entry(tmp_path, monkeypatch, kind, in_a_closure):
    monkeypatch.setattr(Row, "__module__", "types")  # as a library's class, or the counter would be part of its code
    table = TABLES[kind]([Row(age) for age in range(400)])
    step = transforms.Lambda(lambda x: x + len(table)) if in_a_closure else Holds(table)
    dataset = PersistentDataset(range(4), step, tmp_path)
    list(dataset)
    assert COUNTS.pop("rows") >= 400
    assert [*dataset, *dataset] == [index + len(table) for index in range(4)] * 2
    assert not COUNTS


def test_changes_beside_a_table_and_to_its_length_or_identity_are_noticed(tmp_path, misses):
    dataset = PersistentDataset([0], step := Holds(list(range(100))), tmp_path)
    assert dataset[0] == 100
    step.offset = 1
    assert dataset[0] == 101
    step.table.append(0)
    assert dataset[0] == 102
    step.table = step.table[::-1]
    assert (dataset[0], len(misses)) == (102, 4)
    step.table[0] = -1  # only a new data set sees this
    assert (dataset[0], len(misses)) == (102, 4)
    assert (PersistentDataset([0], step, tmp_path)[0], len(misses)) == (102, 5)
    assert (copy.deepcopy(dataset)[0], len(misses)) == (102, 5)


class LooksUp(transforms.Transform):
    def __init__(self, table):
        self.table = table

    def __call__(self, item):
        vars(MEANWHILE).pop("does", lambda: None)()
        return float(self.table[item])


MEANWHILE = threading.local()  # which no fingerprint reads
EDITED = {
    "list": lambda: [1.0] * 100,
    "dict": lambda: dict.fromkeys(range(100), 1.0),
    "array": lambda: np.ones(5000),
    "strided array": lambda: np.ones(10000)[::2],
    "tensor": lambda: torch.ones(5000),
    "tensors in a list": lambda: list(torch.ones(100)),
    "short list": lambda: [1.0] * 3,
}


def edit(table):
    if isinstance(table[1], torch.Tensor):
        table[1].data.fill_(2)
    else:
        table[1] = 2.0


@pytest.mark.parametrize("while_computing", [False, True])
@pytest.mark.parametrize("kind", EDITED)
def test_no_entry_is_written_under_the_fingerprint_of_a_table_that_was_edited(tmp_path, kind, while_computing):
    table, changed = EDITED[kind](), EDITED[kind]()
    edit(changed)
    dataset = PersistentDataset(range(3), LooksUp(table), tmp_path)
    with ThreadPoolExecutor(1) as prefetcher:
        assert prefetcher.submit(dataset.__getitem__, 0).result() == 1
        if while_computing:
            prefetcher.submit(lambda: setattr(MEANWHILE, "does", lambda: edit(table)))
        else:
            edit(table)
        assert list(prefetcher.map(dataset.__getitem__, [1, 2, 1])) == [2, 1, 2]
    assert list(PersistentDataset(range(3), LooksUp(EDITED[kind]()), tmp_path)) == [1, 1, 1]
    assert list(PersistentDataset(range(3), LooksUp(changed), tmp_path)) == [1, 2, 1]


def test_a_transform_that_writes_into_its_own_table_still_hits(tmp_path, misses):
    def note(item, notes=[0] * 100):
        notes[item] += 1
        return notes[item]

    dataset = PersistentDataset(range(3), transforms.Lambda(note), tmp_path)
    with ThreadPoolExecutor(1) as prefetcher:
        assert (list(prefetcher.map(dataset.__getitem__, [0, 1, 2] * 2)), len(misses)) == ([1] * 6, 3)


def test_a_folder_is_listed_once_until_its_files_come_or_go(tmp_path, monkeypatch, misses):
    (folder := tmp_path / "scans").mkdir()
    (folder / "a").touch()
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    dataset = PersistentDataset([{"root": folder, "case": case} for case in range(3)], [], tmp_path / "cache")
    for count in (1, 2):
        assert [*dataset, *dataset] == dataset.data * 2
        assert (listed, len(misses)) == ([str(folder)] * count, 3 * count)
        (folder / "b").touch()


def test_keys_and_stamps_are_those_of_the_first_release(tmp_path):
    value = [{"a": (1, 2.5, None), "é": {b"x"}}, np.arange(5000, dtype="<i4"), list(range(100)), Path("p")]
    assert fingerprint(value) == ("6263346189640d6196b97bb20f651dbc", [])
    files = [tmp_path / name for name in ("z", "é'", "z")]
    for path in files:
        path.write_text("text")
    statuses = [file_status(str(path), path.stat()) for path in (files[0], *sorted(files[1:]))]
    for run_id in (None, "0a"):
        stamp = Stamper().stamp(Sources.of([tmp_path, files[0]], tmp_path.parent), run_id)
        assert stamp == fingerprint([statuses, run_id])[0]


class DropInCompose(transforms.Compose):
    _stock_class = transforms.Compose

    def __init__(self, steps):
        super().__init__(steps)
        self._fastcore_plan = (step for step in steps)  # which no fingerprint could read


class DropInFlip(transforms.Flip):
    _stock_class = transforms.Flip


def test_a_drop_in_shares_the_entries_of_the_class_that_it_replaces(tmp_path, misses):
    class UsersFlip(DropInFlip):
        pass

    def read(compose, flip):
        step = flip(0)
        vars(step).update({"_fastcore_calls": len(misses)} if flip is not transforms.Flip else {})
        return PersistentDataset([torch.eye(2)[:1]], compose([step]), tmp_path)[0].tolist(), len(misses)

    assert read(transforms.Compose, transforms.Flip) == read(DropInCompose, DropInFlip) == ([[0, 1]], 1)
    assert read(DropInCompose, UsersFlip) == read(DropInCompose, UsersFlip) == ([[0, 1]], 2)
