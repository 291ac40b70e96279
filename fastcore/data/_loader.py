"""Data loaders."""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterator, Sized
from contextlib import ExitStack, closing
from typing import Any

import torch

from fastcore._compat import datasets as stock
from fastcore._compat.dataloader import samplers_of
from fastcore._compat.lightning_fetcher import lightning_is_fetching
from fastcore._lazy.explain import Step
from fastcore._targets.monai.batches import Fuser
from fastcore.data._budget import resolve_device
from fastcore.data._cache import CacheDataset
from fastcore.data._loading.epoch import Epoch
from fastcore.data._loading.fetcher import Options
from fastcore.data._loading.other_rank import adapt_to_rank
from fastcore.data._loading.prefetch import BatchPrefetcher
from fastcore.data._loading.ranks import data_rank, distributed_samplers, prepare_samplers
from fastcore.data._loading.transfer import SideStream, to_device
from fastcore.data._loading.workers import WorkerPool
from fastcore.data._resuming.object_graph import Edge, walk
from fastcore.data._resuming.order import sampler_state_holders
from fastcore.data._resuming.random_state import StateHolders, get_global_states, set_global_states

STATE_VERSION = 2
_READABLE_VERSIONS = (1, 2)

Device = torch.device | str | int | None


class _EpochIterator:
    """An epoch's iterator. Dropping it ends the epoch's threads and workers."""

    def __init__(self, batches: Generator[Any, None, None], loader: Sized) -> None:
        self._batches, self._loader = batches, loader

    def __iter__(self) -> _EpochIterator:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)

    def close(self) -> None:
        self._batches.close()


