"""Makes another rank's loader state this rank's own. Lightning and many scripts save only rank 0's."""

from __future__ import annotations

import warnings
from typing import Any

from torch.utils.data import DataLoader

from fastcore.data._loading.ranks import distributed_samplers
from fastcore.data._loading.workers import data_sources, diverge_data
from fastcore.data._resuming.order import order_sources
from fastcore.data._resuming.random_state import Sources, get_globals


def adopt(state: dict[str, Any], loader: DataLoader[Any], rank: int) -> None:
    """The place in the epoch stays. The random states must not, or every rank would draw the same from here on."""
    warnings.warn(
        f"this loader state was saved on rank {state['rank']}, so rank {rank} resumes at the same step but with other "
        "random draws than it would have had; to resume exactly, give each rank the state that it saved",
        stacklevel=3,
    )
    place = state["place"]
    order = place and place["order"]
    state["rank"], state["workers"]["states"] = rank, [None] * len(state["workers"]["states"])
    if order:
        order["digest"] = None
    if not loader.num_workers:  # workers get their rank's draws as they start
        holder, data = place or state, data_sources(loader.dataset, loader.collate_fn)
        data.set(holder["data"], keepers=False)
        diverge_data(loader.dataset, loader.collate_fn, rank)
        holder["data"] = _with_live_generators(data, holder["data"])
    if distributed_samplers(loader):  # the ranks divide one order, so they must all draw it alike
        return
    state["globals"], sources = get_globals(), order_sources(loader)
    state["layout"]["generators in the sampler"] = len(sources)
    if not place:
        state["order"] = _with_live_generators(sources, state["order"])
        return
    place["globals"] = {name: state["globals"][name] for name in place["globals"]}
    if order:
        order["sources"], order["globals"] = _with_live_generators(sources, order["sources"]), state["globals"]


def _with_live_generators(sources: Sources, saved: list[Any]) -> list[Any]:
    """The generators as they are now, and the other things, such as a sampler's epoch, as they were saved."""
    count = len(sources.generators())
    return sources.get()[:count] + saved[len(saved) - (len(sources) - count) :]
