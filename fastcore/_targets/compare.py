"""For checks: copies a call's arguments, keeps random states as they are, and compares two results."""

from __future__ import annotations

import copy
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._targets.difference import Difference
from fastcore._tree import as_plain_tensor, map_leaves

_ROUNDING = 1e-3  # of an array's largest value
_HALF_ROUNDING = 5e-2
_TIES = 1e-3  # the share of labels that may go either way, as when the nearest voxel is one of two
_CHUNK = 1 << 22  # elements compared at a time, which bounds the memory of a check


class _Copying(threading.local):
    seconds = 0.0


_copying = _Copying()


def working_seconds() -> float:
    """A clock for a check's speed-up. It waits for the GPU, and stands still while this thread makes `copies`."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - _copying.seconds


def copies(tree: Any, keeps_requires_grad: bool = True) -> Any:
    """The containers and arrays of a tree, copied. A copied tensor has no autograd history."""

    def copied(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value.copy("K") if isinstance(value, np.ndarray) else value
        twin = as_plain_tensor(value).detach().clone()
        if type(value) not in (Tensor, torch.nn.Parameter):
            twin = twin.as_subclass(type(value))
            vars(twin).update(copy.deepcopy(vars(value)))
        return twin.requires_grad_() if value.requires_grad and keeps_requires_grad else twin

    start = working_seconds()
    twins = map_leaves(copied, tree)
    _copying.seconds += working_seconds() - start
    return twins


def copied_for_check(make_copies: Callable[[], Any]) -> Future[Any]:
    """Makes them now, before the call changes the originals. If that fails, `result()` raises, within `checking`."""
    spare: Future[Any] = Future()
    try:
        spare.set_result(make_copies())
    except Exception as error:
        spare.set_exception(error)
    return spare


@contextmanager
def isolated(*tensors: Any) -> Iterator[None]:
    """Keeps the block from advancing torch's generators, or from saving tensors in an enclosing checkpoint."""
    gpus = list({tensor.device for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_cuda})
    # Another thread would rewind what the main thread has drawn in the meantime.
    with (
        torch.random.fork_rng(gpus, enabled=threading.current_thread() is threading.main_thread()),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        yield


def value_and_gradient(forward: Any, input: Tensor, target: Tensor) -> dict[str, Any]:
    """What a check compares of a loss, computed on copies."""
    input, target = copies((input, target))
    value = forward(input, target)
    has_gradient = value.requires_grad and input.requires_grad
    gradient = torch.autograd.grad(value.sum(), input)[0].as_subclass(Tensor) if has_gradient else None
    return {"loss": value, "gradient": gradient}


def output_and_gradients(function: Any, inputs: Iterable[Tensor], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """In float32, but computed on plain copies in that dtype. Every input has a gradient, in any mode."""
    with torch.inference_mode(False), torch.enable_grad():
        twins = [as_plain_tensor(each).detach().to(dtype, copy=True).requires_grad_() for each in inputs]
        output = function(*twins)
        return [as_plain_tensor(each).detach().float() for each in (output, *torch.autograd.grad(output.sum(), twins))]


def compare(found: Any, expected: Any, where: str = "the result", rounding: float = _ROUNDING) -> Difference:
    """The difference between fastcore's result and the stock code's: arrays and numbers, in any containers."""
    if type(found) is not type(expected):
        return _mismatch(f"{where} is a {type(found).__name__}, and in stock a {type(expected).__name__}")
    if isinstance(expected, (Tensor, np.ndarray, Number)):
        difference = _compare_arrays(found, expected, where, rounding)
        # A loss or a score has the affine of a batch or of one image, whichever came first in some torch op.
        affine, is_image = getattr(expected, "affine", None), math.prod(getattr(expected, "shape", ())[2:]) > 1
        if affine is not None and (is_image or found.affine.shape == affine.shape):
            difference.add(_compare_arrays(found.affine, affine, f"{where}'s affine", rounding, may_be_labels=False))
        return difference
    if isinstance(expected, Mapping):
        if found.keys() != expected.keys():
            return _mismatch(f"{where} has the keys {list(found)}, and in stock {list(expected)}")
        # MONAI's records of transforms hold the ids of objects, which differ for a copy.
        pairs = [(found[key], expected[key], repr(key)) for key in expected if not str(key).endswith("_transforms")]
    elif isinstance(expected, (list, tuple)):
        if len(found) != len(expected):
            return _mismatch(f"{where} has {len(found)} items, and in stock {len(expected)}")
        pairs = [(*pair, where) for pair in zip(found, expected, strict=True)]
    else:
        return _mismatch(f"{where} differs") if isinstance(expected, str) and found != expected else Difference()
    total = Difference()
    for pair in pairs:
        total.add(compare(*pair, rounding))
    return total


def _mismatch(text: str) -> Difference:
    return Difference(is_beyond_rounding=True, mismatch=text)


def _compare_arrays(found: Any, expected: Any, where: str, rounding: float, may_be_labels: bool = True) -> Difference:
    if not isinstance(expected, Tensor) and np.asarray(expected).dtype.kind not in "biufc":
        return Difference() if np.array_equal(found, expected) else _mismatch(f"{where} differs")
    found, expected = _as_tensor(found), _as_tensor(expected)
    if found.shape != expected.shape:
        return _mismatch(f"{where} has shape {tuple(found.shape)}, and in stock {tuple(expected.shape)}")
    is_half = torch.is_autocast_enabled(expected.device.type) or (
        expected.is_floating_point() and expected.itemsize < 4
    )
    if found.dtype != expected.dtype and not is_half:
        return _mismatch(f"{where} is {found.dtype}, and in stock {expected.dtype}")
    largest = scale = 0.0
    differing, is_whole = 0, may_be_labels and expected.numel() > 1
    for chunks in zip(found.reshape(-1).split(_CHUNK), expected.reshape(-1).split(_CHUNK), strict=True):
        ours, stock = (chunk.cpu().to(torch.promote_types(chunk.dtype, torch.float64)) for chunk in chunks)
        is_same = (ours == stock) | (ours.isnan() & stock.isnan())
        if stock.numel():
            errors = (ours - stock).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)
            largest, scale = max(largest, errors.max().item()), max(scale, stock.abs().nan_to_num(0, 0).max().item())
        differing += int((~is_same).sum())
        is_whole = is_whole and not stock.is_complex() and all(bool((x == x.round()).all()) for x in (ours, stock))
    if is_whole:
        return Difference(0.0, 0.0, expected.numel(), differing, differing > _TIES * expected.numel())
    relative = largest / (scale or 1.0)
    return Difference(relative, largest, is_beyond_rounding=relative > (_HALF_ROUNDING if is_half else rounding))


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return as_plain_tensor(value).detach()
    array = np.asarray(value)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