class _Loader(stock.TorchDataLoader[Any]):
    """The iteration and the saved state of all three loaders. It precedes the stock loader among their bases."""

    device: torch.device | None = None
    rank_seeds = True
    repeats = 1
    use_thread_workers = False

    _starts_on_iter = True  # else on the first batch; this decides when the seeds are drawn
    _pool: WorkerPool | None = None
    _epoch: Epoch | None = None  # the pass that started or delivered last
    _loaded: dict[str, Any] | None = None  # a state from the middle of an epoch, until a pass resumes it
    _stream: SideStream | None = None

    def _prefetch_depth(self) -> int | None:
        """How many batches may wait on a prefetch thread. None means that there is no thread."""
        return None

    def _set_up(self, device: Device, fuse: bool, rank_seeds: bool) -> None:
        self.device, self.fuse, self.rank_seeds = resolve_device(device), fuse, rank_seeds
        self._cache_device(list(walk(self.dataset)))
        prepare_samplers(self, rank_seeds)

    def explain(self) -> list[Step]:
        """Say which of the data set's transforms are fused, and why the others are not.

        A reason that depends on the samples, such as keys of different sizes, shows once a pass has met it.

        Returns:
            One step per transform, with its ``name``, ``fused``, ``reason`` and ``cached``. It prints as a table.
        """
        return Fuser(self.dataset, self.fuse).explain()

    def _cache_device(self, edges: list[Edge]) -> torch.device | None:
        """The device of a cache in the data set, unless that is the host."""
        caches = (part for _, _, part in edges if isinstance(part, CacheDataset))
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
        return _EpochIterator(batches if eager else self._start_lazily(batches), self)

    def _start_lazily(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        """A pass that is set up when its first batch is asked for."""
        length = self._length() if self._loaded and lightning_is_fetching() else None
        if length is None or self._loaded is None:
            next(batches)
            yield from batches
            return
        # Lightning has given the samplers its own epoch by now, and resuming puts the saved one back.
        new_epochs = [(s, s.epoch) for s in samplers_of(self) if hasattr(s, "set_epoch") and hasattr(s, "epoch")]
        unfinished = self._loaded["place"]["delivered"] < length
        with closing(batches):
            next(batches)
            if unfinished:  # else the sampler is not run to its end, which may draw numbers: Lightning never does
                yield from batches
        # Lightning asks for a batch beyond the saved epoch's last only if it has begun another.
        for sampler, epoch in new_epochs:
            sampler.set_epoch(epoch)
        yield from self

    def _length(self) -> int | None:
        try:
            return len(self)
        except TypeError:
            return None

    def _batches(self) -> Generator[Any, None, None]:
        """Yields None once the epoch is set up, and then the batches."""
        edges = list(walk(self.dataset, self.collate_fn))
        options = self._options(self._cache_device(edges))
        stream, depth = options.stream, self._prefetch_depth()
        depth = 1 if depth is None and stream else depth
        if self.num_workers and not self.use_thread_workers:
            Fuser(self.dataset, self.fuse).prepare()
        holders = StateHolders.of_data(self.dataset, self.collate_fn, edges)
        epoch = Epoch(self, options, holders, self._pool or WorkerPool(), self._loaded and self._loaded["place"])
        source: Iterator[Any] = epoch.open(self)
        self._epoch, self._pool, self._loaded = epoch, epoch.pool, None
        with ExitStack() as ending:
            ending.callback(epoch.end)
            yield None
            if stream:
                source = stream.produce(source, copy_to_gpu=self.device is not None)
            if depth is not None:
                source = BatchPrefetcher(source, depth, options.gpu, epoch.prepare_draws)
                ending.callback(source.finish)
            for batch, worker_state, *event in source:
                if stream:
                    stream.wait_for(batch, *event)
                batch = to_device(batch, self.device) if self.device else batch
                while epoch.repeat + 1 < self.repeats:
                    epoch.repeat += 1
                    self._epoch = epoch
                    yield batch
                epoch.mark_delivered(worker_state)
                if worker_state and any(worker_state.fallbacks):
                    Fuser(self.dataset, self.fuse).add_fallbacks(worker_state.fallbacks)
                self._epoch = epoch  # another pass, such as a preview, may have run meanwhile
                if self.repeats > 0:
                    yield batch
                del batch
            epoch.finished, self._epoch = True, epoch

    def _options(self, cache_device: torch.device | None) -> Options:
        gpu = next((d for d in (self.device, cache_device) if d and d.type == "cuda"), None)
        # A copy from the cache's GPU to another device goes through the training loop's stream.
        stream_device = gpu if self.device in (None, gpu) else None
        if stream_device != (self._stream and self._stream.device):
            self._stream = SideStream(stream_device) if stream_device else None
        rank = data_rank(self) if self.rank_seeds else 0
        return Options(self.fuse, self.use_thread_workers, gpu, self._stream, rank)

    def state_dict(self) -> dict[str, Any]:
        """Record the place after the last batch that was delivered, however many more were prefetched.

        Returns:
            The state for :meth:`load_state_dict`. It loads under ``weights_only=True``.

        Raises:
            RuntimeError: if that place could not be resumed exactly.
        """
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        running = self._epoch if self._epoch and not self._epoch.finished else None
        place, global_states = running.place() if running else (None, get_global_states())
        if self.persistent_workers and self._epoch and (self._epoch.iterable or not self.in_order):
            raise RuntimeError(
                "cannot resume exactly: persistent workers hold random state that is not tracked for an iterable data "
                "set or with in_order=False; pass persistent_workers=False"
            )
        pool = running.pool if running else self._pool if self._pool and self.persistent_workers else WorkerPool()
        return {
            "version": STATE_VERSION,
            "rank": data_rank(self),
            "layout": self._layout(),
            "globals": global_states,
            "place": place,
            "data": None if running else StateHolders.of_data(self.dataset, self.collate_fn).get_states(),
            "order": None if running else sampler_state_holders(self).get_states(),
            "workers": {"seeder": pool.seed_state, "states": list(pool.states)},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass carry on from a saved place. This also restores the global random generators.

        Args:
            state_dict: the result of :meth:`state_dict`, from a loader that was built in the same way.

        Raises:
            ValueError: if the state does not fit this loader.
        """
        if state_dict.get("version") not in _READABLE_VERSIONS:
            raise ValueError(
                f"this loader state has format version {state_dict.get('version')}, but this release of fastcore reads "
                f"versions 1 to {STATE_VERSION}; it is from a later release, or from another kind of loader"
            )
        state, layout, rank = copy.deepcopy(state_dict), self._layout(), data_rank(self)
        other_rank = state.get("rank", rank) != rank
        if other_rank and not distributed_samplers(self):
            # The sampler keeps its own generators, of which a shuffled shard has one more above rank 0.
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
        if other_rank:
            adapt_to_rank(state, self, rank)
        if state["place"] is None:
            iterable = isinstance(self.dataset, stock.IterableDataset)
            StateHolders.of_data(self.dataset, self.collate_fn).set_states(state["data"], generators_only=iterable)
            sampler_state_holders(self).set_states(state["order"])
        set_global_states(state["globals"])
        self._pool, self._epoch = WorkerPool(state["workers"]["seeder"], state["workers"]["states"]), None
        self._loaded = state if state["place"] else None

    def _layout(self) -> dict[str, Any]:
        """What must be equal in the loader that saves a state and the one that loads it."""
        sized = isinstance(self.dataset, Sized) and not isinstance(self.dataset, stock.IterableDataset)
        return {
            "data set length": len(self.dataset) if sized else None,  # type: ignore[arg-type]
            "generators in the data set": len(StateHolders.of_data(self.dataset, self.collate_fn)),
            "generators in the sampler": len(sampler_state_holders(self)),
            "thread workers": bool(self.use_thread_workers),
            **{name: getattr(self, name) for name in ("batch_size", "drop_last", "num_workers", "repeats")},
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_pool", "_epoch", "_stream")}


class DataLoader(_Loader, stock.MonaiDataLoader):
    """A drop-in for ``monai.data.DataLoader``, with its batches for the same seed. It can resume mid-epoch.

    Args:
        dataset: the data set to load from.
        num_workers: the number of worker processes. With 0, batches are made in this process.
        device: deliver the batches there. For a GPU they are prefetched on a thread and a CUDA stream of their own.
        fuse: run the random transforms fused, for a whole batch at once. :meth:`explain` says which are.
        rank_seeds: in a process group, give each rank its own augmentation, even if all use one seed. With ``False``,
            every rank gets the stock loader's batches for its seed.
        **kwargs: the other arguments of ``torch.utils.data.DataLoader``, such as ``batch_size`` and ``shuffle``.

    Example:
        >>> loader = DataLoader(range(6), batch_size=2)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = DataLoader(range(6), batch_size=2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed)
        [tensor([2, 3]), tensor([4, 5])]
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


class ThreadDataLoader(_Loader, stock.ThreadDataLoader):
    """A drop-in for ``monai.data.ThreadDataLoader``, which prefetches on a thread. It can resume mid-epoch.

    An exception in the data set is raised in the training loop, with its traceback. MONAI's loader would end the
    epoch early instead.

    Args:
        dataset: the data set to load from.
        buffer_size: how many finished batches may wait. Below 1 is no limit.
        buffer_timeout: accepted, with no effect.
        repeats: how many times in a row each batch is delivered.
        use_thread_workers: make the workers threads, each with its own copy of the transforms, and not processes.
        device: deliver the batches there. For a GPU they are prefetched on a thread and a CUDA stream of their own.
        fuse: run the random transforms fused, for a whole batch at once. :meth:`explain` says which are.
        rank_seeds: in a process group, give each rank its own augmentation, even if all use one seed. With ``False``,
            every rank gets the stock loader's batches for its seed.
        **kwargs: the other arguments of ``torch.utils.data.DataLoader``, such as ``batch_size`` and ``num_workers``.

    Example:
        >>> cases = [{"image": torch.zeros(1, 8, 8)} for _ in range(3)]
        >>> [tuple(batch["image"].shape) for batch in ThreadDataLoader(cases, batch_size=2)]
        [(2, 1, 8, 8), (1, 1, 8, 8)]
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

    def _prefetch_depth(self) -> int | None:
        return self.buffer_size


class DataLoaderX(_Loader):
    """A drop-in for ``torch.utils.data.DataLoader`` that prefetches on a thread. It can resume mid-epoch.

    Args:
        dataset: the data set to load from.
        *args, **kwargs: the other arguments of ``torch.utils.data.DataLoader``.
        max_prefetch: how many finished batches may wait. Below 1 is no limit.
        device: deliver the batches there. For a GPU they are prefetched on a thread and a CUDA stream of their own.
        fuse: run the random transforms fused, for a whole batch at once. :meth:`explain` says which are.
        rank_seeds: in a process group, give each rank its own augmentation, even if all use one seed. With ``False``,
            every rank gets the stock loader's batches for its seed.

    Example:
        >>> list(DataLoaderX(range(4), batch_size=2, max_prefetch=3))
        [tensor([0, 1]), tensor([2, 3])]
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

    def _prefetch_depth(self) -> int | None:
        return self.max_prefetch
