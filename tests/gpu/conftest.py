"""Each test here runs on a GPU if there is one. Otherwise it is rehearsed on the CPU, in Triton's interpreter."""

import contextlib
import gc
import sys
from unittest import mock

import pytest
import torch

from fastcore import backend as backends
from fastcore._ops import select


class Gpu:
    real, device = True, "cuda:0"
    large = 2**31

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


class Rehearsal:
    real, device = False, "cpu"
    large = 2**12

    def stall(self):
        """The CPU has no streams."""

    def captured(self, step):
        step()
        return step

    @contextlib.contextmanager
    def no_sync(self):
        """Raises where fastcore takes one number out of a tensor."""

        def guarded(name):
            read = getattr(torch.Tensor, name)

            def method(tensor):
                if sys._getframe(1).f_globals["__name__"].startswith("fastcore"):
                    raise RuntimeError(f"{name} would be a synchronizing CUDA operation")
                return read(tensor)

            return method

        with mock.patch.multiple(torch.Tensor, **{n: guarded(n) for n in ("item", "__bool__", "__int__", "__float__")}):
            yield


@pytest.fixture(
    params=[
        pytest.param(Gpu, id="gpu", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
        *[pytest.param(Rehearsal, id="rehearsal")] * (not torch.cuda.is_available()),
    ]
)
def gpu(request):
    """Forces the cuda backend."""
    pytest.importorskip("triton")
    machine = request.param()
    if not machine.real and not select.extension():
        pytest.skip("the extension stands in for CuPy in a rehearsal")
    with backends.use("cuda"):
        backends.explain(machine.device)  # runs the first-use checks, which sync
        gc.collect()
        torch.cuda.empty_cache()
        yield machine
