"""Takes the items of a batch through the same steps, so that their stages run together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from monai.transforms import Randomizable

from fastcore._compat.transforms import Compose
from fastcore._lazy.executor import flush
from fastcore._lazy.image import LazyImage
from fastcore._lazy.stages import Pass
from fastcore._targets.monai.fusing.pipeline import Pipeline
from fastcore._targets.monai.fusing.planning import PlannedStep, flattened
from fastcore._targets.monai.sample import samples_in

_MAX_HELD = 256 << 20  # bytes of sources and stored passes, beyond which the items so far are computed at once


def run_items(
    pipeline: Pipeline, steps: Sequence[PlannedStep], items: Iterable[Any], may_interleave: bool, are_cached: bool
) -> list[Any]:
    """What `pipeline.run` returns for each item.

    Args:
        pipeline: Runs the steps.
        steps: The same for every item.
        items: Taken one at a time, so that taking one may load it.
        may_interleave: Whether taking an item runs none of the user's code. Then all the items can be brought up to the
            first transform that runs as written, and what that transform needs can be computed in one call.
        are_cached: Whether the items' arrays stay in memory anyway.
    """
    split = next((index for index, step in enumerate(steps) if _runs_code_as_written(step)), len(steps))
    if not (may_interleave and split < len(steps) and _draw_independently(steps[:split], steps[split:])):
        split = len(steps)
    results: list[Any] = []
    waiting: list[Any] = []
    held = 0
    for item in items:
        waiting.append(pipeline.run(steps[:split], item))
        held += _held_bytes(waiting[-1], are_cached, split < len(steps))
        if held > _MAX_HELD:
            done = _finish(pipeline, steps[split:], waiting)
            flush(_images(done))
            results, waiting, held = results + done, [], 0
    return results + _finish(pipeline, steps[split:], waiting)


def _finish(pipeline: Pipeline, steps: Sequence[PlannedStep], waiting: list[Any]) -> list[Any]:
    if not steps:
        return waiting
    if steps[0].fallback_reason:
        pipeline.compute_input(steps[0].transform, waiting)
    return [pipeline.run(steps, data) for data in waiting]


def _runs_code_as_written(step: PlannedStep) -> bool:
    return any(inner.fallback_reason for inner in flattened([step]))


def _draw_independently(before: Sequence[PlannedStep], after: Sequence[PlannedStep]) -> bool:
    """Whether `before` has random states of its own, so that running it early changes no draw."""
    own = {id(state) for step in before for state in _random_states(step.transform)}
    shared = [Randomizable.R, np.random.rand.__self__]  # type: ignore[attr-defined]
    shared += [state for step in after for state in _random_states(step.transform)]
    return own.isdisjoint(map(id, shared))


def _random_states(transform: Any) -> Iterator[Any]:
    if isinstance(transform, Randomizable):
        yield transform.R
        for part in transform.transforms if isinstance(transform, Compose) else ():
            yield from _random_states(part)
        for part in getattr(transform, "__dict__", {}).values():
            # A part that has never been seeded draws numbers that no run can repeat, or none at all.
            if isinstance(part, Randomizable) and "R" in vars(part):
                yield part.R


def _images(data: Any) -> list[LazyImage]:
    return [value for sample in samples_in(data) for value in sample.values.values() if type(value) is LazyImage]


def _held_bytes(data: Any, is_cached: bool, counts_results: bool) -> int:
    """The memory that an item's images take until the batch is written."""
    sizes = {}
    for image in _images(data):
        if counts_results:
            sizes[id(image)] = math.prod(image.shape) * image.dtype.itemsize
        source = image.source
        while isinstance(source, Pass):
            sizes[id(source)], source = math.prod(source.shape) * source.dtype.itemsize, source.source
        if not is_cached:
            sizes[id(source)] = source.nbytes
    return sum(sizes.values())
