"""The pool behind large CPU tensors."""

import copy
import gc
import io
import json
import resource
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastcore import patch
from fastcore._ops import buffers
from fastcore.nn import accelerate, restore
from tests.support import python

pytestmark = pytest.mark.skipif(not buffers.pool(), reason="there is no pool here")

MIB = 1 << 20
LIKE, COUNT = torch.empty(0), MIB  # 4 MiB


@pytest.fixture(autouse=True)
def no_other_users(monkeypatch):
    """Other tests' accelerated networks may still exist."""
    gc.collect()
    monkeypatch.setattr(buffers, "_users", set())
    before = buffers.pool().pool_all(False)
    buffers.release()
    yield
    buffers.pool().pool_all(before)


@pytest.fixture
def serving_all():
    stop = buffers.serve_all()
    yield
    stop()


def used():
    return buffers.pool().pool_bytes()[0]


def mapped():
    return buffers.pool().pool_bytes()[1]


def is_pooled(make):
    before, tensor = used(), make()
    return used() - before >= tensor.nbytes


def serves_torch():
    return is_pooled(lambda: torch.ones(COUNT))


def test_by_itself_it_serves_only_large_outputs_of_fastcore():
    assert is_pooled(lambda: buffers.new_empty(LIKE, (COUNT,)))
    assert is_pooled(lambda: buffers.empty_like(torch.empty(1).expand(COUNT)))
    assert not is_pooled(lambda: buffers.new_empty(LIKE, (100,)))
    assert not serves_torch()


@pytest.mark.parametrize(("disable", "is_on"), [((), True), (["memory"], False)])
def test_the_patch_has_it_serve_torch(disable, is_on):
    patch.install(disable=disable, quiet=True)
    try:
        assert serves_torch() == is_on
        outlives = torch.ones(COUNT)
    finally:
        patch.uninstall()
    assert not serves_torch()
    assert outlives.sum() == COUNT


def test_so_does_an_accelerated_network_for_as_long_as_there_is_one():
    first, second = (accelerate(accelerate(torch.nn.Conv2d(1, 1, 1))) for _ in range(2))
    restore(first)
    assert serves_torch()
    del second
    gc.collect()
    assert not serves_torch()


@pytest.mark.usefixtures("serving_all")
@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 7)), min_size=20, max_size=40))
def test_blocks_never_overlap_and_all_come_back(steps):
    before, slots = used(), {}
    for value, (kibibytes, slot) in enumerate(steps):
        slots[slot] = value, torch.full((kibibytes * 256 + 1,), float(value))
        assert all(tensor[0] == tensor[-1] == value for value, tensor in slots.values())
    assert all((tensor == value).all() for value, tensor in slots.values())
    slots.clear()
    assert used() == before


@pytest.mark.usefixtures("serving_all")
def test_threads_share_it():
    def work(value):
        return all(
            torch.full((COUNT // 8 + 999 * i,), value).sum() == value * (COUNT // 8 + 999 * i) for i in range(50)
        )

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(8)))


@pytest.mark.usefixtures("serving_all")
def test_idle_memory_serves_other_sizes_or_makes_way_for_them():
    before = mapped()
    tensors = [torch.empty(4 * COUNT) for _ in range(16)]
    del tensors[::2]
    tensors += [torch.empty(COUNT) for _ in range(32)]
    assert mapped() - before <= 256 * MIB
    del tensors[8:]
    tensors += [torch.empty(16 * COUNT) for _ in range(2)]  # no gap is large enough
    assert mapped() - before <= (256 + 32) * MIB
    tensors.clear()
    buffers.release()
    assert mapped() == before


@pytest.mark.parametrize(("name", "field"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
@pytest.mark.parametrize("is_near", [True, False])
def test_it_steps_aside_near_a_memory_limit(name, field, is_near):
    before, kind = mapped(), getattr(resource, name)
    tensors, limits = [buffers.new_empty(LIKE, (16 * COUNT,)) for _ in range(2)], resource.getrlimit(kind)
    del tensors[0]
    in_use = getattr(psutil.Process().memory_info(), field)
    resource.setrlimit(kind, (int(in_use * (1.2 if is_near else 3)), limits[1]))
    try:
        del tensors[0]
        assert (mapped() == before) == is_near
        assert is_pooled(lambda: buffers.new_empty(LIKE, (COUNT,))) != is_near
    finally:
        resource.setrlimit(kind, limits)


def test_a_forked_child_has_its_own_and_idle_memory_goes_back_by_itself():
    code = """
import json, os, time, torch
from fastcore._ops import buffers
torch.set_num_threads(1)
buffers.serve_all()
kept = torch.ones(1 << 22)
torch.ones(1 << 24)
def bytes_once_swept():
    torch.ones(1 << 24)
    for _ in range(600):
        if len(set(buffers.pool().pool_bytes())) > 1:
            time.sleep(0.1)
    return buffers.pool().pool_bytes()
if not (child := os.fork()):
    kept.zero_()
    os._exit(bytes_once_swept() != (1 << 24, 1 << 24))
print(json.dumps([*bytes_once_swept(), os.waitpid(child, 0)[1], kept.min().item()]))
"""
    assert json.loads(python(code).stdout) == [16 * MIB, 16 * MIB, 0, 1]


@pytest.mark.parametrize("change", [torch.Tensor.numpy, torch.Tensor.share_memory_, lambda t: t.resize_(3 * COUNT)])
def test_a_storage_may_be_changed(change):
    before, held = used(), change(buffers.new_empty(LIKE, (COUNT,)).fill_(2))
    buffers.new_empty(LIKE, (COUNT,)).zero_()
    assert held[COUNT - 1] == 2
    del held
    assert used() == before


def test_the_tensors_are_ordinary():
    like = torch.randn(2, COUNT // 2 + 3, 3).bfloat16().mT
    tensor, file = buffers.empty_like(like).copy_(like), io.BytesIO()
    assert (tensor._base, tensor.stride(), tensor.untyped_storage().nbytes()) == (None, like.stride(), like.nbytes)
    torch.save(tensor, file)
    file.seek(0)
    twins = [torch.load(file), copy.deepcopy(tensor), tensor.share_memory_()]
    buffers.empty_like(like).zero_()
    assert all(torch.equal(twin, like) for twin in twins)


@pytest.mark.parametrize("count", [1 << 43, 1 << 58])
def test_too_much_gets_torchs_error(count):
    with pytest.raises(RuntimeError, match="allocate"):
        buffers.new_empty(LIKE, (count,))


@pytest.mark.parametrize(
    "like", [torch.empty(2, 2 * COUNT)[:, ::2], torch.empty(1).expand(COUNT), torch.empty(COUNT, device="meta")]
)
def test_any_tensor_gets_torchs_strides_and_device(like):
    found, expected = buffers.empty_like(like), torch.empty_like(like)
    assert (found.stride(), found.device) == (expected.stride(), expected.device)
