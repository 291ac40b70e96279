"""One entry of the disk cache: a safetensors file with a checksum. docs/formats.md describes the format."""

from __future__ import annotations

import functools
import json
import pathlib
import sys
from collections import OrderedDict
from enum import Enum
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
import xxhash
from monai.data import MetaTensor
from torch import Tensor

from fastcore._atomic import atomic_write
from fastcore._targets.monai.datasets.storage import SMALLEST, Stored

VERSION = 1

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict)}
_ARRAYS: dict[str, Any] = {kind.__name__: kind for kind in (Tensor, MetaTensor, np.ndarray)}
_RANGES: dict[str, Any] = {kind.__name__: kind for kind in (slice, range)}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class UnstorableError(TypeError):
    """A sample holds something that only pickle could store."""


class DamagedEntryError(ValueError):
    """A file is truncated, altered or not an entry at all."""


class Entry:
    """A sample as JSON, and the large arrays that the JSON refers to."""

    def __init__(self, text: str, arrays: dict[str, Tensor]) -> None:
        self.text, self.arrays = text, arrays

    @classmethod
    def of(cls, sample: Any) -> Entry:
        entry = cls("", {})
        entry.text = json.dumps(entry._encode(sample), separators=(",", ":"))
        return entry

    @classmethod
    def read(cls, path: pathlib.Path, stamp: str, verified: bool = False) -> Entry | None:
        """Map the file. None if it is missing, or records another stamp. `verified` skips the checksum."""
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = file.metadata()
                if header["fastcore_version"] != str(VERSION) or header["stamp"] != stamp:
                    return None
                entry = cls(header["sample"], {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
                intact = verified or header["checksum"] == entry._checksum(stamp)
        except OSError:
            return None
        except Exception as error:  # a damaged header can fail in any way
            raise DamagedEntryError(f"{type(error).__name__}: {error}") from error
        if not intact:
            raise DamagedEntryError("its checksum is wrong")
        return entry

    def write(self, path: pathlib.Path, stamp: str) -> None:
        """Write atomically. No fsync is needed, since the checksum detects a file that a crash left incomplete."""
        header = {
            "fastcore_version": str(VERSION),
            "stamp": stamp,
            "sample": self.text,
            "checksum": self._checksum(stamp),
        }
        contents = safetensors.torch.save(self.arrays, header)
        with atomic_write(path, durable=False) as partial:
            partial.write_bytes(contents)

    def packed(self) -> Any:
        """The sample, whose large arrays still map the file. Copy the parts needed: the file could be truncated."""
        try:
            return self._decode(json.loads(self.text))
        except (ValueError, TypeError, LookupError) as error:
            raise DamagedEntryError(f"{type(error).__name__}: {error}") from error

    def _checksum(self, stamp: str) -> str:
        digest = xxhash.xxh3_128(f"{stamp} {self.text}".encode())
        for name, array in sorted(self.arrays.items()):
            digest.update(f"{name} {array.dtype} {list(array.shape)}".encode())
            digest.update(_raw(array).data)
        return digest.hexdigest()

    def _encode(self, value: Any) -> Any:
        """None, numbers and strings are stored as they are. Anything else is a list that starts with a tag."""
        kind, tag = type(value), type(value).__name__
        if value is None or kind in (bool, int, float, str):
            return value
        if _SEQUENCES.get(tag) is kind:
            return [tag, *map(self._encode, value)]
        if _MAPPINGS.get(tag) is kind:
            return [tag, *(self._encode(part) for pair in value.items() for part in pair)]
        if _RANGES.get(tag) is kind:
            return [tag, *map(self._encode, (value.start, value.stop, value.step))]
        if stored := Stored.of(value):
            values = stored.values.cpu().contiguous()
            held = [str(values.dtype), list(values.shape), self._store_bytes(_raw(values))]
            return ["array", tag, str(stored.dtype), str(stored.device), self._encode(stored.attributes), *held]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUMm":
            raw = np.frombuffer(bytearray(value.tobytes()), np.uint8)
            return ["numpy", value.dtype.str, list(value.shape) if kind is np.ndarray else None, self._store_bytes(raw)]
        if isinstance(value, Enum) and _enum(kind.__module__, kind.__qualname__) is kind:
            return ["enum", kind.__module__, kind.__qualname__, value.name]
        if kind in (torch.dtype, torch.device):
            return [f"torch.{tag}", str(value)]
        if isinstance(value, np.dtype) or (kind is type and issubclass(value, np.generic)):
            return ["numpy.type" if kind is type else "numpy.dtype", np.dtype(value).str]
        if isinstance(value, pathlib.Path):
            return ["path", str(value)]
        if kind in (bytes, complex):
            return [tag, value.hex() if kind is bytes else str(value)]
        raise UnstorableError(f"{kind.__module__}.{kind.__qualname__}")

    def _store_bytes(self, raw: np.ndarray) -> str | int:
        """The index of a new safetensors array, or hex for a small one, of which an image's header has dozens."""
        if raw.size < SMALLEST:
            return raw.tobytes().hex()
        # safetensors refuses arrays that share memory.
        shared = any(np.may_share_memory(raw, other.numpy()) for other in self.arrays.values())
        self.arrays[str(len(self.arrays))] = torch.from_numpy(raw.copy() if shared else raw)
        return len(self.arrays) - 1

    def _decode(self, node: Any, reads: bool = False) -> Any:
        """With `reads`, arrays come as they were given, and not as `Stored`."""
        if type(node) is not list:
            return node
        tag, *rest = node
        raw: Any
        if tag in _MAPPINGS:
            parts = [self._decode(part, reads) if type(part) is list else part for part in rest]
            return _MAPPINGS[tag](zip(parts[::2], parts[1::2], strict=True))
        if tag in _SEQUENCES:
            return _SEQUENCES[tag]([self._decode(part, reads) for part in rest])
        if tag == "numpy":
            dtype, shape, held = rest
            raw = bytearray.fromhex(held) if isinstance(held, str) else self.arrays[str(held)].numpy().copy()
            array = np.ndarray(shape or (), _plain_dtype(dtype), raw)
            return array[()] if shape is None else array
        if tag == "array":
            kind, dtype, device, attributes, narrow, shape, held = rest
            raw = np.frombuffer(bytearray.fromhex(held), np.uint8) if isinstance(held, str) else self.arrays[str(held)]
            values = torch.as_tensor(raw).view(_DTYPES[narrow]) if len(raw) else torch.empty(0, dtype=_DTYPES[narrow])
            meta = self._decode(attributes, reads=True)
            stored = Stored(values.view(shape), _DTYPES[dtype], torch.device(device), _ARRAYS[kind], meta)
            return stored.read() if reads else stored
        if tag == "enum":
            return _enum(*rest[:2])[rest[2]]
        return _RANGES[tag](*map(self._decode, rest)) if tag in _RANGES else _DECODERS[tag](*rest)


@functools.lru_cache(maxsize=64)
def _plain_dtype(name: str) -> np.dtype:
    dtype = np.dtype(name)
    if dtype.hasobject:  # its bytes would be taken for pointers
        raise ValueError("an array of objects")
    return dtype


_DECODERS: dict[str, Any] = {
    "torch.dtype": _DTYPES.__getitem__,
    "torch.device": torch.device,
    "numpy.dtype": _plain_dtype,
    "numpy.type": lambda name: _plain_dtype(name).type,
    "path": pathlib.Path,
    "bytes": bytes.fromhex,
    "complex": complex,
}


def _raw(tensor: Tensor) -> np.ndarray:
    return tensor.resolve_conj().reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def _enum(module: str, name: str) -> Any:
    """An Enum of a module that is already imported, or None. It imports and calls nothing."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, Enum) else None
