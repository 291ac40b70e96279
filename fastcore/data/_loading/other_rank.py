"""Adapts a loader state that another rank saved. Lightning and many scripts save only rank 0's."""

from __future__ import annotations

import warnings
from typing import Any

from fastcore._compat.datasets import TorchDataLoader
from fastcore.data._loading.fetcher import reseed_data_for_rank
from fastcore.data._loading.ranks import distributed_samplers
from fastcore.data._resuming.order import sampler_state_holders
from fastcore.data._resuming.random_state import StateHolders, get_global_states


def adapt_to_rank(state: dict[str, Any], loader: TorchDataLoader[Any], rank: int) -> None:
    """Keep the place in the epoch, and replace the random states, or every rank would draw the same from here on."""
    warnings.warn(
        f"this loader state was saved on rank {state['rank']}, so rank {rank} resumes at the same step but with other "
        "random draws than it would have had; to resume exactly, give each rank the state that it saved",
        stacklevel=3,
    )
    place = state["place"]
    order = place and place["order"]
    state["rank"], state["workers"]["states"] = rank, [None] * len(state["workers"]["states"])
    if place:
        place |= {"globals": {}, "replay": None, "worker_replay": None}
    if order:
        order["digest"] = None
    if not loader.num_workers:  # workers get their rank's draws as they start
        saved, holders = place or state, StateHolders.of_data(loader.dataset, loader.collate_fn)
        holders.set_states(saved["data"], generators_only=True)
        reseed_data_for_rank(loader.dataset, loader.collate_fn, rank)
        saved["data"] = _with_live_generators(holders, saved["data"])
    if distributed_samplers(loader):  # the ranks divide one order, so they must all draw it alike
        return
    state["globals"], holders = get_global_states(), sampler_state_holders(loader)
    state["layout"]["generators in the sampler"] = len(holders)
    if not place:
        state["order"] = _with_live_generators(holders, state["order"])
    elif order:
        order["sources"], order["globals"] = _with_live_generators(holders, order["sources"]), state["globals"]


def _with_live_generators(holders: StateHolders, saved: list[Any]) -> list[Any]:
    """The generators as they are now, and the other states, such as a sampler's epoch, as they were saved."""
    return holders.get_states()[: len(holders.generators())] + saved[len(saved) - len(holders.stateful) :]
