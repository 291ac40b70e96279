"""The disk cache."""

from __future__ import annotations

import copy
import functools
import re
import time
import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import monai.data
from monai.data.utils import pickle_hashing

from fastcore.data._caching.entry import VERSION, Damaged, Entry, Unstorable
from fastcore.data._caching.fingerprint import fingerprint
from fastcore.data._caching.source_files import Stamp, stamps, unsettled
from fastcore.data._storage import Fresh, unpack
from fastcore.data._tail import first_random, run_tail

_OURS = re.compile(rf"fastcore-[0-9a-f]{{32}}\.v{VERSION}\.safetensors")


class PersistentDataset(monai.data.PersistentDataset):
    """``monai.data.PersistentDataset``, with its arguments, and entries that are checked and never unpickled.

    A hit equals a miss, metadata included. An entry is rebuilt if it is damaged, or if its transforms or the files
    that its item names have changed. ``pickle_module``, ``pickle_protocol``, ``track_meta`` and ``weights_only``
    have no effect.
    """

    @functools.wraps(monai.data.PersistentDataset.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._warned: set[str] = set()
        self._verified: dict[str, list[Stamp]] = {}
        self._run = uuid.uuid4().hex
        # The transforms as they were last seen, and as the entries know them. Some keep notes as they run.
        self._seen = self._named = ""
        if self.cache_dir is not None:
            self._name_transforms()

    def set_data(self, data: Sequence[Any]) -> None:
        """Replace the data, and delete the folder's entries. Other files stay."""
        self.data = data
        for path in self.cache_dir.iterdir() if self.cache_dir is not None and self.cache_dir.is_dir() else ():
            if _OURS.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def _transform(self, index: int) -> Any:
        overridden = (
            getattr(type(self), n) is not getattr(PersistentDataset, n) for n in ("_cachecheck", "_post_transform")
        )
        return (
            super()._transform(index) if any(overridden) else run_tail(self.transform, self._packed(self.data[index]))
        )

    def _cachecheck(self, item_transformed: Any) -> Any:
        return unpack(self._packed(item_transformed))

    def _packed(self, item: Any) -> Any:
        if self.cache_dir is None:
            return Fresh(self._pre_transform(copy.deepcopy(item)))
        transforms, trusted = self._name_transforms()
        own, opaque = fingerprint(item) if self.hash_func is pickle_hashing else (self.hash_func(item), [])
        if opaque:
            self._warn("item", f"a data item holds a {opaque[0]}, which cannot be fingerprinted, so it is not cached")
            return Fresh(self._pre_transform(copy.deepcopy(item)))
        name = fingerprint([transforms, own, self.transform_hash, self.reset_ops_id, monai.data.get_track_meta()])[0]
        path = self.cache_dir / f"fastcore-{name}.v{VERSION}.safetensors"
        sources = stamps(item, self.cache_dir)
        stamp = fingerprint([sources, None if trusted else self._run])[0]
        try:
            if entry := self._read(path, stamp):
                return entry.packed()
        except Damaged as error:
            warnings.warn(f"the cache entry {path} is damaged ({error}); rebuilding it", stacklevel=2)

        time.sleep(unsettled(sources))
        sample = self._pre_transform(copy.deepcopy(item))
        self._seen = self._fingerprint()[0]
        try:
            entry = Entry.of(sample)
        except Unstorable as error:
            self._warn("type", f"a sample holds a {error}, which cannot be stored without pickle, so it is not cached")
            return Fresh(sample)
        if stamps(item, self.cache_dir) == sources:
            self._write(entry, path, stamp)
        return entry.packed()

    def _read(self, path: Path, stamp: str) -> Entry | None:
        """A checksum takes as long as the read, so it is skipped for a file that is unchanged since it passed."""
        found = stamps(path, path.parent)
        settled = not unsettled(found)
        entry = Entry.read(path, stamp, verified=self._verified.get(path.name) == found)
        if entry and settled:
            self._verified[path.name] = found
        return entry

    def _write(self, entry: Entry, path: Path, stamp: str) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            entry.write(path, stamp)
        except OSError as error:
            self._warn("write", f"cannot write to the cache in {path.parent} ({error}); such items load on each use")

    def _fingerprint(self) -> tuple[str, list[str]]:
        compose = self.transform
        options = [getattr(compose, name) for name in ("map_items", "unpack_items", "lazy", "overrides")]
        cached = list(compose.transforms[: first_random(compose)])
        return fingerprint([type(compose), options, cached, type(self)._pre_transform])

    def _name_transforms(self) -> tuple[str, bool]:
        """The cached transforms' digest, and whether it covers all of them."""
        digest, opaque = self._fingerprint()
        if digest != self._seen:
            self._seen = self._named = digest
        trusted = not opaque or bool(self.transform_hash)
        if not trusted:
            self._warn(
                "transform",
                f"a cached transform holds a {opaque[0]}, which cannot be fingerprinted, so entries are reused only "
                "within this run. To keep them, pass a hash_transform that changes whenever the transforms do",
            )
        return self._named, trusted

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=3)
