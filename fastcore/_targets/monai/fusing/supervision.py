"""The pipeline under the patch. MONAI's code can run any stretch again: after an error in ours, or for a check."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from monai.transforms.compose import execute_compose

from fastcore._lazy.image import LazyImage
from fastcore._ops.errors import BackendError
from fastcore._targets.compare import compare, copied_for_check, copies
from fastcore._targets.difference import Difference
from fastcore._targets.monai.fusing.draws import Draws
from fastcore._targets.monai.fusing.overlapping_crops import CropWatcher
from fastcore._targets.monai.fusing.pipeline import Job, Pipeline
from fastcore._targets.monai.fusing.planning import PlannedStep, flattened, fusing_if
from fastcore._targets.monai.sample import Sample, materialize, samples_in
from fastcore._targets.target import Reporter, summary

# These have no rule, and are replaced as post-processing.
_REPORTED_APART = ("FillHoles", "RemoveSmallObjects")


class SupervisedPipeline(Pipeline):
    def __init__(self, reporter: Reporter, is_checked: bool) -> None:
        super().__init__({})
        self.reporter, self._is_checked, self._crops = reporter, is_checked, CropWatcher()

    def fuse(self, jobs: Sequence[Job], finish: Callable[[Iterator[Any]], Any]) -> Any:
        inputs = [_twin(job.data) for job in jobs]
        transforms = {id(step.transform): step.transform for job in jobs for step in flattened(job.steps)}.values()
        spare = copied_for_check(lambda: copies(materialize(_twin(inputs)))) if self._is_checked else None
        before = Draws(transforms)
        try:
            result = self.reporter.timed("ours", super().fuse, jobs, finish) if spare else super().fuse(jobs, finish)
        except BackendError:
            raise
        except Exception as error:
            reason = summary(error.__cause__ or error)
        else:
            if spare:
                after = Draws(transforms)
                with self.reporter.checking() as record:
                    ours = after.visible_state()
                    try:
                        expected = self.reporter.timed("stock", self._run_stock, jobs, spare.result(), before, finish)
                        record(_compare(materialize(_twin(result)), expected, ours, after.visible_state()))
                    finally:
                        after.restore()
            return result
        result = self._run_stock(jobs, materialize(inputs), before, finish)  # or it raises MONAI's own error
        self.reporter.note(f"MONAI's code ran, as fastcore's version raised {reason}")
        return result

    def _fuse_one(self, steps: Sequence[PlannedStep], data: Any, finish: Callable[[Any], Any]) -> Any:
        if not steps and not samples_in(data):
            return finish(data)
        return self.fuse([Job(steps, data, {})], lambda results: finish(*results))

    def _run_stock(self, jobs: Sequence[Job], inputs: list[Any], draws: Draws, finish: Callable[..., Any]) -> Any:
        draws.restore()
        with self.reporter.running_stock(), fusing_if(False):
            transforms = ([step.transform for step in job.steps] for job in jobs)
            return finish(iter(list(map(execute_compose, inputs, transforms))))

    def _run_job(self, job: Job) -> Any:
        result = super()._run_job(job)
        self._crops.forget_copied()
        return result

    def _run_rule(self, step: PlannedStep, item: Any) -> Any:
        result = super()._run_rule(step, item)
        if type(result) is list:
            self._crops.watch(step.transform, result)
        return result

    def _run_user_code(self, step: PlannedStep, data: Any) -> Any:
        if not (step.fallback_reason or (step.rule and step.rule.calls_user_code)):
            return super()._run_user_code(step, data)
        if step.fallback_reason and step.name.removesuffix("d") not in _REPORTED_APART:
            self._note_fallback(step, step.fallback_reason)
        with self._crops.warning_of_writes(self.reporter, step.name):
            return super()._run_user_code(step, data)

    def _note_fallback(self, step: PlannedStep, reason: str) -> None:
        self.reporter.note(f"{step.name} is not fused, as {reason}")


def _twin(data: Any) -> Any:
    """The data as it is now, to be computed in plain torch, whatever becomes of the original's samples."""
    if type(data) is list:
        return [_twin(item) for item in data]
    if type(data) is Sample:
        return Sample({key: _twin_of_value(v) for key, v in data.values.items()}, data.borrowed, data.backends)
    return data


def _twin_of_value(value: Any) -> Any:
    if type(value) is LazyImage:
        value = value.snapshot()
        value.backend = "reference"
    return value


def _compare(found: Any, expected: Any, found_state: list[Any], expected_state: list[Any]) -> Difference:
    """Of the results, and of what the user's next transform could read from the random ones."""
    difference = compare(found, expected)
    if name := next((entry[0] for entry in expected_state if entry not in found_state), None):
        difference.add(Difference(is_beyond_rounding=True, mismatch=f"{name} differs"))
    return difference
