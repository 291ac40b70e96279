"""Restores a checkpoint. If any part fails to load, the others are rolled back."""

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

from fastcore._compat.modules import EXTRA_STATE_SUFFIX
from fastcore._distributed import get_rank, get_world_size
from fastcore.training._files import PathLike, check_version, read_checkpoint
from fastcore.training._modules import unwrap_model
from fastcore.training._random import get_random_states, set_random_states
from fastcore.training._save import check_resumable
from fastcore.training._storable import StorableConverter, restore_types
from fastcore.training._weights import match_weight_names

# For each part, fastcore's keys and then those that other checkpoints commonly use.
_STATE_KEYS = {
    "model": ("state_dict", "model", "model_state_dict"),
    "optimizer": ("optimizer", "optimizer_state_dict"),
    "scheduler": ("scheduler", "scheduler_state_dict", "lr_scheduler"),
    "scaler": ("scaler", "scaler_state_dict"),
}
_SCHEDULE_LENGTH_KEYS = ("T_max", "T_0", "t_total", "total_steps", "total_iters", "epochs")
_MOMENT_KEYS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg")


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
    """Restore the objects that are given from a checkpoint.

    Args:
        path_or_dict: what :func:`create_checkpoint` or :func:`save_checkpoint` made, or a model's ``state_dict``.
        model: gets the weights, whichever parallel or ``torch.compile`` wrappers it had then or has now.
        optimizer, scheduler, scaler: each one that is given gets its saved state.
        loader: gets this rank's saved position. The global random generators are then restored too.
        strict: if false, missing and unexpected weights are allowed.

    Returns:
        The saved epoch, or 0 if there is none.

    Raises:
        ValueError: the checkpoint does not fit one of the objects. None of them has changed.

    Example:
        >>> import torch
        >>> from fastcore.training import create_checkpoint, load_checkpoint
        >>> model = torch.nn.Linear(8, 1)
        >>> checkpoint = create_checkpoint(model, None, epoch=3)
        >>> load_checkpoint(checkpoint, torch.nn.Linear(8, 1))
        3
    """
    if isinstance(path_or_dict, Mapping):
        checkpoint, name = path_or_dict, "the checkpoint"
        check_version(checkpoint, name)
    else:
        checkpoint, name = read_checkpoint(path_or_dict), os.fspath(path_or_dict)
    if scaler is not None and not scaler.state_dict():  # it is disabled
        scaler = None
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    saved = {key: _saved_state(checkpoint, key, name) for key, part in parts.items() if part is not None}
    loader_state = None if loader is None else _saved_loader_state(checkpoint, loader, name)
    with ExitStack() as undo:
        with _reporting_mismatch(name, "model"):
            _load_model(unwrap_model(model), saved["model"], strict, undo)
        if scheduler is not None:  # undone after the optimizer, whose load may move a fused schedule
            undo.callback(scheduler.load_state_dict, current := scheduler.state_dict())
        if optimizer is not None:
            with _reporting_mismatch(name, "optimizer"):
                _load_optimizer(optimizer, saved["optimizer"], undo)
        if scheduler is not None:
            with _reporting_mismatch(name, "scheduler"):
                _load_scheduler(scheduler, restore_types(copy.deepcopy(saved["scheduler"]), current), current)
        if scaler is not None and saved["scaler"]:  # empty if it was disabled then
            with _reporting_mismatch(name, "scaler"):
                undo.callback(scaler.load_state_dict, scaler.state_dict())
                scaler.load_state_dict(saved["scaler"])
        if loader_state is not None:
            with _reporting_mismatch(name, "loader"):
                undo.callback(set_random_states, get_random_states())
                set_random_states(loader_state["random"])
                # Last, since a prefetching loader's state holds the global generators as of the last batch it gave.
                loader.load_state_dict(copy.deepcopy(loader_state["loader"]))
        undo.pop_all()
    epoch = checkpoint.get("epoch")
    return 0 if epoch is None else epoch.item() if hasattr(epoch, "item") else epoch


