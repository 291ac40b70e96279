import weakref

import pytest
import torch

from fastcore import backend as backends
from fastcore._ops import select
from fastcore._ops.narrow import narrowest
from tests.faults.case import FaultCase


def through_a_cache(label):
    from monai.transforms import Lambda

    from fastcore.data import CacheDataset

    hidden = weakref.ref(label)  # or the cache would take it for the caller's, and leave it as it is
    return [CacheDataset([0], Lambda(lambda _: {"x": hidden()}), progress=False)[0]["x"]]


FAULT_CASE = FaultCase(lambda length: [torch.randint(3, (2, 32, length)).float()], through_a_cache, large=1000)


@pytest.mark.records_all
@pytest.mark.parametrize(
    ("value", "dtype", "attempts"),
    [(255, torch.uint8, 1), (-1, torch.int16, 2), (2**15, torch.int32, 3), (0.5, torch.float64, 3)],
)
def test_the_narrowest_exact_dtype_is_found(backend, value, dtype, attempts):
    wide = torch.tensor([0, 1, value], dtype=torch.float64, device=backend.device)
    narrow = narrowest(wide)
    assert (narrow.dtype, narrow.tolist()) == (dtype, wide.tolist())
    assert backend.ran() == ["cast"] * attempts


@pytest.mark.parametrize("forced", ["auto", "cuda"])
def test_an_op_without_a_gpu_kernel_uses_reference_there_and_does_not_warn(monkeypatch, forced):
    pytest.importorskip("fastcore._C")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with backends.use(forced):
        choices = [select.select("narrow", torch.device(device)) for device in ("cuda", "cpu")]
        assert select.choose("narrow", torch.device("cuda")).reason == "narrow has no cuda kernel"
    assert choices == ["reference", "cpp"]
