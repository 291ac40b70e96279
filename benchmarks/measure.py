"""The peak memory of one call, of a process that makes one call, and of a command; and a call's times on a GPU."""

import ctypes
import multiprocessing
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from fastcore import patch
from fastcore._ops import buffers

STATUS = Path("/proc/self/status")
GPU_HERTZ = 3e9  # above any GPU's clock


@contextmanager
def patched():
    patch.install(quiet=True)
    try:
        yield
    finally:
        patch.uninstall()
    assert patch.report().replaced, patch.report()


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", STATUS.read_text())[1])


def in_use():
    """Resident bytes, without the free memory that malloc or fastcore's pool would keep."""
    buffers.release()
    ctypes.CDLL(None).malloc_trim(0)
    return resident("VmRSS")


def peak_bytes(run, device):
    """The most that the call held beyond what was held before, or None where that cannot be read.

    On CPU it is the process's resident memory, which unlike torch's own count includes NumPy, C++ and Rust.
    """
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    try:
        before = in_use()
        STATUS.with_name("clear_refs").write_text("5")  # resets the high-water mark
    except (AttributeError, OSError, TypeError):
        run()
        return None
    result = run()  # held until the count is read, since the kernel updates the mark lazily
    peak = max(resident("VmHWM"), resident("VmRSS")) - before
    del result
    return max(peak, 0)


def _peak_after(function, args):
    result = function(*args)  # held, as in peak_bytes
    peak = max(resident("VmHWM"), resident("VmRSS"))
    del result
    return peak


def process_peak_bytes(function, *args):
    """The most resident memory of a new process that imports the function's module and calls it. Linux only."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_after, function, args).result()


# A process's peak starts at that of its parent, so a small Python stands between pytest and the command.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_measured(command):
    """Runs a command, and returns its seconds and the most resident bytes of its largest process."""
    seconds, peak = subprocess.check_output([sys.executable, "-c", LAUNCHER, *command]).split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)


def host_and_device_seconds(run, iterations):
    """How long a call on CUDA takes to return, and how long its work keeps the GPU busy.

    For the second, the GPU is held up until the host has queued all the work, so that it never waits for a launch.
    A call that syncs cannot be queued ahead, and then each time includes some waiting for the other side.
    """
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(iterations):
        run()
    host = time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(1.5 * host * GPU_HERTZ))
    start.record()
    for _ in range(iterations):
        run()
    end.record()
    end.synchronize()
    return host / iterations, start.elapsed_time(end) / 1e3 / iterations
