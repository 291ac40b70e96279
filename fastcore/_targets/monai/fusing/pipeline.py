"""Takes samples through a Compose: by a rule where one fits, and as MONAI wrote the transform elsewhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from monai.data import MetaTensor, get_track_meta
from monai.transforms import Lambdad, RandLambdad, apply_transform
from monai.transforms.lazy.functional import apply_pending_transforms
from monai.utils import TraceKeys

from fastcore._compat import releases
from fastcore._compat.storage import write_counts
from fastcore._compat.transforms import Compose, OneOf, RandomOrder, SomeOf, stock_class
from fastcore._lazy.backends import Backends
from fastcore._lazy.compact import CompactArray
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.fusing.planning import PlannedStep
from fastcore._targets.monai.metadata import Metadata
from fastcore._targets.monai.rules import Images, Rule, UnsupportedSample
from fastcore._targets.monai.sample import ARRAY, Sample, materialize, materialize_keys, samples_in

# Why a sample did not fit a rule, by the step's position and name.
Fallbacks = dict[tuple[tuple[int, ...], str], str]

WRITES_IN_PLACE = "it writes in place"  # in `Fallbacks`, for a step that runs as written on several samples

_TOUCH_ONLY_THEIR_KEYS = (Lambdad, RandLambdad)


class Pipeline:
    """Data is what MONAI would pass between transforms, except that a `Sample` may stand for a dict or an array."""

    def __init__(self, fallbacks: Fallbacks) -> None:
        self.fallbacks, self.backends = fallbacks, Backends()

    def borrow(self, item: Any) -> Any:
        """Wrap a cached item, so that no transform can change it."""
        if type(item) is list:
            return [self.borrow(part) for part in item]
        if isinstance(item, (list, tuple)):
            return materialize(Sample.of(item, True, self.backends))
        return Sample.of(item, True, self.backends)

    def run(self, steps: Sequence[PlannedStep], data: Any) -> Any:
        """Apply the steps. `materialize` turns the result into MONAI's."""
        for step in steps:
            if step.fallback_reason:
                is_several = type(data) is list and len(data) > 1
                data = self._run_noting_writes(step, data) if is_several else self._run_as_written(step.transform, data)
                continue
            try:
                data = self._run_fused(step, data)
            except Exception as error:
                raise RuntimeError(f"applying transform {step.transform}: {error}") from error  # MONAI's type
        return data

    def compute_input(self, transform: Any, items: list[Any]) -> None:
        """Compute at once, for several items, what a transform that runs as written will be given."""
        materialize_keys(samples_in(items), transform.keys if type(transform) in _TOUCH_ONLY_THEIR_KEYS else None)

    def _run_noting_writes(self, step: PlannedStep, items: list[Any]) -> Any:
        """Note a write in place, for `fastcore.patch` to report: MONAI's crops share memory, and ours do not."""
        self.compute_input(step.transform, items)
        samples = [item.values if type(item) is Sample else item for item in items]
        values = [value for sample in samples for value in (sample.values() if type(sample) is dict else [sample])]
        before = write_counts(values)
        result = self._run_as_written(step.transform, items)
        if write_counts(values) != before:
            self.fallbacks[step.position, step.name] = WRITES_IN_PLACE
        return result

    def _run_as_written(self, transform: Any, data: Any) -> Any:
        samples = data if type(data) is list else [data]
        if type(transform) in _TOUCH_ONLY_THEIR_KEYS and all(_is_dict_sample(sample) for sample in samples):
            materialize_keys(samples, transform.keys)
            for sample in samples:
                own = {key: sample.values[key] for key in transform.keys if key in sample.values}
                results: Any = apply_transform(transform, own, lazy=False)
                for key, value in results.items():
                    sample.set(key, value)
            return data
        return apply_pending_transforms(apply_transform(transform, materialize(data), lazy=False), None)

    def _run_fused(self, step: PlannedStep, data: Any) -> Any:
        apply = self._run_rule if step.rule else self._run_compose
        if isinstance(data, (list, tuple)) and (step.rule or not releases.INNER_COMPOSE_GETS_LISTS):
            return [apply(step, item) for item in data]
        return apply(step, data)

    def _run_rule(self, step: PlannedStep, item: Any) -> Any:
        transform, rule = step.transform, step.rule
        assert rule is not None
        sample = item if type(item) is Sample else Sample.of(apply_pending_transforms(item, None), False, self.backends)
        originals: Images = {}
        try:
            is_dict = ARRAY not in sample.values
            if is_dict != rule.takes_dicts:
                raise UnsupportedSample(f"the sample is {'not ' * rule.takes_dicts}a plain dict")
            images = _images(transform, rule, sample, originals) if rule.takes_images else {}
            pieces = rule.apply(transform, images, sample)
        except UnsupportedSample as reason:
            self.fallbacks[step.position, step.name] = str(reason)
            sample.values.update(originals)
        else:
            return sample if pieces is None else pieces
        return apply_transform(transform, materialize(sample), map_items=False, lazy=False)

    def _run_compose(self, step: PlannedStep, data: Any) -> Any:
        compose, steps, kind = step.transform, step.inner_steps, stock_class(step.transform)
        if kind is Compose or not steps:
            return self.run(steps, data)
        if kind is OneOf:
            index = compose.R.multinomial(1, compose.weights).argmax()
            order, extra_info = [index], {"index": index}
        else:
            order = compose.R.permutation(range(len(steps))) if kind is RandomOrder else _draw_some(compose)
            extra_info = {"applied_order": order}
        data = self.run([steps[index] for index in order], data)
        if type(data) is Sample:
            unrecorded = [key for key in data.values if not _record_choice_lazily(compose, data, key, extra_info)]
            materialize_keys([data], [*unrecorded, *(f"{key}{TraceKeys.KEY_SUFFIX}" for key in unrecorded)])
            _record_choice_by_monai(compose, data.values, unrecorded, extra_info)
        elif isinstance(data, Mapping):
            _record_choice_by_monai(compose, data, list(data), extra_info)
        else:
            _record_choice_by_monai(compose, {ARRAY: data}, [ARRAY], extra_info)
        return data


