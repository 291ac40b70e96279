"""A digest of a transform or data item that is the same in every process, and changes when its behaviour could."""

from __future__ import annotations

import copyreg
import dis
import functools
import logging
import sys
import threading
import types
from enum import Enum
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import xxhash
from monai.data import ImageReader

from fastcore._compat.transforms import stock_class
from fastcore._targets.monai.datasets.users_code import INSTALLED, external_variables, library_version
from fastcore._tree import as_plain_tensor

ATOMS = {type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device, torch.Size}
_SETTINGS = ATOMS | {list, tuple, dict}  # the globals that count in a user's module, beside its source
_STATELESS = (type(threading.Lock()), type(threading.RLock()), threading.local, logging.Logger)
_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"}
_CLASS_BOOKKEEPING |= {"_abc_impl", "__annotations__"}
_CLASS_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"}


def fingerprint(value: Any) -> tuple[str, list[str]]:
    """The digest, and the type names of any opaque parts, which it does not cover. Disk cache keys depend on it."""
    walk = Walk()
    try:
        walk.add(value)
    except RecursionError:
        return "", ["objects nested too deeply"]
    return xxhash.xxh3_128_hexdigest("\0".join(walk.parts).encode(errors="surrogatepass")), walk.opaque


@functools.lru_cache(maxsize=1024)
def _imports(code: types.CodeType) -> list[str]:
    """The modules that a function imports as it runs."""
    return [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME" and step.argval]


def _user_source(module: str) -> bytes | None:
    """A module's text, if it is the user's own. It is found without importing it."""
    path, file = sys.path, None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, path)
        path, file = list(spec.submodule_search_locations or ()) if spec else [], spec.origin if spec else None
    return Path(file).read_bytes() if file and file.endswith(".py") and not file.startswith(INSTALLED) else None


def _as_stock(value: Any) -> Any:
    """For an instance of a drop-in subclass, the equivalent instance of the class that it replaces.

    A drop-in names that class in its own `_stock_class`, and prefixes the attributes that it adds with `_fastcore`.
    A user's subclass of a drop-in keeps its class, and loses only those attributes.
    """
    twin: Any = object.__new__(stock_class(value))
    vars(twin).update({name: part for name, part in vars(value).items() if not name.startswith("_fastcore")})
    return twin


class Walk:
    """Flattens a value into `parts`, a list of strings."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.opaque: list[str] = []
        self._enclosing: dict[int, int] = {}  # the depth of each object around this one, to detect cycles
        self._code: dict[int, int] = {}  # classes and functions, which are read once

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in ATOMS:
            self.parts.append(repr(value))
        elif isinstance(value, type):
            self._add_code(vars(value).get("_stock_class", value))
        elif kind is types.FunctionType:
            self._add_code(value)
        elif id(value) in self._enclosing:
            self.parts.append(f"cycle {self._enclosing[id(value)]}")
        else:
            self._enclosing[id(value)] = len(self._enclosing)
            described = _as_stock(value) if hasattr(kind, "_stock_class") else value
            self.parts.append(type(described).__name__)
            for part in self._contents(described):
                self.add(part)
            self.parts.append("end")
            del self._enclosing[id(value)]

    def _add_code(self, value: Any) -> None:
        version = library_version(value.__module__)
        # A decorator or factory in a library can wrap anything.
        if version is not None and "<" not in value.__qualname__ and not getattr(value, "__closure__", None):
            self.parts.append(f"{value.__module__}.{value.__qualname__} {version}")
            return
        if id(value) in self._code:
            self.parts.append(f"again {self._code[id(value)]}")
            return
        self._code[id(value)] = len(self._code)
        self.parts.append(value.__qualname__)
        if isinstance(value, type):
            self.add(
                (value.__bases__, {name: part for name, part in vars(value).items() if name not in _CLASS_BOOKKEEPING})
            )
        elif version is None:
            self.add((value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), external_variables(value)))
        else:
            cells = {
                name: part for name, part in external_variables(value).items() if name in value.__code__.co_freevars
            }
            self.add((version, value.__module__, value.__defaults__, cells))

    def _contents(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return [part for pair in value.items() for part in pair]
        if isinstance(value, (set, frozenset)):
            digests = [fingerprint(item) for item in value]
            self.opaque += [name for _, opaque in digests for name in opaque]
            return sorted(digest for digest, _ in digests)
        if isinstance(value, Enum):
            return [type(value).__qualname__, value.name, value.value]
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
            raw = as_plain_tensor(value).detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return [value.dtype, value.shape, xxhash.xxh3_128_hexdigest(raw.data), vars(value)]
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject and not np.ma.isMaskedArray(value):
            raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8) if value.nbytes else np.empty(0, np.uint8)
            return [str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(raw.data)]
        if isinstance(value, (PurePath, np.dtype)):
            return [str(value)]
        if isinstance(value, types.CodeType):
            return [
                value.co_code,
                value.co_consts,
                value.co_names,
                value.co_varnames,
                *map(_user_source, _imports(value)),
            ]
        if isinstance(value, types.ModuleType):
            if (version := library_version(value.__name__)) is not None:
                return [value.__name__, version]
            settings = {name: part for name, part in vars(value).items() if type(part) in _SETTINGS and name[:1] != "_"}
            return [value.__name__, settings, self._module_source(value.__name__)]
        if isinstance(value, (types.MethodType, staticmethod, classmethod)):
            return [value.__func__, getattr(value, "__self__", None)]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, ImageReader):  # it remembers the last files that it read
            return [type(value), {name: part for name, part in vars(value).items() if name != "filenames"}]
        if isinstance(value, types.MappingProxyType):
            return [dict(value)]
        return [] if isinstance(value, _STATELESS) else self._as_pickled(value)

    def _module_source(self, module: str) -> bytes | None:
        return _user_source(module)

    def _as_pickled(self, value: Any) -> Any:
        """What pickle would record of any other object."""
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
            if isinstance(recipe, str):
                module = getattr(value, "__module__", None)
                return [recipe, module, library_version(module), getattr(value, "__wrapped__", None)]
            return [type(value), *recipe[:3], *(items and list(items) for items in recipe[3:5])]
        except Exception:  # an object may refuse in any way
            self.opaque.append(type(value).__qualname__)
            return []