@contextmanager
def _reporting_mismatch(name: str, part: str) -> Iterator[None]:
    """Turn an error from loading `part` into a `ValueError` that names the checkpoint and the part."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if type(error) is KeyError else " ".join(str(error).split())
        raise ValueError(f"{name} does not fit this {part}, so nothing was loaded: {reason}") from error


def _saved_state(checkpoint: Mapping[str, Any], part: str, name: str) -> Any:
    for key in _STATE_KEYS[part]:
        if isinstance(checkpoint.get(key), Mapping):
            return checkpoint[key]
        if part == "model" and isinstance(checkpoint.get(key), nn.Module):  # as YOLO saves it
            return checkpoint[key].state_dict()
    tensors = [
        isinstance(value, Tensor) for key, value in checkpoint.items() if not str(key).endswith(EXTRA_STATE_SUFFIX)
    ]
    is_weights_only = bool(tensors) and all(tensors)
    if is_weights_only and part == "model":
        return checkpoint
    contents = "only weights" if is_weights_only else ", ".join(map(str, checkpoint)) or "nothing"
    advice = "pass the entry with the weights" if part == "model" else f"leave out {part}= to load the rest"
    raise ValueError(f"{name} has no state for the {part} (it holds {contents}); {advice}")


def _saved_loader_state(checkpoint: Mapping[str, Any], loader: Any, name: str) -> dict[str, Any]:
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
    model_state = model.state_dict()
    weights = match_weight_names(saved, model_state)
    if model_state and not weights.keys() & model_state.keys():
        raise ValueError(f"it has weights such as {list(weights)[:3]}, but the model has {list(model_state)[:3]}")
    for key in weights.keys() & model_state.keys():
        if key.endswith(EXTRA_STATE_SUFFIX):
            weights[key] = restore_types(copy.deepcopy(weights[key]), model_state[key])
    # A layer may accept older names and shapes, so only loading tells whether they fit.
    before, to_cpu = copy.copy(model_state), StorableConverter()
    for key, value in model_state.items():
        if torch.nn.parameter.is_lazy(value):
            del before[key]
        elif isinstance(value, Tensor):
            before[key] = to_cpu(value, key) if type(value) is Tensor else value.clone()
    undo.callback(model.load_state_dict, before, strict=False)
    model.load_state_dict(weights, strict=strict)


def _load_scheduler(scheduler: Any, saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    # torch's schedulers load any dict without a check.
    required = [p.name for p in inspect.signature(type(scheduler)).parameters.values() if p.default is p.empty]
    if missing := [key for key in required if key in current and key not in saved]:
        raise ValueError(f"it is of another kind than {type(scheduler).__name__}, as it lacks {missing}")
    for key in _SCHEDULE_LENGTH_KEYS:
        if key in current and saved.get(key, current[key]) != current[key]:
            warnings.warn(
                f"the scheduler was built with {key}={current[key]}, but now has the checkpoint's {saved[key]}; to "
                f"change the run's length, set scheduler.{key} after loading",
                stacklevel=3,
            )
    scheduler.load_state_dict(saved)


def _load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any], undo: ExitStack) -> None:
    options = optimizer.defaults.keys() & optimizer.param_groups[0].keys()
    undo.callback(optimizer.load_state_dict, optimizer.state_dict())
    optimizer.load_state_dict(copy.deepcopy(dict(saved)))  # a copy, or training would change the caller's tensors
    # torch's optimizers notice neither of these before their next step.
    if missing := options - optimizer.param_groups[0].keys():
        raise ValueError(f"it is of another kind than {type(optimizer).__name__}, as it lacks {sorted(missing)}")
    for param, state in optimizer.state.items() if type(optimizer).__module__.startswith("torch.") else ():
        for key in _MOMENT_KEYS if isinstance(param, Tensor) else ():
            if isinstance(state.get(key), Tensor) and state[key].shape != param.shape:
                raise ValueError(f"{key} has shape {tuple(state[key].shape)} for a parameter of {tuple(param.shape)}")
