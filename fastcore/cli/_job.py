"""The processes of a run: one, or those that torchrun started. They agree on when and why the run ends."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from fastcore.backend import BackendError
from fastcore.cli._errors import Ending, UserError, one_line
from fastcore.training import all_gather_values

EXPECTED = (UserError, BackendError, OSError)


class Job:
    def __init__(self) -> None:
        self.rank, self.size, self.local_rank = 0, 1, 0
        self.signal = 0  # the one that asked this rank to stop

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def join(self, device: str | None) -> None:
        """Meets the other ranks, if there are any. Their own messages always travel on the CPU."""
        if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return
        on_gpu = device != "cpu" and torch.cuda.is_available() and dist.is_nccl_available()
        try:
            dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
        except (ValueError, RuntimeError) as error:
            raise UserError(f"RANK and WORLD_SIZE are set, but the ranks cannot meet: {one_line(error)}") from None
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank))

    def leave(self) -> None:
        """Waits for the others, since torchrun ends them all as soon as one exits with an error."""
        if self.size > 1:
            self.total([0])
            dist.destroy_process_group()

    def device(self, name: str | None) -> torch.device:
        name = name or ("cuda" if torch.cuda.is_available() else "cpu")
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        present = ["cpu", *(["cuda", *gpus] if gpus else [])]
        if name not in present:
            raise UserError(f"--device is {name!r}, but this machine has only {', '.join(present)}")
        if self.size > 1 and name == "cuda":
            if self.local_rank >= len(gpus):
                raise UserError(f"this machine has {len(gpus)} GPU(s) and more processes; lower --nproc-per-node")
            name = gpus[self.local_rank]
        elif self.local_rank and name != "cpu":
            raise UserError(f"--device is {name!r}, but each process needs a GPU of its own; pass --device cuda")
        if name in gpus:
            torch.cuda.set_device(name)
        return torch.device(name)

    def say(self, text: str) -> None:
        if self.leads:
            print(text, flush=True)

    def total(self, numbers: Sequence[float]) -> list[float]:
        """Each number, summed over the ranks."""
        if self.size == 1:
            return list(numbers)
        sums = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(sums)
        return sums.tolist()

    def maximum(self, number: int) -> int:
        """The largest of the ranks' numbers."""
        if self.size == 1:
            return number
        dist.all_reduce(largest := torch.tensor(number), dist.ReduceOp.MAX)
        return int(largest)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order."""
        return [value] if self.size == 1 else all_gather_values(value)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block in which no rank waits for another. If it fails on one, the run ends on all, with that error."""
        problem = None
        try:
            yield
        except EXPECTED as error:
            problem = one_line(error)
        for found in self.gather(problem):
            if found is not None:
                raise Ending(f"error: {found}")

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM only set `signal`, so that the run can stop between two steps."""

        def note(number: int, _: object) -> None:
            # A rank may get one Ctrl-C twice: from the terminal, and from its launcher.
            if self.signal and number == signal.SIGINT and self.size == 1:
                raise KeyboardInterrupt
            self.signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
