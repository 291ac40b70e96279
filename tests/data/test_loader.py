import collections
import contextlib
import dataclasses
import multiprocessing
import threading
import traceback
from unittest import mock

import monai.data
import pytest
import torch
from monai import transforms

import fastcore.data
from fastcore.data import CacheDataset, DataLoader, DataLoaderX, ThreadDataLoader
from tests import forks
from tests.data.samples import assert_same, cases, pipeline
from tests.support import python

LOADERS = [DataLoader, ThreadDataLoader, DataLoaderX]
THREADS = {"num_workers": 2, "use_thread_workers": True}
every_way = pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {"num_workers": workers}) for kind in LOADERS for workers in (0, 2)] + [(ThreadDataLoader, THREADS)],
)


class Failing(torch.utils.data.Dataset):
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if index == 4:
            raise self.error("case 4 is missing")
        return index


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"buffer_size": 3, "repeats": 2, "drop_last": True},
        {"buffer_size": 0},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
    ],
    ids=str,
)
def test_batches_equal_monais_for_the_same_seed(options):
    results = []
    for dataset, loader in ((CacheDataset, ThreadDataLoader), (monai.data.CacheDataset, monai.data.ThreadDataLoader)):
        torch.manual_seed(5)
        items = [{"x": torch.arange(1600.0).view(1, 40, 40) + i} for i in range(7)]
        cache = dataset(items, transforms.RandSpatialCropd("x", (5, 5)), progress=False)
        batches = loader(cache, batch_size=2, shuffle=True, **options)
        results.append([batch["x"] for _ in range(2) for batch in batches])
        del batches
    assert len(results[0]) >= 8
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["DataLoader", "DataLoaderX"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_generator", [False, True])
def test_two_loaders_draw_the_originals_random_numbers(name, workers, own_generator):
    results = []
    original = monai.data.DataLoader if name == "DataLoader" else torch.utils.data.DataLoader
    for kind, dataset in ((getattr(fastcore.data, name), CacheDataset), (original, monai.data.CacheDataset)):
        torch.manual_seed(5)
        generator = torch.Generator().manual_seed(2) if own_generator else None
        options = {"batch_size": 2, "shuffle": True, "num_workers": workers, "generator": generator}
        options |= {"worker_init_fn": monai.data.worker_init_fn}  # without it, torch's workers repeat their draws
        options |= {} if kind is original else {"fuse": False}
        pair = [kind(dataset(cases(5), pipeline(), progress=False), **options), kind(range(6), **options)]
        results.append([list(zip(*pair, strict=True)) for _ in range(2)] + [torch.rand(1), len(iter(pair[0]))])
    assert_same(*results)


def test_thread_workers_give_the_batches_of_worker_processes():
    results = []
    for kind, threads in ((ThreadDataLoader, True), (monai.data.ThreadDataLoader, False)):
        torch.manual_seed(5)
        dataset = CacheDataset(cases(9), pipeline(), progress=False)
        loader = kind(
            dataset,
            batch_size=2,
            shuffle=True,
            num_workers=2,
            use_thread_workers=threads,
            **{"fuse": False} if threads else {},
        )
        results.append([list(loader) for _ in range(2)])
    assert_same(*results)


def test_thread_workers_never_repeat_each_others_draws():
    hidden = transforms.Lambda(transforms.RandGaussianNoise(1.0))  # MONAI's seeding does not reach it
    loader = ThreadDataLoader(monai.data.Dataset([torch.zeros(1, 1)] * 4, hidden), **THREADS)
    assert len({batch.item() for _ in range(2) for batch in loader}) == 8


def test_thread_workers_share_no_transform():
    together = threading.Barrier(4, timeout=60)

    class Racy(transforms.RandomizableTransform):
        def __call__(self, item):
            self.item = item
            together.wait()
            return self.item, self.R.randint(2**31)

    dataset = torch.utils.data.Subset(monai.data.Dataset(range(8), transforms.OneOf([Racy()])), range(8))
    seen = []
    options = {"use_thread_workers": True, "batch_size": None, "collate_fn": tuple}
    init = lambda worker: seen.append((worker, torch.utils.data.get_worker_info().id))  # noqa: E731
    items, draws = zip(*ThreadDataLoader(dataset, num_workers=4, worker_init_fn=init, **options), strict=True)
    assert (items, len(set(draws)), seen) == (tuple(range(8)), 8, [(i, i) for i in range(4)])
    assert torch.utils.data.get_worker_info() is None


@every_way
def test_an_error_arrives_after_the_batches_before_it(kind, options):
    seen = []
    with pytest.raises(FileNotFoundError, match="case 4 is missing") as raised:
        seen.extend(batch.item() for batch in kind(Failing(FileNotFoundError), **options))
    assert seen == [0, 1, 2, 3]
    assert "in __getitem__" in "".join(traceback.format_exception(raised.value))
    assert not multiprocessing.active_children()


@every_way
def test_stop_iteration_in_the_data_set_does_not_end_the_epoch_silently(kind, options):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(kind(Failing(StopIteration), **options))


@every_way
@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_leaving_the_loop_ends_everything_and_the_next_epoch_is_whole(kind, options, error):
    loader = kind(list(range(20)), **options)
    with contextlib.suppress(KeyboardInterrupt):
        for _ in loader:
            if error:
                raise error
            break
    assert not multiprocessing.active_children()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("fastcore")]
    assert [batch.item() for batch in loader] == list(range(20))