def _is_dict_sample(data: Any) -> bool:
    return type(data) is Sample and ARRAY not in data.values


def _images(transform: Any, rule: Rule, sample: Sample, originals: Images) -> Images:
    """The lazy images under the transform's keys. `originals` gets what puts the sample back if the rule declines."""
    images: Images = {}
    sample.numpy_keys = numpy_keys = []
    tracked = get_track_meta()
    for key in transform.keys if rule.takes_dicts else (ARRAY,):
        image = sample.image(key)
        if image is None and key not in sample.values and transform.allow_missing_keys:
            continue
        if image is None or key in images:
            raise UnsupportedSample("a key is missing or repeated, or is not an ordinary 2-D or 3-D image")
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


def _draw_some(some_of: Any) -> list[int]:
    count = some_of.R.randint(some_of.min_num_transforms, some_of.max_num_transforms + 1)
    return some_of.R.choice(len(some_of.transforms), count, replace=some_of.replace, p=some_of.weights).tolist()


def _record_choice_lazily(compose: Any, sample: Sample, key: Any, extra_info: dict[str, Any]) -> bool:
    """Record a random Compose's choice under one key, where that needs no copy. False if MONAI's code must do it."""
    value = sample.values[key]
    kind = value.kind if isinstance(value, CompactArray) else type(value)
    kind = value.metadata.kind if kind is LazyImage else kind
    if not issubclass(kind, MetaTensor):
        return f"{key}{TraceKeys.KEY_SUFFIX}" not in sample.values
    image = sample.image(key)
    if image and get_track_meta():
        image.metadata.push_record(compose, image.spatial_shape, dict(extra_info))
    return image is not None


def _record_choice_by_monai(compose: Any, data: Any, keys: list[Any], extra_info: dict[str, Any]) -> None:
    """Record a random Compose's choice through MONAI's own code."""
    for key in keys:
        if isinstance(data[key], MetaTensor):
            compose.push_transform(data[key], extra_info=dict(extra_info))
        elif type(compose) is SomeOf and compose.trace_key(key) in data:
            compose.push_transform(data, key, extra_info=dict(extra_info))
