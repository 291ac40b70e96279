"""Data loaders."""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterator, Sized
from contextlib import ExitStack, closing
from typing import Any

import monai.data
import torch

from fastcore.data._augment.batch import Fuser, Step
from fastcore.data._budget import resolve_device
from fastcore.data._cache import CacheDataset
from fastcore.data._loading.epoch import Crew, Epoch
from fastcore.data._loading.prefetch import BackgroundGenerator
from fastcore.data._loading.ranks import data_rank, distributed_samplers, prepare_samplers, samplers_of
from fastcore.data._loading.transfer import SideStream, moved
from fastcore.data._loading.workers import Options, data_sources
from fastcore.data._resuming.adopt import adopt
from fastcore.data._resuming.lightning import lightning_is_fetching
from fastcore.data._resuming.object_graph import walk
from fastcore.data._resuming.order import order_sources
from fastcore.data._resuming.random_state import get_globals, set_globals

STATE_VERSION = 1

Device = torch.device | str | int | None


class _Batches:
    """An epoch's iterator. Dropping it ends the epoch's threads and workers."""

    def __init__(self, batches: Generator[Any, None, None], loader: Sized) -> None:
        self._batches, self._loader = batches, loader

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)

    def close(self) -> None:
        self._batches.close()


class _Loader(torch.utils.data.DataLoader[Any]):
    """Goes before one of torch's or MONAI's loaders among the bases, and replaces its iteration."""

    device: torch.device | None = None
    rank_seeds = True
    repeats = 1
    use_thread_workers = False

    _starts_on_iter = True  # else on the first batch; this decides when the seeds are drawn
    _crew: Crew | None = None
    _epoch: Epoch | None = None
    _loaded: dict[str, Any] | None = None
    _stream: SideStream | None = None

    def _depth(self) -> int | None:
        """How many batches may wait on a thread. None is no thread."""
        return None

    def _set_up(self, device: Device, fuse: bool, rank_seeds: bool) -> None:
        self.device, self.fuse, self.rank_seeds = resolve_device(device), fuse, rank_seeds
        self._misfits: dict[int, str] = {}
        self._cache_device()
        prepare_samplers(self, rank_seeds)

    def explain(self) -> list[Step]:
        """Each transform of the data set, whether it is fused, and why. It prints as one line each.

        What depends on the samples, such as keys of different sizes, shows once a pass without workers has met it.
        """
        return Fuser(self.dataset, self.fuse, self._misfits).explain()

    def _cache_device(self) -> torch.device | None:
        caches = (part for _, _, part in walk(self.dataset) if isinstance(part, CacheDataset))
        device = next(filter(None, (cache._accelerator() for cache in caches)), None)
        if device and self.num_workers and not self.use_thread_workers:
            raise ValueError(
                f"the data set's cache is on {device}, which worker processes cannot use; pass num_workers=0, or "
                "use ThreadDataLoader with use_thread_workers=True"
            )
        return device

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = self._batches()
        if self._loaded is None:
            self._epoch = None
        # A loaded state waits for the first batch, since frameworks make iterators that they never use.
        eager = self._starts_on_iter and self._loaded is None
        if eager:
            next(batches)
        return _Batches(batches if eager else self._deferred(batches), self)

    def _deferred(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        """A pass that is set up when its first batch is asked for."""
        length = self._length() if self._loaded and lightning_is_fetching() else None
        if length is None or self._loaded is None:
            next(batches)
            yield from batches
            return
        # Lightning has given the samplers its own epoch by now, and resuming puts the saved one back.
        told = [(s, s.epoch) for s in samplers_of(self) if hasattr(s, "set_epoch") and hasattr(s, "epoch")]
        unfinished = self._loaded["place"]["delivered"] < length
        with closing(batches):
            next(batches)
            if unfinished:  # else it stops short of the sampler's end, as Lightning does: that end may draw numbers
                yield from batches
        # Lightning asks for a batch beyond the saved epoch's last only if it has begun another.
        for sampler, epoch in told:
            sampler.set_epoch(epoch)
        yield from self

    def _length(self) -> int | None:
        try:
            return len(self)
        except TypeError:
            return None

    def _batches(self) -> Generator[Any, None, None]:
        """Yields None once the epoch is set up, and then the batches."""
        cache_device, depth = self._cache_device(), self._depth()
        gpu = next((d for d in (self.device, cache_device) if d and d.type == "cuda"), None)
        if gpu and self.device not in (None, gpu):
            gpu = None  # a copy off the cache's device goes through the consumer's stream
        if gpu != (self._stream and self._stream.device):
            self._stream = SideStream(gpu) if gpu else None
        stream, depth = self._stream, 1 if depth is None and gpu else depth
        self._crew = self._crew or Crew()
        if self.num_workers and not self.use_thread_workers:
            Fuser(self.dataset, self.fuse, self._misfits).prepare()
        rank = data_rank(self) if self.rank_seeds else 0
        options = Options(self.fuse, self._misfits, self.use_thread_workers, depth is not None, stream, rank)
        epoch = Epoch(self, options, self._loaded and self._loaded["place"])
        source: Iterator[Any] = epoch.open(self, self._crew)
        self._epoch, self._loaded = epoch, None
        with ExitStack() as ending:
            ending.callback(lambda: epoch.abandon() if self._epoch is epoch else None)
            ending.callback(epoch.end)
            yield None
            if stream:
                source = stream.produce(source, copying=self.device is not None)
            if depth is not None:
                source = BackgroundGenerator(source, depth)
                ending.callback(source.close)
            for batch, note, *event in source:
                if stream:
                    stream.hand_over(batch, *event)
                batch = moved(batch, self.device) if self.device else batch
                while epoch.repeat + 1 < self.repeats:
                    epoch.repeat += 1
                    yield batch
                epoch.commit(note)
                if self.repeats > 0:
                    yield batch
                del batch
            epoch.finished = True

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was delivered, however many more were prefetched.

        It loads under ``weights_only=True``. It raises ``RuntimeError`` if that place could not be resumed exactly.
        """
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        running = self._epoch is not None and not self._epoch.finished
        place, shared = self._epoch.place() if self._epoch and running else (None, get_globals())
        if self.persistent_workers and self._epoch and (self._epoch.iterable or not self.in_order):
            raise RuntimeError(
                "cannot resume exactly: persistent workers hold random state that is not tracked for an iterable data "
                "set or with in_order=False; pass persistent_workers=False"
            )
        crew = self._crew if self._crew and (running or self.persistent_workers) else Crew()
        return {
            "version": STATE_VERSION,
            "rank": data_rank(self),
            "layout": self._layout(),
            "globals": shared,
            "place": place,
            "data": None if running else data_sources(self.dataset, self.collate_fn).get(),
            "order": None if running else order_sources(self).get(),
            "workers": {"seeder": crew.seeder, "states": list(crew.states)},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass carry on from a saved place. It also restores the global random generators."""
        if state_dict.get("version") != STATE_VERSION:
            raise ValueError(
                f"this loader state has format version {state_dict.get('version')}, but this release of fastcore reads "
                f"version {STATE_VERSION}; it is from a later release, or from another kind of loader"
            )
        state, layout, rank = copy.deepcopy(state_dict), self._layout(), data_rank(self)
        foreign = state.get("rank", rank) != rank
        if foreign and not distributed_samplers(self):  # it keeps its own, and above rank 0 a share's shuffle has one
            del layout["generators in the sampler"]
        if state["place"] is None:  # between epochs, only the generators matter
            layout = {
                key: layout[key]
                for key in layout
                if "generators" in key or (key == "num_workers" and state["workers"]["states"])
            }
        for key, value in layout.items():
            if state["layout"][key] != value:
                raise ValueError(
                    f"cannot resume exactly: the state was saved with {key} = {state['layout'][key]}, "
                    f"but this loader has {value}"
                )
        if foreign:
            adopt(state, self, rank)
        if state["place"] is None:
            iterable = isinstance(self.dataset, torch.utils.data.IterableDataset)
            data_sources(self.dataset, self.collate_fn).set(state["data"], keepers=not iterable)
            order_sources(self).set(state["order"])
        set_globals(state["globals"])
        self._crew, self._epoch = Crew(**state["workers"]), None
        self._loaded = state if state["place"] else None

    def _layout(self) -> dict[str, Any]:
        sized = isinstance(self.dataset, Sized) and not isinstance(self.dataset, torch.utils.data.IterableDataset)
        return {
            "data set length": len(self.dataset) if sized else None,  # type: ignore[arg-type]
            "generators in the data set": len(data_sources(self.dataset, self.collate_fn)),
            "generators in the sampler": len(order_sources(self)),
            "thread workers": bool(self.use_thread_workers),
            **{name: getattr(self, name) for name in ("batch_size", "drop_last", "num_workers", "repeats")},
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_crew", "_epoch", "_stream")}


class DataLoader(_Loader, monai.data.DataLoader):
    """``monai.data.DataLoader``, with its arguments and, for the same seed, its batches. It can resume mid-epoch.

    Args:
        device: deliver the batches there. For a GPU they are prefetched on a thread and a stream of their own.
        fuse: run the random transforms of a :class:`CacheDataset` as one gather per batch. See :meth:`explain`.
        rank_seeds: in a process group, give each rank its own augmentation, even if all use one seed. With ``False``,
            every rank gets MONAI's batches for its seed.
    """

    def __init__(
        self,
        dataset: Any,
        num_workers: int = 0,
        *,
        device: Device = None,
        fuse: bool = True,
        rank_seeds: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, num_workers, **kwargs)
        self._set_up(device, fuse, rank_seeds)


class ThreadDataLoader(_Loader, monai.data.ThreadDataLoader):
    """``monai.data.ThreadDataLoader``, with its arguments and its batches, and all that :class:`DataLoader` adds.

    An exception in the data set is raised in the training loop, with its traceback, where MONAI's loader ends the
    epoch early. Worker threads each get their own copy of the transforms. ``buffer_timeout`` has no effect.
    """

    _starts_on_iter = False

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 1,
        buffer_timeout: float = 0.01,
        repeats: int = 1,
        use_thread_workers: bool = False,
        *,
        device: Device = None,
        fuse: bool = True,
        rank_seeds: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, buffer_size, buffer_timeout, repeats, use_thread_workers, **kwargs)
        self.use_thread_workers = use_thread_workers
        self._set_up(device, fuse, rank_seeds)

    def _depth(self) -> int | None:
        return self.buffer_size


class DataLoaderX(_Loader):
    """``torch.utils.data.DataLoader``, prefetched on a thread, with all that :class:`DataLoader` adds.

    Args:
        max_prefetch: how many batches may wait. Below 1 is no limit.
    """

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        max_prefetch: int = 1,
        device: Device = None,
        fuse: bool = True,
        rank_seeds: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(dataset, *args, **kwargs)
        self.max_prefetch = max_prefetch
        self._set_up(device, fuse, rank_seeds)

    def _depth(self) -> int | None:
        return self.max_prefetch
