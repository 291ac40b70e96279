"""The pool of large CPU buffers."""

import copy
import io
import sys

import pytest
import torch

from fastcore._ops import buffers

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not buffers.CAN_RECYCLE, reason="there is no pool here")

LIKE, COUNT = torch.empty(0), buffers.MIN_BYTES // 4


@pytest.fixture(autouse=True)
def empty_pool():
    buffers.release()
    yield
    buffers.release()


def idle_sizes():
    return [len(block) // buffers.MIN_BYTES for block in buffers._pool.idle]


@pytest.mark.parametrize("hold", [lambda t: t[1:], torch.Tensor.detach, torch.Tensor.untyped_storage])
def test_memory_is_reused_only_when_nothing_can_read_it(hold):
    first = buffers.new_empty(LIKE, (2, COUNT))
    address, held = first.data_ptr(), hold(first)
    del first
    second = buffers.new_empty(LIKE, (2, COUNT))
    assert second.data_ptr() != address
    del held
    assert idle_sizes() == [2]
    assert buffers.new_empty(LIKE, (2 * COUNT,)).data_ptr() == address


@pytest.mark.parametrize("change", [torch.Tensor.numpy, torch.Tensor.share_memory_, lambda t: t.resize_(3 * COUNT)])
def test_a_storage_may_be_changed_and_is_then_not_reused(change):
    held = change(buffers.new_empty(LIKE, (COUNT,)).fill_(2))
    assert (idle_sizes(), float(held[COUNT - 1])) == ([], 2)
    del held
    assert (idle_sizes(), buffers._pool.in_use) == ([], {})


@pytest.mark.parametrize("name", ["RLIMIT_DATA", "RLIMIT_AS"])
def test_nothing_stays_idle_under_a_memory_limit(name):
    resource = pytest.importorskip("resource")
    tensors, kind = [buffers.new_empty(LIKE, (COUNT,)) for _ in range(2)], getattr(resource, name)
    del tensors[0]
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (1 << 50, before[1]))
    try:
        del tensors[0]
    finally:
        resource.setrlimit(kind, before)
    assert idle_sizes() == []


def test_the_tensors_are_ordinary():
    like = torch.randn(2, COUNT // 2 + 3, 3).bfloat16().mT
    tensor, file = buffers.empty_like(like).copy_(like), io.BytesIO()
    assert (tensor._base, tensor.stride(), tensor.untyped_storage().nbytes()) == (None, like.stride(), like.nbytes)
    torch.save(tensor, file)
    file.seek(0)
    twins = [torch.load(file), copy.deepcopy(tensor), tensor.share_memory_()]
    buffers.empty_like(like).zero_()
    assert all(torch.equal(twin, like) for twin in twins)


def test_new_sizes_displace_idle_blocks():
    tensors = [buffers.new_empty(LIKE, (COUNT,)) for _ in range(4)]
    del tensors
    assert idle_sizes() == [1, 1, 1, 1]
    buffers.new_empty(LIKE, (3 * COUNT,))
    assert idle_sizes() == [1, 1, 1, 3]
    buffers.new_empty(LIKE, (COUNT - 1,))  # too small for the pool
    assert idle_sizes() == [1, 1, 1, 3]
    buffers.new_empty(LIKE, (20 * COUNT,))
    buffers.new_empty(LIKE, (11 * COUNT,))
    assert idle_sizes() == [11]


def test_too_much_gets_torchs_error():
    with pytest.raises(RuntimeError, match="allocate"):
        buffers.new_empty(LIKE, (1 << 58,))


@pytest.mark.parametrize(
    "like", [torch.empty(2, 2 * COUNT)[:, ::2], torch.empty(1).expand(COUNT), torch.empty(COUNT, device="meta")]
)
def test_any_tensor_gets_torchs_strides_and_device(like):
    found, expected = buffers.empty_like(like), torch.empty_like(like)
    assert (found.stride(), found.device) == (expected.stride(), expected.device)