class Shards(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return iter(range(info.id, 10, info.num_workers) if info else range(10))


@every_way
def test_iterable_data_sets_and_custom_collation(kind, options):
    batches = list(kind(Shards(), batch_size=2, collate_fn=tuple, **options))
    assert sorted(item for batch in batches for item in batch) == list(range(10))


@every_way
def test_samplers(kind, options):
    assert [b.tolist() for b in kind(range(9), batch_sampler=[[3, 1], [8]], **options)] == [[3, 1], [8]]
    assert list(kind(range(9), batch_size=None, sampler=[4, 0], collate_fn=str, **options)) == ["4", "0"]


def test_a_worker_init_function_sees_the_users_data_set():
    def init(worker):
        torch.utils.data.get_worker_info().dataset[:] = [worker] * 4

    assert [batch.item() for batch in DataLoader([9] * 4, num_workers=2, worker_init_fn=init)] == [0, 1, 0, 1]


@pytest.mark.slow
def test_spawned_workers():
    results = []
    for kind, context in ((DataLoader, "spawn"), (monai.data.DataLoader, "fork")):
        torch.manual_seed(5)
        dataset = CacheDataset(cases(), pipeline(), progress=False)
        results.append(
            list(
                kind(
                    dataset,
                    num_workers=1,
                    multiprocessing_context=context,
                    **{"fuse": False} if kind is DataLoader else {},
                )
            )
        )
    assert_same(*results)


@dataclasses.dataclass(frozen=True)
class Boxes:
    corners: torch.Tensor


@pytest.mark.parametrize("kind", LOADERS)
def test_batches_arrive_on_the_device(kind):
    pair = collections.namedtuple("pair", "boxes name")

    def collate(items):
        return monai.data.list_data_collate(items) | {"more": [pair(Boxes(torch.ones(2)), "text")]}

    (batch,) = kind(cases(2), batch_size=2, collate_fn=collate, device="meta")
    assert batch["image"].is_meta
    assert batch["image"].affine.is_cpu
    assert (batch["more"][0].boxes.corners.is_meta, batch["more"][0].name) == (True, "text")


def test_the_side_stream_orders_each_batch(monkeypatch):
    """CUDA's part is played by a mock that records which thread does what."""
    events = []

    def log(name):
        return lambda *args: events.append((name, threading.current_thread().name)) or name

    stream = mock.Mock(wait_stream=log("wait for the cache"), record_event=log("record"), wait_event=log("wait"))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", log("set the device"))
    loader = DataLoader(["a", "b"], device="cuda:0")
    assert list(loader) == [["a"], ["b"]]
    assert events[0] == ("wait for the cache", "MainThread")
    assert events[1:3] == [("set the device", "fastcore-prefetch"), ("record", "fastcore-prefetch")]
    assert sorted(events[3:]) == [("record", "fastcore-prefetch"), *[("wait", "MainThread")] * 2]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_no_batch_changes_under_a_slow_consumer():
    totals = []
    for batch in DataLoader([torch.full((2**20,), float(i)) for i in range(40)], device="cuda"):
        torch.cuda._sleep(10**7)
        totals.append(batch.mean())
    assert torch.stack(totals).tolist() == list(range(40))


@pytest.mark.slow
def test_ctrl_c_while_waiting_for_a_batch():
    code = """
import multiprocessing, os, signal, threading, time
from fastcore.data import ThreadDataLoader
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
def collate(batch, parent=os.getpid()):
    if batch == [5]:
        os.kill(parent, signal.SIGINT)
    time.sleep(0.05)
try:
    list(ThreadDataLoader(range(99), collate_fn=collate, num_workers=2))
except KeyboardInterrupt:
    print([t.name for t in threading.enumerate() if "fastcore" in t.name], multiprocessing.active_children())
"""
    assert forks.python("-c", code).stdout == "[] []\n"


def test_an_unfinished_epoch_neither_holds_up_exit_nor_aborts_it():
    code = """
import torch
from fastcore.data import ThreadDataLoader
def busy(batch):
    if batch == [50]:
        print("the buffer was filled")
    return [torch.ones(300, 300).matrix_power(9) for _ in range(50)] and batch[0]
batches = iter(ThreadDataLoader(list(range(99)), collate_fn=busy, buffer_size=50))
print(next(batches))
"""
    assert python(code).stdout == "0\n"
