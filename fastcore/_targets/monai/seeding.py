"""At the start of a loader's pass, warns of random draws that repeat. fastcore's own loaders would correct them."""

from __future__ import annotations

import pickle
import weakref
import zlib
from collections.abc import Hashable
from typing import Any

import torch
from monai.transforms import Randomizable
from torch.utils.data import DistributedSampler

from fastcore._compat.dataloader import samplers_of
from fastcore._compat.torch_patch_points import default_store
from fastcore._compat.transforms import Compose
from fastcore._distributed import in_group
from fastcore._targets.monai.batches import Fuser, sources
from fastcore._targets.monai.fusing.planning import flattened, plan_steps
from fastcore._targets.monai.loaders import fuses_batches
from fastcore._targets.subclasses import is_drop_in
from fastcore._targets.target import Observer, Reporter

SAME_ORDER = (
    "a DistributedSampler began several passes at the same epoch, so they had the same order. "
    "Call sampler.set_epoch(epoch) before each"
)
SAME_WORKERS = (
    "a loader's workers are not seeded, so MONAI's random transforms repeat their draws in each worker and epoch. "
    "Use monai.data.DataLoader, or pass worker_init_fn=monai.data.worker_init_fn"
)
SAME_RANKS = "two ranks have the same seed, so they draw the same augmentation. Add the rank to the seed"


class _StartPass(Observer):
    def start(self, reporter: Reporter) -> None:
        self._epochs: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._has_compared_ranks = False

    def intercept(self, reporter: Reporter, loader: Any, /) -> Any:
        if not is_drop_in(loader):
            self._look_at_samplers(reporter, loader)
            if transform := _first_random_transform(loader.dataset):
                self._look_at_seeds(reporter, loader, transform)
            if loader.num_workers and fuses_batches(reporter):
                Fuser(loader.dataset, True).prepare()  # once, and not in each worker and epoch
        return self.original(loader)

    def _look_at_samplers(self, reporter: Reporter, loader: Any) -> None:
        for sampler in samplers_of(loader):
            if isinstance(sampler, DistributedSampler) and sampler.shuffle and isinstance(sampler, Hashable):
                epoch, passes = self._epochs.get(sampler, (sampler.epoch, 0))
                self._epochs[sampler] = sampler.epoch, (passes := passes + 1 if epoch == sampler.epoch else 1)
                if passes > 2:  # a program may look at one batch before it trains
                    reporter.warn(SAME_ORDER)

    def _look_at_seeds(self, reporter: Reporter, loader: Any, transform: Randomizable) -> None:
        is_one_lasting_worker = loader.num_workers == 1 and loader.persistent_workers
        if loader.num_workers and loader.worker_init_fn is None and not is_one_lasting_worker:
            reporter.warn(SAME_WORKERS)
        if self._has_compared_ranks or not in_group():
            return
        self._has_compared_ranks = True
        if loader.num_workers and loader.worker_init_fn is not None:  # the workers' seeds are drawn from this
            state = (loader.generator or torch.default_generator).get_state().cpu().numpy().tobytes()
        else:
            state = pickle.dumps(transform.R)
        try:
            if default_store().add(f"fastcore/random-state/{zlib.crc32(state)}", 1) > 1:
                reporter.warn(SAME_RANKS)
        except RuntimeError:  # the rank that held the store has ended
            pass


def _first_random_transform(dataset: Any) -> Randomizable | None:
    composes = (getattr(source, "transform", None) for source in sources(dataset))
    steps = (s for c in composes if isinstance(c, Compose) for s in flattened(plan_steps(c.transforms)))
    return next((s.transform for s in steps if _is_random(s.transform)), None)


def _is_random(transform: Any) -> bool:
    return isinstance(transform, Randomizable) and not isinstance(transform, Compose)


_StartPass("torch.utils.data.dataloader:DataLoader.__iter__")
