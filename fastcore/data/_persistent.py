"""The disk cache."""

from __future__ import annotations

import copy
import os
import re
import threading
import time
import uuid
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.data import get_track_meta
from monai.data.utils import pickle_hashing
from monai.transforms.utils import reset_ops_id

from fastcore._compat.cache_hooks import PersistentDatasetHooks
from fastcore._compat.dataset_reading import APPLY_RANDOM, READ_ENTRY, first_random, reads_like
from fastcore._targets.monai.datasets.readers import DISK_CACHE
from fastcore._targets.monai.datasets.storage import Fresh, unpack
from fastcore._targets.monai.datasets.transforms import run_cached_transforms, run_random_transforms
from fastcore._targets.subclasses import with_stock_signature
from fastcore.data._caching.changes import Outline
from fastcore.data._caching.entry import VERSION, DamagedEntryError, Entry, UnstorableError
from fastcore.data._caching.fingerprint import fingerprint
from fastcore.data._caching.source_files import Sources, Stamper, file_status, seconds_until_settled
from fastcore.data._caching.verified import is_verified, mark_verified

_ENTRY_NAME = re.compile(rf"fastcore-[0-9a-f]{{32}}\.v{VERSION}\.safetensors")


@with_stock_signature
class PersistentDataset(PersistentDatasetHooks):
    """A drop-in for ``monai.data.PersistentDataset`` whose entries are checksummed and never unpickled.

    An item read from the cache equals one computed afresh, metadata included. An entry is rebuilt if it is damaged,
    or if the cached transforms or the files that its item names have changed. Reading an entry does not look into a
    large table that a transform holds, or at the files in a folder that an item names: after editing either in place,
    build a new data set.

    Args:
        data: the items, such as dictionaries of file names.
        transform: a ``Compose`` or a list of transforms. Those before the first random one are cached.
        cache_dir: the folder for the entries, which processes may share. ``None`` caches nothing.
        hash_func: gives the bytes that identify an item. By default, fastcore's own digest is used.
        pickle_module, pickle_protocol, track_meta, weights_only: accepted, with no effect.
        hash_transform: gives bytes that identify the cached transforms, which become part of each entry's name. It is
            needed only if a transform holds something that cannot be fingerprinted.
        reset_ops_id: clear the transforms' ids in ``applied_operations``, so that other instances can invert them.
        fuse: with ``False``, the transforms run as MONAI wrote them.

    Example:
        >>> import tempfile, torch
        >>> from monai.transforms import ScaleIntensityd
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     dataset = PersistentDataset([{"image": torch.tensor([[2.0, 4.0]])}], ScaleIntensityd("image"), folder)
        ...     computed, cached = dataset[0], dataset[0]
        >>> cached["image"].tolist()
        [[0.0, 1.0]]
    """

    _upstream = DISK_CACHE

    # Defaults, for a pickle that lacks these. The first read fills them in.
    fuse = True
    _outline: Outline | None = None
    _tables = ""  # the digest of their contents at the last look
    _own_changes = frozenset({"settings", "tables"})  # what has changed with every item that was computed
    _stamper: Stamper | None = None
    _opaque: Sequence[str] = ()

    def __init__(self, *args: Any, fuse: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fuse = fuse
        self._warned: set[str] = set()
        self._run = uuid.uuid4().hex
        # The transforms' digest at the last look, and the one that names the entries. They differ if a transform
        # changes its own attributes as it runs, such as a call counter, which must not rename the entries.
        self._seen = self._named = ""
        if self.cache_dir is not None:
            self._fingerprint_transforms()

    def set_data(self, data: Sequence[Any]) -> None:
        """Replace the items, and delete the cache folder's entries. Other files in it stay.

        Args:
            data: the new items.
        """
        self.data, self._outline, self._stamper = data, None, None
        for path in self.cache_dir.iterdir() if self.cache_dir is not None and self.cache_dir.is_dir() else ():
            if _ENTRY_NAME.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def _read_sample(self, index: int) -> Any:
        if not reads_like(self, PersistentDataset, [READ_ENTRY, APPLY_RANDOM]):
            return self._read_as_monai(index)
        return run_random_transforms(self, self._packed(self.data[index]))

    def _read_item(self, item: Any) -> Any:
        return unpack(self._packed(item))

    def _compute_item(self, item: Any) -> Any:
        sample = run_cached_transforms(self, item)
        if self.reset_ops_id:
            reset_ops_id(sample)
        return sample

    def _packed(self, item: Any, is_retry: bool = False) -> Any:
        """The result of the cached transforms, from the item's entry if that is valid. Its arrays map the file."""
        if self.cache_dir is None:
            return Fresh(self._load_item(copy.deepcopy(item)))
        self._look(reads_tables=False)
        if (path := self._path(item)) is None:
            return Fresh(self._load_item(copy.deepcopy(item)))
        sources = Sources.of(item, self.cache_dir)
        self._stamper = self._stamper or Stamper()
        stamp = self._stamper.stamp(sources, self._run if self._opaque and not self.transform_hash else None)
        try:
            if entry := _read(path, stamp):
                return entry.packed()
        except DamagedEntryError as error:
            warnings.warn(f"the cache entry {path} is damaged ({error}); rebuilding it", stacklevel=2)

        time.sleep(max(map(seconds_until_settled, sources.files), default=0.0))
        named = self._named
        self._look(reads_tables=True)
        if self._named != named and not is_retry:
            return self._packed(item, is_retry=True)
        sample = self._load_item(copy.deepcopy(item))
        self._look(reads_tables=True, has_computed=True)
        try:
            entry = Entry.of(sample)
        except UnstorableError as error:
            self._warn("type", f"a sample holds a {error}, which cannot be stored without pickle, so it is not cached")
            return Fresh(sample)
        # Else something changed while the item was being computed.
        if self._path(item) == path and Sources.of(item, self.cache_dir).files == sources.files:
            self._write(entry, path, stamp)
        return entry.packed()

    def _path(self, item: Any) -> Path | None:
        """Where the item's entry lies, for the transforms as they were at the last look."""
        item_key, opaque = fingerprint(item) if self.hash_func is pickle_hashing else (self.hash_func(item), [])
        if opaque:
            self._warn("item", f"a data item holds a {opaque[0]}, which cannot be fingerprinted, so it is not cached")
            return None
        name = fingerprint([self._named, item_key, self.transform_hash, self.reset_ops_id, get_track_meta()])[0]
        return self.cache_dir and self.cache_dir / f"fastcore-{name}.v{VERSION}.safetensors"

    def _write(self, entry: Entry, path: Path, stamp: str) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            entry.write(path, stamp)
        except OSError as error:
            self._warn("write", f"cannot write to the cache in {path.parent} ({error}); such items load on each use")

    def _cached_transforms(self) -> list[Any]:
        """All that decides what an entry holds, apart from its item. Changing this list renames every entry."""
        compose = self.transform
        options = [getattr(compose, name) for name in ("map_items", "unpack_items", "lazy", "overrides")]
        return [type(compose), options, list(compose.transforms[: first_random(compose)]), self._item_loader()]

    def _look(self, reads_tables: bool, has_computed: bool = False) -> None:
        """Take the transforms' fingerprint again if they have changed since the last look."""
        previous = self._outline
        outline = Outline(self._cached_transforms(), previous)
        changes = set() if previous and outline.parts == previous.parts else {"settings"}
        tables = outline.read_tables() if reads_tables or changes else self._tables
        changes |= {"tables"} if tables != self._tables else set()
        if has_computed:
            self._own_changes &= changes
        # On another thread, the training loop may have made the change, unless the transforms always make it.
        if changes:
            is_alone = threading.current_thread() is threading.main_thread()
            self._fingerprint_transforms(has_computed and (is_alone or changes <= self._own_changes))
            self._outline, self._tables = outline, tables  # last, so that no other thread goes on with the old digest
        elif previous:
            previous.plain = outline.plain

    def _fingerprint_transforms(self, is_own_change: bool = False) -> None:
        digest, self._opaque = fingerprint(self._cached_transforms())
        if digest != self._seen and not is_own_change:
            self._named = digest
        self._seen = digest
        if self._opaque and not self.transform_hash:
            self._warn(
                "transform",
                f"a cached transform holds a {self._opaque[0]}, which cannot be fingerprinted, so entries are reused "
                "only within this run. To keep them, pass a hash_transform that changes whenever the transforms do",
            )

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=3)


def _read(path: Path, stamp: str) -> Entry | None:
    """The checksum reads the whole file, so it is skipped for a file that is unchanged since it passed."""
    try:
        status = file_status(str(path), os.stat(path))
    except OSError:
        return None
    verified, settled = is_verified(status), not seconds_until_settled(status)
    entry = Entry.read(path, stamp, verified)
    if entry and settled:
        mark_verified(status)
    return entry
