"""How much memory is free, and what to say when it runs out."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fastcore._memory import is_out_of_memory
from fastcore.cli.common.errors import UserError
from fastcore.cli.common.job import EXPECTED_ERRORS


def available_bytes() -> int:
    """This process's share of the free memory, within the limits of `ulimit`, a container or a cluster's job."""
    shared, own = [psutil.virtual_memory().available], []
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                own.append(limit - taken)
        shared += [limit - used.rss for limit in _cgroup_limits()]
    return max(0, min([min(shared) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), *own]))


def _cgroup_limits() -> list[int]:
    """Those of this process's control group and of the groups above it, in either version of the interface."""
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                for level in (Path(group), *Path(group).parents):
                    with suppress(OSError, ValueError):  # no such file, or "max"
                        limits.append(int(Path(f"/sys/fs/cgroup/{controllers}{level}", name).read_text()))
    return limits


def describe_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


@contextmanager
def explaining_failures(activity: str, advice: str) -> Iterator[None]:
    """Turn a lack of memory into a `UserError`, and unwrap a user's error that MONAI wrapped in its own."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error, or_on_host=True):
            raise UserError(f"out of memory while {activity}; {advice}") from None
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, EXPECTED_ERRORS):
                raise cause from None
            cause = cause.__cause__
        raise
