"""Restores checkpoints: all the parts, or none."""

from __future__ import annotations

import copy
import inspect
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fastcore._distributed import get_rank, get_world_size
from fastcore.training._files import PathLike, check_version, read_checkpoint
from fastcore.training._modules import unwrapped
from fastcore.training._plain import Plain, revived
from fastcore.training._random import get_random_states, set_random_states
from fastcore.training._save import check_resumable
from fastcore.training._weights import fitted

# Ours first, then the usual names in others' checkpoints.
_KEYS = {
    "model": ("state_dict", "model", "model_state_dict"),
    "optimizer": ("optimizer", "optimizer_state_dict"),
    "scheduler": ("scheduler", "scheduler_state_dict", "lr_scheduler"),
    "scaler": ("scaler", "scaler_state_dict"),
}
_LENGTHS = ("T_max", "T_0", "t_total", "total_steps", "total_iters", "epochs")
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")


def load_checkpoint(
    path_or_dict: PathLike | Mapping[str, Any],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    scheduler: Any = None,
    scaler: Any = None,
    *,
    loader: Any = None,
    strict: bool = True,
) -> int:
    """Restore the parts that are given, and return the saved epoch, or 0 if there is none.

    It takes what :func:`create_checkpoint` and :func:`save_checkpoint` make, or bare weights, whichever wrappers the
    model had then or has now. ``loader`` also restores the random states, this rank's own. ``strict=False`` allows
    missing and unexpected weights. If anything does not fit, it raises ``ValueError`` and nothing has changed.
    """
    if isinstance(path_or_dict, Mapping):
        checkpoint, name = path_or_dict, "the checkpoint"
        check_version(checkpoint, name)
    else:
        checkpoint, name = read_checkpoint(path_or_dict), os.fspath(path_or_dict)
    if scaler is not None and not scaler.state_dict():  # it is disabled
        scaler = None
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    saved = {key: _entry(checkpoint, key, name) for key, part in parts.items() if part is not None}
    position = None if loader is None else _position(checkpoint, loader, name)
    with ExitStack() as undo:
        with _fitting(name, "model"):
            _load_model(unwrapped(model), saved["model"], strict, undo)
        if scheduler is not None:  # undone after the optimizer, whose load may move a fused schedule
            undo.callback(scheduler.load_state_dict, live := scheduler.state_dict())
        if optimizer is not None:
            with _fitting(name, "optimizer"):
                _load_optimizer(optimizer, saved["optimizer"], undo)
        if scheduler is not None:
            with _fitting(name, "scheduler"):
                _load_scheduler(scheduler, revived(copy.deepcopy(saved["scheduler"]), live), live)
        if scaler is not None and saved["scaler"]:  # empty if it was disabled then
            with _fitting(name, "scaler"):
                undo.callback(scaler.load_state_dict, scaler.state_dict())
                scaler.load_state_dict(saved["scaler"])
        if position is not None:
            with _fitting(name, "loader"):
                undo.callback(set_random_states, get_random_states())
                set_random_states(position["random"])
                # Last, since a loader that prefetches knows better where the global generators were.
                loader.load_state_dict(copy.deepcopy(position["loader"]))
        undo.pop_all()
    epoch = checkpoint.get("epoch")
    return 0 if epoch is None else epoch.item() if hasattr(epoch, "item") else epoch


@contextmanager
def _fitting(name: str, part: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if type(error) is KeyError else " ".join(str(error).split())
        raise ValueError(f"{name} does not fit this {part}, so nothing was loaded: {reason}") from error


def _entry(checkpoint: Mapping[str, Any], part: str, name: str) -> Any:
    for key in _KEYS[part]:
        if isinstance(checkpoint.get(key), Mapping):
            return checkpoint[key]
        if part == "model" and isinstance(checkpoint.get(key), nn.Module):  # as YOLO saves it
            return checkpoint[key].state_dict()
    tensors = [isinstance(value, Tensor) for key, value in checkpoint.items() if not str(key).endswith("_extra_state")]
    bare = bool(tensors) and all(tensors)
    if bare and part == "model":
        return checkpoint
    held = "only weights" if bare else ", ".join(map(str, checkpoint)) or "nothing"
    cure = "pass the entry with the weights" if part == "model" else f"leave out {part}= to load the rest"
    raise ValueError(f"{name} has no state for the {part} (it holds {held}); {cure}")


def _position(checkpoint: Mapping[str, Any], loader: Any, name: str) -> dict[str, Any]:
    check_resumable(loader)
    if not all(isinstance(checkpoint.get(key), list) for key in ("loader", "random")):
        raise ValueError(f"{name} was saved without loader=; leave out loader= to load the rest")
    if len(checkpoint["loader"]) != get_world_size():
        raise ValueError(
            f"{name} was saved with a world size of {len(checkpoint['loader'])}, but this job's is {get_world_size()}; "
            "start as many processes, or leave out loader= to load the rest and begin a new epoch"
        )
    return {key: checkpoint[key][get_rank()] for key in ("loader", "random")}


def _load_model(model: nn.Module, saved: Mapping[str, Any], strict: bool, undo: ExitStack) -> None:
    own = model.state_dict()
    weights = fitted(saved, own)
    if own and not weights.keys() & own.keys():
        raise ValueError(f"it has weights such as {list(weights)[:3]}, but the model has {list(own)[:3]}")
    for key in weights.keys() & own.keys():
        if key.endswith("_extra_state"):
            weights[key] = revived(copy.deepcopy(weights[key]), own[key])
    # A layer may accept older names and shapes, so only loading tells whether they fit.
    before, plain = copy.copy(own), Plain()
    for key, value in own.items():
        if torch.nn.parameter.is_lazy(value):
            del before[key]
        elif isinstance(value, Tensor):
            before[key] = plain(value, key) if type(value) is Tensor else value.clone()
    undo.callback(model.load_state_dict, before, strict=False)
    model.load_state_dict(weights, strict=strict)


def _load_scheduler(scheduler: Any, saved: Mapping[str, Any], live: Mapping[str, Any]) -> None:
    # torch's schedulers take any dict for their attributes.
    required = [p.name for p in inspect.signature(type(scheduler)).parameters.values() if p.default is p.empty]
    if missing := [key for key in required if key in live and key not in saved]:
        raise ValueError(f"it is of another kind than {type(scheduler).__name__}, as it lacks {missing}")
    for key in _LENGTHS:
        if key in live and saved.get(key, live[key]) != live[key]:
            warnings.warn(
                f"the scheduler was built with {key}={live[key]}, but now has the checkpoint's {saved[key]}; to "
                f"change the run's length, set scheduler.{key} after loading",
                stacklevel=3,
            )
    scheduler.load_state_dict(saved)


def _load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any], undo: ExitStack) -> None:
    options = optimizer.defaults.keys() & optimizer.param_groups[0].keys()
    undo.callback(optimizer.load_state_dict, optimizer.state_dict())
    optimizer.load_state_dict(copy.deepcopy(dict(saved)))  # or training would go on in the caller's tensors
    # torch's optimizers notice neither of these before their next step.
    if missing := options - optimizer.param_groups[0].keys():
        raise ValueError(f"it is of another kind than {type(optimizer).__name__}, as it lacks {sorted(missing)}")
    for param, state in optimizer.state.items() if type(optimizer).__module__.startswith("torch.") else ():
        for key in _MOMENTS if isinstance(param, Tensor) else ():
            if isinstance(state.get(key), Tensor) and state[key].shape != param.shape:
                raise ValueError(f"{key} has shape {tuple(state[key].shape)} for a parameter of {tuple(param.shape)}")
