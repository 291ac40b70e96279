"""The processes of a run: one, or those that torchrun started."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from fastcore.backend import BackendError
from fastcore.cli.common.errors import Ending, UserError, one_line
from fastcore.training import all_gather_values, select_device

EXPECTED_ERRORS = (UserError, BackendError, OSError)


class Job:
    """This process's rank, and the collectives that keep the ranks in step. With one process they are no-ops."""

    def __init__(self) -> None:
        self.rank, self.world_size, self.local_rank = 0, 1, 0
        self.stop_signal = 0  # the number of a signal that asked this rank to stop, or 0

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @property
    def shows_progress(self) -> bool:
        """Whether to draw progress bars: on rank 0, and not into a file."""
        return self.is_rank_zero and sys.stderr.isatty()

    def init_process_group(self, device: str | None) -> None:
        """Join the other ranks, if there are any. The collectives below always run on the CPU, through gloo."""
        if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return
        on_gpu = device != "cpu" and torch.cuda.is_available() and dist.is_nccl_available()
        try:
            dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
        except (ValueError, RuntimeError) as error:
            raise UserError(f"RANK and WORLD_SIZE are set, but the ranks cannot meet: {one_line(error)}") from None
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))

    def destroy_process_group(self) -> None:
        """Wait for the other ranks first, since torchrun kills them all as soon as one exits with an error."""
        if self.world_size > 1:
            self.all_reduce_sum([0])
            dist.destroy_process_group()

    def select_device(self, name: str | None) -> torch.device:
        """Check `--device`, and make this rank's GPU the current one."""
        if name and "," in name:
            raise UserError(f"--device is {name!r}, but a process uses one GPU; start several with torchrun")
        if self.world_size > 1 and name in (None, "cuda") and (gpus := torch.cuda.device_count()):
            if self.local_rank >= gpus:
                raise UserError(f"this machine has {gpus} GPU(s) and more processes; lower --nproc-per-node")
            name = f"cuda:{self.local_rank}"
        elif self.local_rank and name not in (None, "cpu", "cuda"):
            raise UserError(f"--device is {name!r}, but each process needs a GPU of its own; pass --device cuda")
        try:
            return select_device(device=name)
        except ValueError as error:
            raise UserError(f"--{error}") from None

    def log(self, text: str) -> None:
        """Print on rank 0 only."""
        if self.is_rank_zero:
            print(text, flush=True)

    def all_reduce_sum(self, numbers: Sequence[float]) -> list[float]:
        """Each number, summed over the ranks."""
        if self.world_size == 1:
            return list(numbers)
        sums = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(sums)
        return sums.tolist()

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order."""
        return [value] if self.world_size == 1 else all_gather_values(value)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """If the block raises an expected error on any rank, raise `Ending` on all. It must contain no collective."""
        problem = None
        try:
            yield
        except EXPECTED_ERRORS as error:
            problem = one_line(error)
        for found in self.all_gather(problem):
            if found is not None:
                raise Ending(f"error: {found}")

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """In the block, Ctrl-C and SIGTERM only set `stop_signal`, so that the run can stop between two steps."""

        def record_signal(number: int, _: object) -> None:
            # A rank may get one Ctrl-C twice: from the terminal, and from its launcher.
            if self.stop_signal and number == signal.SIGINT and self.world_size == 1:
                raise KeyboardInterrupt
            self.stop_signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, record_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
