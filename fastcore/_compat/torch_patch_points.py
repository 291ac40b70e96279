"""The private functions of torch that `fastcore.patch` replaces or times, and what it must know of torch's state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

call_module = torch.nn.Module.__call__
fetch_batch = _MapDatasetFetcher.fetch  # reads and collates one batch, in a worker or in the main process
next_batch = _BaseDataLoaderIter.__next__
start_pass = DataLoader.__iter__


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_replica(module: torch.nn.Module) -> bool:
    """Whether `DataParallel` has made it, for one call."""
    return "_is_replica" in vars(module)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep torch.compile from starting a graph at this function. It still compiles those that the function calls."""
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def is_compiler_active() -> bool:
    """Whether torch.compile is tracing this call, or would compile a function that is called now."""
    return torch.compiler.is_compiling() or bool(eval_frame.get_eval_frame_callback())


never_compile(is_compiler_active)


def default_store() -> torch.distributed.Store:
    """The key-value store of the process group. Unlike a collective, using it waits for no other rank."""
    return torch.distributed.distributed_c10d._get_default_store()
