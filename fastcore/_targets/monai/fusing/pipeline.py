"""Takes samples through the steps of a Compose, in MONAI's order, and puts off only the work on their voxels.

A *stretch* is a run of steps with none of the user's code in it. Before that code runs, the images are computed, since
it may write into the arrays that they read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.transforms import Pad, Padd, apply_transform
from monai.transforms.lazy.functional import apply_pending_transforms
from monai.utils import TraceKeys
from torch import Tensor

from fastcore._compat import releases
from fastcore._compat.transforms import Compose, OneOf, RandomOrder, SomeOf, stock_class
from fastcore._lazy.backends import Backends
from fastcore._lazy.compact import CompactArray
from fastcore._lazy.image import LazyImage
from fastcore._ops.errors import BackendError
from fastcore._targets.monai.fusing.planning import PlannedStep, unsupported_options
from fastcore._targets.monai.metadata import Metadata
from fastcore._targets.monai.rules import Images, Rule, UnsupportedSample
from fastcore._targets.monai.rules.decoding import expecting
from fastcore._targets.monai.rules.reading import files_of
from fastcore._targets.monai.sample import ARRAY, Sample, materialize, materialize_keys, samples_in, settle
from fastcore._targets.target import DROP_IN
from fastcore._tree import unchanged

# Why a sample did not fit a rule, by the step's position and name.
Fallbacks = dict[tuple[tuple[int, ...], str], str]


class Job(NamedTuple):
    """Data, and the steps that it has yet to take."""

    steps: Sequence[PlannedStep]
    data: Any
    fallbacks: Fallbacks  # of the steps' Compose


class Pipeline:
    """Serves one call or batch.

    Data is what MONAI would pass between transforms, except that a `Sample` may stand for a dict or an array.
    """

    reporter = DROP_IN
    _has_run_user_code = False

    def __init__(self, fallbacks: Fallbacks) -> None:
        self.fallbacks, self.backends = fallbacks, Backends()

    def run(self, steps: Sequence[PlannedStep], data: Any, finish: Callable[[Any], Any] = unchanged) -> Any:
        """Apply the steps, and then `finish`. `materialize` finishes with MONAI's result."""
        first = 0
        for index, step in enumerate(steps):
            if step.runs_user_code:
                data = self._fuse_one(steps[first:index], data, functools.partial(_compute_input, step))
                data, first = self._run_user_code(step, data), index + 1
        return self._fuse_one(steps[first:], data, finish)

    def fuse(self, jobs: Sequence[Job], finish: Callable[[Iterator[Any]], Any]) -> Any:
        """Take each job through its stretch. `finish` gets the results, and computes what it needs of them."""
        if len(jobs) == 1:
            return finish(map(self._run_job, jobs))
        with expecting(name for job in jobs if job.steps for name in files_of(job.steps[0].transform, job.data)):
            return finish(map(self._run_job, jobs))

    def _fuse_one(self, steps: Sequence[PlannedStep], data: Any, finish: Callable[[Any], Any]) -> Any:
        return finish(self._run_fused(steps, data))

    def _run_job(self, job: Job) -> Any:
        self.fallbacks = job.fallbacks
        return self._run_fused(job.steps, job.data)

    def _run_user_code(self, step: PlannedStep, data: Any) -> Any:
        self._has_run_user_code = True
        if _own_keys(step, data) is not None:
            return self._run_fused([step], data)
        return apply_pending_transforms(apply_transform(step.transform, materialize(data), lazy=False), None)

    def _run_fused(self, steps: Sequence[PlannedStep], data: Any) -> Any:
        for step in steps:
            apply = self._run_rule if step.rule else self._run_compose
            try:
                if isinstance(data, (list, tuple)) and (step.rule or not releases.INNER_COMPOSE_GETS_LISTS):
                    data = [apply(step, item) for item in data]
                else:
                    data = apply(step, data)
            except BackendError:
                raise
            except Exception as error:
                raise RuntimeError(f"applying transform {step.transform}: {error}") from error  # MONAI's type
        return data

    def _run_rule(self, step: PlannedStep, item: Any) -> Any:
        transform, rule = step.transform, step.rule
        assert rule is not None
        sample = item if type(item) is Sample else Sample.of(apply_pending_transforms(item, None), False, self.backends)
        originals: Images = {}
        try:
            # The user's code may have set options for this sample, since the steps were planned.
            if self._has_run_user_code and (reason := unsupported_options(rule, transform)):
                raise UnsupportedSample(reason)
            if (ARRAY in sample.values) == rule.takes_dicts:
                wanted = "a plain dict" if rule.takes_dicts else "one image"
                raise UnsupportedSample(f"it is given something other than {wanted}")
            images = _images(transform, rule, sample, originals) if rule.takes_images else {}
            pieces = rule.apply(transform, images, sample)
        except UnsupportedSample as unsupported:
            self._note_fallback(step, str(unsupported))
            sample.values.update(originals)
        else:
            return sample if pieces is None else pieces
        return apply_transform(transform, materialize(sample), map_items=False, lazy=False)

    def _note_fallback(self, step: PlannedStep, reason: str) -> None:
        self.fallbacks[step.position, step.name] = reason

    def _run_compose(self, step: PlannedStep, data: Any) -> Any:
        compose, steps, kind = step.transform, step.inner_steps, stock_class(step.transform)
        choice: dict[str, Any] = {}
        if kind is OneOf and steps:
            choice["index"] = compose.R.multinomial(1, compose.weights).argmax()
            steps = [steps[choice["index"]]]
        elif kind is not Compose and steps:
            order = compose.R.permutation(range(len(steps))) if kind is RandomOrder else _draw_some(compose)
            steps, choice["applied_order"] = [steps[index] for index in order], order
        data = self.run(steps, data, settle) if step.runs_user_code else self._run_fused(steps, data)
        if choice:
            _record_choice(compose, data, choice)
        return data


