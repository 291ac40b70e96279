import contextlib
import gc
import importlib.util
import itertools
import os
import sys
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when a kernel is defined, so it must be set before the first one is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("FASTCORE_BACKEND", None)

from fastcore import backend as backends
from fastcore._ops import select
from fastcore._ops.convolution import table
from fastcore._ops.registry import OPS
from tests import selection
from tools import cuda_standin

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile("fast", settings.get_profile("quick"), max_examples=selection.FAST_HYPOTHESIS_EXAMPLES)
settings.load_profile("quick")

if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    from tests import triton_interpreter

    triton_interpreter.speed_up()

# Without that switch, a missing extension fails the tests.
if os.environ.get("FASTCORE_NO_EXTENSION"):
    select._warned.add("cpp")


@dataclass
class Backend:
    name: str
    device: str
    calls: list = field(default_factory=list)

    @property
    def is_interpreted(self):
        """Whether Triton's interpreter runs the kernels, which is too slow for large tensors."""
        return self.name == "cuda" and (self.device == "cpu" or cuda_standin.active())

    def ran(self):
        """The entry points called since the last look. They must all be this backend's."""
        calls, self.calls[:] = list(self.calls), []
        assert {name for name, _ in calls} <= {self.name}
        return [function for _, function in calls]


def variants():
    extension = select.extension()
    return [f"cpp-{isa}" for isa in (extension.supported_isas() if extension else ["missing"])] + ["cuda", "reference"]


def record(request, monkeypatch, name, calls):
    """Appends (backend, function) to `calls` for each call that the backend `name`, or `reference`, serves."""
    # Any cache calls `narrow`, and any label crop `voxel_bits`, which the tests of other ops would have to filter out.
    left_out = () if request.node.get_closest_marker("records_all") else ("narrow", "voxel_bits")
    for op_name, op in {op.module: (op_name, op) for op_name, op in OPS.items() if op_name not in left_out}.values():
        for served_by in {name, "reference"} & set(op.backends):
            # A convolution's table has several compiled kernels.
            has_table = (op_name, served_by) == ("convolution", "cpp")
            targets = table.KERNELS.values() if has_table else [select.implementation(op_name, served_by)]
            for target, function in itertools.product(targets, op.entry_points):
                # Where an op lacks the backend, `reference` is the right one to run, and counts as that backend.
                entry = (served_by if name in op.backends else name, function)

                def spy(*args, real=getattr(target, function), entry=entry, may_decline=op.module == "step", **kwargs):  # noqa: B008
                    result = real(*args, **kwargs)
                    if not (may_decline and result is False):  # it turned down its input, having done nothing
                        calls.append(entry)
                    return result

                monkeypatch.setattr(target, function, spy)


@pytest.fixture
def calls(request, monkeypatch):
    """Records (backend, function) for each call into the CPU backends, without forcing one."""
    pytest.importorskip("fastcore._C")
    seen = []
    record(request, monkeypatch, "cpp", seen)
    return seen


@pytest.fixture(params=variants())
def backend(request, monkeypatch):
    """Forces each backend in turn, and the extension on each instruction set that this CPU has."""
    name, _, isa = request.param.partition("-")
    if name == "cuda":
        pytest.importorskip("triton")
    if isa == "missing" and os.environ.get("FASTCORE_NO_EXTENSION"):
        pytest.skip("installed without the extension")
    active = Backend(name, "cuda" if name == "cuda" and os.environ.get("TRITON_INTERPRET") != "1" else "cpu")
    with backends.use(name):
        # The first-use checks are not the test's calls. They run once for each device, and "cuda" is not "cuda:0".
        device = torch.empty(0, device=active.device).device
        for op in OPS:
            with contextlib.suppress(backends.BackendError):  # only the tests of that op need fail
                select.choose(op, device)
        record(request, monkeypatch, name, active.calls)
        before = backends.instruction_set()
        if isa:
            select.extension().set_isa(isa)
        yield active
        if isa:
            select.extension().set_isa(before)


def pytest_configure(config):
    config.addinivalue_line("markers", "records_all: `backend` and `calls` also record `narrow` and `voxel_bits`")
    config.addinivalue_line("markers", "gpu: runs on a GPU if there is one; `make gpu-check` selects these")


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        on_cuda = selection.backend_of(item) == "cuda"
        if on_cuda or any(mark.kwargs.get("reason") == "needs a GPU" for mark in item.iter_markers("skipif")):
            item.add_marker("gpu")
    for marker, choose in {"fast": selection.fast_sample, "comparison": selection.comparisons}.items():
        for item in choose(items, f"cpp-{backends.instruction_set()}"):
            item.add_marker(marker)
    if hasattr(config, "workerinput"):  # a worker of pytest-xdist
        items[:] = selection.longest_files_first(items)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch, MONAI and the collected tests


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton would report leaks at exit


@pytest.fixture(autouse=True)
def no_fallback_on_a_gpu(request):
    with backends.use("cuda") if request.node.get_closest_marker("gpu") else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def seeded():
    # Without a GPU, `torch.manual_seed` would only add a stack trace for each kind of device: milliseconds a test.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture(autouse=True)
def restore_monais_switches():
    """The train command sets them, and the files run in no fixed order."""
    yield
    if monai := sys.modules.get("monai"):
        monai.data.set_track_meta(True)
        if monai.utils.get_seed() is not None:
            monai.utils.set_determinism(None)
