"""MONAI's `Compose`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from monai import transforms as post
from monai.transforms import Randomizable
from monai.transforms.compose import execute_compose

from fastcore._compat.transforms import Compose, stock_class
from fastcore._lazy.backends import missing_backend
from fastcore._targets.compare import compare, copied_for_check, copies
from fastcore._targets.monai.fusing.calls import call_fused, fallbacks_of
from fastcore._targets.monai.fusing.pipeline import WRITES_IN_PLACE
from fastcore._targets.monai.fusing.planning import PlannedStep, flattened, plan_steps, unsupported_compose_options
from fastcore._targets.monai.overlapping_crops import check_crops_are_not_overwritten, makes_several_crops
from fastcore._targets.monai.rules import RULES
from fastcore._targets.subclasses import is_drop_in
from fastcore._targets.target import Reporter, Target, Unsupported
from fastcore.data._caching.packed_list import Packed
from fastcore.data._storage import unpack

# These have no rule, and are replaced as post-processing.
_REPORTED_APART = (
    *(post.FillHoles, post.KeepLargestConnectedComponent, post.RemoveSmallObjects),
    *(post.FillHolesd, post.KeepLargestConnectedComponentd, post.RemoveSmallObjectsd),
)


class _ComposeCall(Target):
    part = "transforms"
    is_repeatable = False  # the transforms have drawn numbers, and may have written files

    def __init__(self) -> None:
        super().__init__("monai.transforms.compose:Compose.__call__")

    def intercept(
        self,
        reporter: Reporter,
        compose: Any,
        /,
        input_: Any,
        start: Any = 0,
        end: Any = None,
        threading: bool = False,
        lazy: Any = None,
    ) -> Any:
        return reporter.replace(compose, input_, start, end, threading, lazy)

    def stock(self, compose: Any, /, input_: Any, *args: Any, **kwargs: Any) -> Any:
        """A call's item may be `Packed`, from the patch of `CacheDataset`. Only `run` reads that where it lies."""
        return self.original(compose, _unpacked(input_), *args, **kwargs)

    def name(self, compose: Any, item: Any, start: Any, end: Any, /, *_: Any) -> str | None:
        stop = len(compose.transforms) if end is None else end
        is_range = isinstance(start, int) and isinstance(stop, int) and 0 <= start < stop <= len(compose.transforms)
        if not is_range or is_drop_in(compose):
            return None
        return pipeline_name("Compose", compose.transforms[start:end])

    def run(
        self, reporter: Reporter, compose: Any, item: Any, start: int, end: Any, threading: bool, lazy: Any, /
    ) -> Any:
        self._check_supported(reporter, compose, start, end, lazy)
        try:
            is_packed = type(item) is Packed
            return call_fused(compose, item.sample if is_packed else item, start, end, threading, is_packed)
        finally:
            note_unfused(reporter, compose, start, end)

    def run_checked(
        self, reporter: Reporter, compose: Any, item: Any, start: int, end: Any, threading: bool, lazy: Any, /
    ) -> Any:
        """Each run of fused transforms is checked apart, so that no other, which may have side effects, runs twice."""
        self._check_supported(reporter, compose, start, end, lazy)
        item = _unpacked(item)
        for is_fused, group in itertools.groupby(plan_steps(compose.transforms[start:end], start), is_wholly_fused):
            positions = [step.position[0] for step in group]
            first, stop = positions[0], positions[-1] + 1
            if is_fused:
                item = self._run_fused_checked(reporter, compose, item, first, stop, threading)
            else:
                item = call_fused(compose, item, first, stop, threading)
        note_unfused(reporter, compose, start, end)
        return item

    def _run_fused_checked(
        self, reporter: Reporter, compose: Any, item: Any, start: int, end: int, threading: bool
    ) -> Any:
        spare = copied_for_check(lambda: (copies(item), with_own_random_states(compose.transforms[start:end])))
        shared_state = Randomizable.R.get_state()
        result = call_fused(compose, item, start, end, threading)
        with reporter.checking() as record, shared_generator_at(shared_state):
            spare_item, spare_transforms = spare.result()
            record(compare(result, execute_compose(spare_item, spare_transforms, threading=threading)))
        return result

    def _check_supported(
        self, reporter: Reporter, compose: Any, start: int, end: int | None, lazy: bool | None
    ) -> None:
        if reason := unsupported_compose_options(compose, compose.lazy if lazy is None else lazy) or missing_backend():
            raise Unsupported(reason)
        transforms = compose.transforms[start:end]
        check_crops_are_not_overwritten(reporter, transforms)
        if not any(stock_class(each) in RULES or isinstance(each, Compose) for each in transforms):
            raise Unsupported("none of its transforms has a rule")


def _unpacked(item: Any) -> Any:
    return unpack(item.sample) if type(item) is Packed else item


def pipeline_name(kind: str, transforms: Sequence[Any]) -> str:
    """Such as "Compose(LoadImaged ... Spacingd)"."""
    ends = (transforms[0], transforms[-1]) if len(transforms) > 1 else transforms
    names = [getattr(transform, "__name__", type(transform).__name__) for transform in ends]
    return f"{kind}({(' ... ' if len(transforms) > 2 else ', ').join(names)})"


def note_unfused(reporter: Reporter, compose: Any, start: int, end: int | None) -> None:
    """Note the transforms that run as written. Planning again takes time, so it is done ever less often."""
    if reporter.calls & (reporter.calls - 1):
        return
    met, has_crops = fallbacks_of(compose), False
    for step in flattened(plan_steps(compose.transforms[start:end], start)):
        reason = step.fallback_reason or met.get((step.position, step.name))
        if reason and type(step.transform) not in _REPORTED_APART:
            reporter.note(f"{step.name} is not fused, as {reason}")
        if has_crops and met.get((step.position, step.name)) == WRITES_IN_PLACE:
            reporter.warn(
                f"{step.name} writes in place after a crop with several samples. Each crop now has its own memory, "
                "where MONAI would apply it to an overlap several times. --no-transforms does as MONAI"
            )
        has_crops = has_crops or makes_several_crops(step.transform)


def is_wholly_fused(step: PlannedStep) -> bool:
    return not any(inner.fallback_reason for inner in flattened([step]))


def with_own_random_states(transforms: Sequence[Any]) -> list[Any]:
    """The transforms, with copies of the random ones. `Invertd` knows the transforms that it undoes by their ids."""
    kept = {id(step.transform): step.transform for step in flattened(plan_steps(transforms))}
    return copy.deepcopy(list(transforms), {key: t for key, t in kept.items() if not isinstance(t, Randomizable)})


@contextmanager
def shared_generator_at(state: Any) -> Iterator[None]:
    """Within the block, the generator of all transforms that were never seeded has an earlier state."""
    now = Randomizable.R.get_state()
    Randomizable.R.set_state(state)
    try:
        yield
    finally:
        Randomizable.R.set_state(now)


_ComposeCall()
