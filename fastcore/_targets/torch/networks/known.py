"""The classes whose data flow is known. Other libraries add theirs by path, so that a torch user need not import them.

No known module reads a tensor's metadata, keeps a tensor, or changes one through `.data`.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastcore._compat.module_calls import METHODS
from fastcore._ops.norm.spec import ELU, GELU, GELU_BY_TANH, HARDSWISH, LEAKY, RELU, RELU6, SILU
from fastcore._targets.upstream import Upstream

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
NORMS: dict[type, tuple[str, int | None]] = {  # with their family, and their input's spatial axes
    **{getattr(nn, f"{name}Norm{n}d"): (name.lower(), n) for name in ("Instance", "Batch") for n in (1, 2, 3)},
    nn.GroupNorm: ("group", None),
}
_GELUS = {"none": (GELU, 0.0), "tanh": (GELU_BY_TANH, 0.0)}
ACTIVATIONS: dict[type, Callable[[Any], tuple[int, float] | None]] = {
    nn.ReLU: lambda layer: (RELU, 0.0),
    nn.LeakyReLU: lambda layer: (LEAKY, layer.negative_slope),
    nn.PReLU: lambda layer: (LEAKY, 0.0),
    nn.ELU: lambda layer: (ELU, layer.alpha),
    nn.SiLU: lambda layer: (SILU, 0.0),
    nn.GELU: lambda layer: _GELUS.get(layer.approximate),
    nn.ReLU6: lambda layer: (RELU6, 0.0) if (layer.min_val, layer.max_val) == (0, 6) else None,
    nn.Hardswish: lambda layer: (HARDSWISH, 0.0),
}
PADDINGS = (nn.ConstantPad2d, nn.ConstantPad3d, nn.ZeroPad2d, nn.ZeroPad3d)
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_POOLS = [f"{name}Pool{n}d" for name in ("Max", "Avg", "AdaptiveMax", "AdaptiveAvg") for n in (1, 2, 3)]
_OTHERS = "Sequential ModuleList ModuleDict Identity Flatten Linear LayerNorm Upsample Conv1d ConvTranspose1d"
_OTHERS += " Mish Sigmoid Softmax Tanh"


class Known(NamedTuple):
    upstream: Upstream
    # The names of children that feed each other and nothing else. A comma starts another chain. A "+" or a "+=" adds a
    # shortcut: the chain then takes a second argument, a function that gives it. With no `forward`, it is the module.
    chain: str = ""
    forward: Callable[..., Any] | None = None  # the module's, rewritten: it takes the module, the chains and the inputs
    inputs: int = 1
    shortcut: str = ""  # if its result is the sum of two children's: the name of the main one, and then the other
    shares_input: bool = False  # whether the first chain's input goes to a shortcut too, through `passed_on`
    grows: str = ""  # if its result is its input and this child's, joined along the channels
    joins: bool = False  # whether it does so for each of its children in turn
    when_joined: str = ""  # for such a child: the chain that gives its result
    is_usual: Callable[[Any], bool] | None = None  # whether a module's options leave it as described here
    shrinks: bool = False  # whether nearly all its layers work on images far smaller than its input
    may_start_region: bool = True
    activation: Callable[[Any], tuple[int, float] | None] | None = None  # gives a layer's fields of `NormSpec`, if any
    replacement: Callable[..., Any] | None = None  # takes the module and its arguments, and may return NotImplemented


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


_NAMED = [getattr(nn, name) for name in _POOLS + _OTHERS.split()]
for _kind in (*CONVOLUTIONS, *NORMS, *ACTIVATIONS, *PADDINGS, *DROPOUTS, *_NAMED):
    declare(path_of(_kind), activation=ACTIVATIONS.get(_kind))


# No plan has anything to do for these, when they are called by themselves.
PLAIN_LAYERS = frozenset({*ACTIVATIONS, *PADDINGS, *DROPOUTS, nn.Identity, nn.Linear, nn.LayerNorm, nn.Softmax})


def known(kind: type) -> Known | None:
    """The class's entry, unless the program has replaced one of its methods. Its upstream code may still be unknown."""
    entry, methods = _entry(kind)
    return entry if entry and _are_stock(kind, methods(kind)) else None


def activation_of(kind: Any) -> Any:
    """`Known.activation`, for a class that a plan has found to be known, or for None."""
    entry = kind and _entry(kind)[0]
    return entry and entry.activation


@functools.lru_cache(maxsize=4096)
def _entry(kind: type) -> tuple[Known | None, Any]:
    entry = _KNOWN.get(path_of(nn.Sequential if issubclass(kind, nn.Sequential) else kind))
    return entry, entry and operator.attrgetter(*(name for name in METHODS if hasattr(kind, name)))


@functools.lru_cache(maxsize=1024)
def _are_stock(kind: Any, methods: tuple[Any, ...]) -> bool:
    """A function's globals show where it was written, even if it has taken the name of one that it wraps."""
    homes = {base.__module__ for base in (nn.Sequential if issubclass(kind, nn.Sequential) else kind).__mro__}
    return all(getattr(method, "__globals__", {}).get("__name__") in homes for method in methods)


_FUNCTIONS = ["relu", "leaky_relu", "prelu", "elu", "silu", "gelu", "hardtanh", "hardswish", "dropout"]
_FUNCTIONS += ["batch_norm", "instance_norm", "group_norm", "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"]
_functions = operator.attrgetter(*_FUNCTIONS)


def are_functions_stock() -> bool:
    """Whether `torch.nn.functional` still has its own code for the layers that a plan fuses or skips."""
    return _are_functional(_functions(nn.functional))


@functools.lru_cache(maxsize=16)
def _are_functional(functions: tuple[Any, ...]) -> bool:
    return all(
        each.__name__ == name if inspect.isbuiltin(each) else getattr(each, "__globals__", None) is vars(nn.functional)
        for name, each in zip(_FUNCTIONS, functions, strict=True)
    )