def _compute_input(step: PlannedStep, data: Any) -> Any:
    """Compute what the user's code in a step will be given, and whatever else it could spoil."""
    if (keys := _own_keys(step, data)) is not None:
        return settle(data, keys)
    materialize_keys(samples_in(data))
    return data


def _own_keys(step: PlannedStep, data: Any) -> Sequence[Any] | None:
    """The only keys whose values a step needs computed, or None if it needs all."""
    if step.fallback_reason:
        return None
    if not (step.rule and step.rule.calls_user_code):
        return ()
    items = data if type(data) is list else [data]
    if step.rule.takes_dicts:
        are_dicts = all(type(each) is dict or (type(each) is Sample and ARRAY not in each.values) for each in items)
        return step.transform.keys if are_dicts else None
    # A Lambda may be given a dict too, and may change that very dict.
    are_arrays = all(ARRAY in e.values if type(e) is Sample else isinstance(e, Tensor | np.ndarray) for e in items)
    return (ARRAY,) if are_arrays else None


def _images(transform: Any, rule: Rule, sample: Sample, originals: Images) -> Images:
    """The lazy images under the transform's keys. `originals` gets what puts the sample back if the rule declines."""
    images: Images = {}
    sample.numpy_keys = numpy_keys = []
    tracked = get_track_meta()
    for key in transform.keys if rule.takes_dicts else (ARRAY,):
        if (image := sample.image(key)) is None:
            if key not in sample.values and transform.allow_missing_keys:
                continue
            raise UnsupportedSample(sample.why_no_image(key))
        if image.dtype is torch.float64 and image.device.type == "cuda" and _computes_values(transform, rule):
            raise UnsupportedSample("MONAI's code is faster for a float64 image on a GPU")
        if key in images:
            raise UnsupportedSample(f"its keys name {key!r} twice")
        kind = image.metadata.kind
        is_converted = rule.converts_to_tensor and (kind is np.ndarray or tracked != (kind is MetaTensor))
        if is_converted or not rule.is_random:
            originals[key] = image
            image = sample.values[key] = image.snapshot()
        if is_converted:
            image.metadata = Metadata.default(tracked, image.ndim)
            if kind is np.ndarray:
                numpy_keys.append(key)
        images[key] = image
    if not images:
        raise UnsupportedSample("the sample has none of its keys")
    return images


def _computes_values(transform: Any, rule: Rule) -> bool:
    """Whether it does arithmetic in its image's dtype, or fills in a value. The gather's kernels do so in float32."""
    is_intensity = type(transform).__module__.startswith(("monai.transforms.intensity.", "monai.transforms.signal."))
    return is_intensity or rule.is_postprocessing or isinstance(transform, (Pad, Padd))


def _draw_some(some_of: Any) -> list[int]:
    count = some_of.R.randint(some_of.min_num_transforms, some_of.max_num_transforms + 1)
    return some_of.R.choice(len(some_of.transforms), count, replace=some_of.replace, p=some_of.weights).tolist()


def _record_choice(compose: Any, data: Any, choice: dict[str, Any]) -> None:
    """Add a random Compose's choice to the records of each image."""
    if type(data) is Sample:
        keys = [key for key in data.values if not _record_choice_lazily(compose, data, key, choice)]
        materialize_keys([data], [*keys, *(f"{key}{TraceKeys.KEY_SUFFIX}" for key in keys)])
        values: Any = data.values
    else:
        values = data if isinstance(data, Mapping) else {ARRAY: data}
        keys = list(values)
    for key in keys:
        if isinstance(values[key], MetaTensor):
            compose.push_transform(values[key], extra_info=dict(choice))
        elif type(compose) is SomeOf and compose.trace_key(key) in values:
            compose.push_transform(values, key, extra_info=dict(choice))


def _record_choice_lazily(compose: Any, sample: Sample, key: Any, choice: dict[str, Any]) -> bool:
    """Record it under one key, where that needs no copy. False if MONAI's code must do it."""
    value = sample.values[key]
    kind = value.kind if isinstance(value, CompactArray) else type(value)
    kind = value.metadata.kind if kind is LazyImage else kind
    if not issubclass(kind, MetaTensor):
        return f"{key}{TraceKeys.KEY_SUFFIX}" not in sample.values
    image = sample.image(key)
    if image and get_track_meta():
        image.metadata.push_record(compose, image.spatial_shape, dict(choice))
    return image is not None
