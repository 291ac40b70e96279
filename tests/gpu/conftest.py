"""A test that takes `gpu` needs CUDA: a GPU under `make gpu-check`, or the stand-in of `make gpu-rehearse`."""

import contextlib
import gc
import sys
from unittest import mock

import pytest
import torch

from fastcore import backend as backends
from fastcore._ops import select
from fastcore._ops.registry import OPS
from fastcore.data._resuming.order import draw_base_seed
from tools import cuda_standin


class Gpu:
    is_cuda, device = True, "cuda:0"
    large = 2**12 if cuda_standin.active() else 2**31  # the stand-in interprets each kernel

    def stall(self):
        """Keeps the current stream busy for some milliseconds, while the host runs on."""
        torch.cuda._sleep(2 * 10**7)

    def captured(self, step):
        """Takes one step, and returns a function that replays it and gives its result."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = step()
        return lambda: graph.replay() or result

    @contextlib.contextmanager
    def no_sync(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Interpreter:
    """The cuda backend on CPU tensors, so that `make test` catches the commonest cause of a sync."""

    is_cuda, device = False, "cpu"

    @contextlib.contextmanager
    def no_sync(self):
        """Raises where fastcore takes one number out of a tensor."""

        def guarded(name):
            read = getattr(torch.Tensor, name)

            def method(tensor):
                caller = sys._getframe(1)
                is_seed = caller.f_code is draw_base_seed.__code__  # which comes from the host's generator
                if caller.f_globals["__name__"].startswith("fastcore") and not is_seed:
                    raise RuntimeError(f"{name} would be a synchronizing CUDA operation")
                return read(tensor)

            return method

        with mock.patch.multiple(torch.Tensor, **{n: guarded(n) for n in ("item", "__bool__", "__int__", "__float__")}):
            yield


ON_CUDA = pytest.param(Gpu, id="gpu", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.fixture(params=[ON_CUDA, *[pytest.param(Interpreter, id="interpreter")] * (not torch.cuda.is_available())])
def gpu_or_cpu(request):
    """Forces the cuda backend, on CUDA tensors if there are any."""
    pytest.importorskip("triton")
    machine = request.param()
    if not machine.is_cuda and not select.extension():
        pytest.skip("only the extension runs CuPy's kernel on CPU tensors")
    with backends.use("cuda"):
        for op in () if machine.is_cuda else OPS:
            select.choose(op, torch.device("cpu"))  # runs the first-use check, which the guard would stop
        yield machine


@pytest.fixture(params=[ON_CUDA])
def gpu():
    """Forces the cuda backend."""
    with backends.use("cuda"):
        gc.collect()
        torch.cuda.empty_cache()
        yield Gpu()


@pytest.fixture
def second_gpu(gpu):
    """A device that is not the current one."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    yield "cuda:1"
    assert torch.cuda.current_device() == 0


@pytest.fixture
def counters(gpu):
    if not cuda_standin.active():
        pytest.skip("needs the stand-in's counters")
    return cuda_standin.counters
