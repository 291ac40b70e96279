"""The classes whose data flow is known. Other libraries add theirs by path, so that a torch user need not import them.

No known module reads a tensor's metadata, keeps a tensor, or changes one through `.data`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastcore._compat.module_calls import METHODS
from fastcore._targets.upstream import Upstream

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
NORMS: dict[type, tuple[str, int | None]] = {  # with their family, and their input's spatial axes
    **{getattr(nn, f"{name}Norm{n}d"): (name.lower(), n) for name in ("Instance", "Batch") for n in (1, 2, 3)},
    nn.GroupNorm: ("group", None),
}
ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.PReLU)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_POOLS = [f"{name}Pool{n}d" for name in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg") for n in (1, 2, 3)]
_OTHERS = "Sequential ModuleList ModuleDict Identity Flatten Linear LayerNorm Upsample Conv1d ConvTranspose1d"
_OTHERS += " ELU GELU Mish ReLU6 SiLU Sigmoid Softmax Tanh"


class Known(NamedTuple):
    upstream: Upstream
    chain: str = ""  # the names of children that feed each other and nothing else
    forward: Callable[..., Any] | None = None  # the module's, rewritten: it takes the module, the chain and the inputs
    inputs: int = 1
    shortcut: str = ""  # if its result is the sum of two children's: the name of the main one, and then the other
    may_start_region: bool = True


class Wrapper(NamedTuple):
    """A subclass of Tensor that only carries metadata, and slows each op. Known modules run on the plain tensor."""

    upstream: Upstream
    wrap: Callable[[Tensor, Any], Tensor]  # gives an output the metadata that an op on this input would


_KNOWN: dict[str, Known] = {}
WRAPPERS: dict[str, Wrapper] = {}


def declare(path: str, *rewrite: Any, **options: Any) -> None:
    """Add a class, by its module and name. The rest are the fields of `Known`."""
    _KNOWN[path] = Known(Upstream(f"{path}.forward"), *rewrite, **options)


def path_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


for _kind in (*CONVOLUTIONS, *NORMS, *ACTIVATIONS, *DROPOUTS, *(getattr(nn, n) for n in _POOLS + _OTHERS.split())):
    declare(path_of(_kind))


def known(kind: type) -> Known | None:
    """The class's entry, unless the program has replaced one of its methods. Its upstream code may still be unknown."""
    entry, methods = _entry(kind)
    return entry if entry and _are_stock(kind, methods(kind)) else None


@functools.lru_cache(maxsize=4096)
def _entry(kind: type) -> tuple[Known | None, Any]:
    entry = _KNOWN.get(path_of(nn.Sequential if issubclass(kind, nn.Sequential) else kind))
    return entry, entry and operator.attrgetter(*(name for name in METHODS if hasattr(kind, name)))


@functools.lru_cache(maxsize=1024)
def _are_stock(kind: Any, methods: tuple[Any, ...]) -> bool:
    """A function's globals show where it was written, even if it has taken the name of one that it wraps."""
    homes = {base.__module__ for base in (nn.Sequential if issubclass(kind, nn.Sequential) else kind).__mro__}
    return all(getattr(method, "__globals__", {}).get("__name__") in homes for method in methods)


_functions = operator.attrgetter("relu", "leaky_relu", "prelu", "batch_norm", "instance_norm", "group_norm", "dropout")


def are_functions_stock() -> bool:
    """Whether `torch.nn.functional` still has its own code for the layers that a plan fuses or skips."""
    return _are_functional(_functions(nn.functional))


@functools.lru_cache(maxsize=16)
def _are_functional(functions: tuple[Any, ...]) -> bool:
    return all(getattr(each, "__globals__", None) is vars(nn.functional) or each is torch.prelu for each in functions)
