"""Creates and saves checkpoints."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fastcore._distributed import all_gather_values, get_rank
from fastcore.training._files import VERSION, VERSION_KEY, PathLike, write_checkpoint
from fastcore.training._random import get_random_states
from fastcore.training._ranks import raise_on_all_ranks
from fastcore.training._storable import StorableConverter
from fastcore.training._weights import unwrapped_state_dict

_RESERVED_KEYS = (VERSION_KEY, "epoch", "model", "state_dict", "optimizer", "scheduler", "scaler", "loader", "random")


def create_checkpoint(
    model: nn.Module,
    optimizer: Optimizer | None,
    epoch: int,
    scheduler: Any = None,
    scaler: Any = None,
    *,
    loader: Any = None,
) -> dict[str, Any]:
    """Copy the training state to the CPU. Later training does not change the copy.

    Args:
        model: its weights are stored under the names they have without parallel or ``torch.compile`` wrappers.
        optimizer: the optimizer, or ``None``.
        epoch: the number that :func:`load_checkpoint` will return.
        scheduler, scaler: each one that is given is stored too.
        loader: also store its position and the global random states. In a process group every rank must then call
            this, and each gets the states of all.

    Returns:
        A dict with ``epoch``, ``model``, and ``optimizer``, ``scheduler``, ``scaler`` and ``loader`` if given.
    """
    with raise_on_all_ranks("taking a checkpoint") if loader is not None else nullcontext():
        checkpoint = _part_states(model, optimizer, epoch, scheduler, scaler, copy=True)
    return checkpoint | _gather_loader_states(loader)


def save_checkpoint(
    epoch: int,
    name: str,
    model: nn.Module,
    optimizer: Optimizer | None,
    output_dir: PathLike,
    filename: PathLike,
    is_best: bool = False,
    *,
    scheduler: Any = None,
    scaler: Any = None,
    loader: Any = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write the training state to a file, atomically. In a process group only rank 0 writes.

    Args:
        epoch: the number that :func:`load_checkpoint` will return.
        name: the model's name, stored under ``"model"``.
        model: its weights are stored under ``"state_dict"``, without the prefixes that wrappers add.
        optimizer: the optimizer, or ``None``.
        output_dir: the folder, which is created.
        filename: the file's name in that folder.
        is_best: also write the weights alone to ``model_best.pth``.
        scheduler, scaler: each one that is given is stored too.
        loader: also store its position and the global random states. Every rank must then call this. All wait for
            the file, and all raise if one fails.
        extra: further entries to store.
    """
    if taken := [key for key in extra or () if key in _RESERVED_KEYS]:
        raise ValueError(f"extra has the key {taken[0]!r}, which the checkpoint uses itself; choose another name")
    loader_states = _gather_loader_states(loader)
    with raise_on_all_ranks("writing a checkpoint") if loader is not None else nullcontext():
        if get_rank() == 0:
            states = _part_states(model, optimizer, epoch, scheduler, scaler, copy=False)
            named = {"model": name, "state_dict": states["model"]}
            path, best = Path(output_dir, filename), Path(output_dir, "model_best.pth")
            write_checkpoint({**states, **named, **loader_states, **(extra or {})}, path)
            if is_best and not (best.exists() and best.samefile(path)):  # or the weights would replace the checkpoint
                write_checkpoint(states["model"], best)
        else:
            unwrapped_state_dict(model)  # a sharded model gathers its weights, and rank 0 would wait for ever


def check_resumable(loader: Any) -> None:
    if not (hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")):
        kind = type(loader)
        raise TypeError(
            f"loader is a {kind.__module__}.{kind.__name__}, which cannot save its position; use one of "
            "fastcore.data's loaders, or another with state_dict and load_state_dict"
        )


def _part_states(
    model: nn.Module, optimizer: Any, epoch: Any, scheduler: Any, scaler: Any, copy: bool
) -> dict[str, Any]:
    to_storable = StorableConverter(copy)
    checkpoint = {
        VERSION_KEY: VERSION,
        "epoch": to_storable(epoch.item() if isinstance(epoch, Tensor) else epoch, "epoch"),
        "model": to_storable(unwrapped_state_dict(model), "model.state_dict()"),
    }
    for key, part in (("optimizer", optimizer), ("scheduler", scheduler), ("scaler", scaler)):
        if part is not None:
            # A scheduler's state is all its attributes, so it may hold functions and other objects.
            convert = StorableConverter(copy, _warn_left_out) if key == "scheduler" else to_storable
            checkpoint[key] = convert(part.state_dict(), f"{key}.state_dict()")
    return checkpoint


def _warn_left_out(where: str, value: Any) -> None:
    if not callable(value):  # a function is not state
        warnings.warn(
            f"{where} is a {type(value).__name__}, which a checkpoint cannot hold; it is left out, and a resumed "
            "scheduler keeps the one it was built with",
            stacklevel=2,
        )


def _gather_loader_states(loader: Any) -> dict[str, list[Any]]:
    """Every rank's loader and random states."""
    if loader is None:
        return {}
    with raise_on_all_ranks("saving its loader's position"):
        check_resumable(loader)
        local = {
            "loader": StorableConverter()(loader.state_dict(), "loader.state_dict()"),
            "random": get_random_states(),
        }
    ranks = all_gather_values(local)
    return {key: [rank[key] for rank in ranks] for key in local}
