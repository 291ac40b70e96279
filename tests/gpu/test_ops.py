"""Each op gives MONAI's or torch's results on CUDA tensors, on the current device and on another."""

import pytest
import torch
from torch.testing import assert_close

from fastcore._ops import select
from fastcore._ops.registry import OPS
from tests.conftest import record
from tests.gpu.calls import CALLS, STOCK, results


@pytest.fixture
def check(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def run(op, device):
        # The first-use check also calls `reference`. While cuda is forced, a cache runs it on the current device too.
        for each in (torch.device(device), select.usual_device()):
            select.choose(op, each)
        record(request, monkeypatch, "cuda", calls := [])
        found = results(op, device)
        if "cuda" in OPS[op].backends:
            assert any(("cuda", function) in calls for function in OPS[op].entry_points)
            assert {backend for backend, _ in calls} == {"cuda"} or op == "nms"
        assert_close(found, results(op, device, STOCK), rtol=1e-4, atol=1e-4)

    return run


def test_every_op_has_a_call():
    assert CALLS.keys() == OPS.keys(), "add one to CALLS in tests/gpu/calls.py"


@pytest.mark.parametrize("op", OPS)
def test_on_the_current_device(gpu_or_cpu, check, op):
    check(op, gpu_or_cpu.device)


@pytest.mark.parametrize("op", OPS)
def test_on_another_device(second_gpu, check, op):
    check(op, second_gpu)


@pytest.mark.parametrize("op", OPS)
def test_on_a_side_stream(gpu, check, op):
    with torch.cuda.stream(torch.cuda.Stream()):
        gpu.stall()
        check(op, gpu.device)
