"""Takes checkpoints."""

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
from fastcore.training._plain import Plain
from fastcore.training._random import get_random_states
from fastcore.training._ranks import raise_on_all_ranks
from fastcore.training._weights import weights_of

_OWN_KEYS = (VERSION_KEY, "epoch", "model", "state_dict", "optimizer", "scheduler", "scaler", "loader", "random")


def create_checkpoint(
    model: nn.Module,
    optimizer: Optimizer | None,
    epoch: int,
    scheduler: Any = None,
    scaler: Any = None,
    *,
    loader: Any = None,
) -> dict[str, Any]:
    """A copy on the CPU of ``model``, ``optimizer``, ``epoch``, and ``scheduler`` and ``scaler`` if they are given.

    ``loader`` adds its position and the random states. In a process group every rank must then call this, and each
    gets the states of all.
    """
    with raise_on_all_ranks("taking a checkpoint") if loader is not None else nullcontext():
        checkpoint = _states(model, optimizer, epoch, scheduler, scaler, copy=True)
    return checkpoint | _positions(loader)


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
    """Write ``epoch``, ``model`` (the name), ``state_dict`` and ``optimizer``, as :func:`write_checkpoint` does.

    ``is_best`` also writes the bare weights to ``model_best.pth``. ``extra`` holds further entries. Only rank 0
    writes. With ``loader``, every rank must call this, and all wait for the file or raise.
    """
    if taken := [key for key in extra or () if key in _OWN_KEYS]:
        raise ValueError(f"extra has the key {taken[0]!r}, which the checkpoint uses itself; choose another name")
    positions = _positions(loader)
    with raise_on_all_ranks("writing a checkpoint") if loader is not None else nullcontext():
        if get_rank() == 0:
            states = _states(model, optimizer, epoch, scheduler, scaler, copy=False)
            named = {"model": name, "state_dict": states["model"]}
            path, best = Path(output_dir, filename), Path(output_dir, "model_best.pth")
            write_checkpoint({**states, **named, **positions, **(extra or {})}, path)
            if is_best and not (best.exists() and best.samefile(path)):  # or the weights would replace the whole
                write_checkpoint(states["model"], best)
        else:
            weights_of(model)  # a sharded model gathers its weights, and rank 0 would wait for ever


def check_resumable(loader: Any) -> None:
    if not (hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")):
        kind = type(loader)
        raise TypeError(
            f"loader is a {kind.__module__}.{kind.__name__}, which cannot save its position; use one of "
            "fastcore.data's loaders, or another with state_dict and load_state_dict"
        )


def _states(model: nn.Module, optimizer: Any, epoch: Any, scheduler: Any, scaler: Any, copy: bool) -> dict[str, Any]:
    plain = Plain(copy)
    checkpoint = {
        VERSION_KEY: VERSION,
        "epoch": plain(epoch.item() if isinstance(epoch, Tensor) else epoch, "epoch"),
        "model": plain(weights_of(model), "model.state_dict()"),
    }
    for key, part in (("optimizer", optimizer), ("scheduler", scheduler), ("scaler", scaler)):
        if part is not None:
            # A scheduler's state is all its attributes, whatever they are.
            convert = Plain(copy, _left_out) if key == "scheduler" else plain
            checkpoint[key] = convert(part.state_dict(), f"{key}.state_dict()")
    return checkpoint


def _left_out(where: str, value: Any) -> None:
    if not callable(value):  # a function is not state
        warnings.warn(
            f"{where} is a {type(value).__name__}, which a checkpoint cannot hold; it is left out, and a resumed "
            "scheduler keeps the one it was built with",
            stacklevel=2,
        )


def _positions(loader: Any) -> dict[str, list[Any]]:
    """Every rank's loader and random states."""
    if loader is None:
        return {}
    with raise_on_all_ranks("saving its loader's position"):
        check_resumable(loader)
        own = {"loader": Plain()(loader.state_dict(), "loader.state_dict()"), "random": get_random_states()}
    ranks = all_gather_values(own)
    return {key: [rank[key] for rank in ranks] for key in own}
