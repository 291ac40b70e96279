"""Transforms that call a function of the user's. It is given what MONAI would give it, and only the record is ours."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from monai import transforms as T
from monai.data import MetaTensor, get_track_meta
from monai.transforms.lazy.functional import apply_pending_transforms
from torch import Tensor

from fastcore._compat.meta_tensor import APPLIED_OPERATIONS, META, PENDING_OPERATIONS
from fastcore._targets.monai.metadata import Metadata
from fastcore._targets.monai.rules.forms import array_form, draw, present_keys
from fastcore._targets.monai.rules.registry import Images, rule
from fastcore._targets.monai.sample import ARRAY, Sample, materialize_keys
from fastcore._tree import as_plain_tensor


def _unsupported_function(transform: Any) -> str | None:
    functions = transform.func if isinstance(transform, T.Lambdad) else [transform.func]
    return None if all(map(callable, functions)) else "it has no function"


@rule(T.Lambda, T.RandLambda, unsupported_options=_unsupported_function, takes_images=False, calls_user_code=True)
def call_on_array(transform: Any, images: Images, sample: Sample) -> Any:
    materialize_keys([sample])
    value = sample.values[ARRAY]
    if not issubclass(type(transform), T.RandLambda):
        result = _recorded(transform, _tracked(transform, transform.func(value)))
    else:
        fires = draw(transform, value)
        result = copy.deepcopy(_recorded(transform, _tracked(transform, transform.func(value))) if fires else value)
        result = MetaTensor(result) if transform.track_meta and not isinstance(result, MetaTensor) else result
        if isinstance(result, MetaTensor):
            _recorded(transform, result, transform.pop_transform(result) if fires else {})
    sample.set(ARRAY, result := _without_pending(result))
    return None if isinstance(result, Tensor | np.ndarray) else result  # such as a list of samples


@rule(T.Lambdad, T.RandLambdad, unsupported_options=_unsupported_function, takes_images=False, calls_user_code=True)
def call_on_keys(transform: Any, images: Images, sample: Sample) -> None:
    inner, keys, written = array_form(transform), present_keys(transform, sample), []
    materialize_keys([sample], keys)
    is_random = type(transform) is T.RandLambdad
    fires = not is_random or draw(transform)
    for key, function, overwrite in transform.key_iterator(sample.values, transform.func, transform.overwrite):
        value = sample.values[key]
        value = MetaTensor(value) if is_random and not isinstance(value, MetaTensor) else value
        value = _recorded(inner, _tracked(inner, function(value))) if fires else value
        if is_random:
            _recorded(transform, value, {"lambda_info": inner.pop_transform(value)} if fires else None)
        if isinstance(overwrite, str) and not is_random:
            key = overwrite
        elif not (overwrite if is_random else overwrite is True):
            continue
        sample.set(key, value)
        written.append(key)
    for key in written:
        if isinstance(value := sample.values[key], MetaTensor):
            sample.values[key] = _without_pending(value)


def _tracked(transform: Any, value: Any) -> Any:
    is_bare = isinstance(value, Tensor | np.ndarray) and not isinstance(value, MetaTensor)
    return MetaTensor(value) if is_bare and transform.track_meta else value


def _recorded(transform: Any, value: Any, extra_info: Any = None) -> Any:
    """As `push_transform` on a MetaTensor, which changes it in place and leaves it a `meta` of its own."""
    if type(value) is MetaTensor and not (attributes := vars(value))[PENDING_OPERATIONS] and get_track_meta():
        metadata = Metadata(MetaTensor, attributes, False)
        metadata.push_record(transform, tuple(as_plain_tensor(value).shape[1:]), extra_info)
        attributes.update({META: attributes[META].copy(), APPLIED_OPERATIONS: metadata.applied_operations()})
    elif isinstance(value, MetaTensor):
        transform.push_transform(value, extra_info=extra_info)
    return value


def _without_pending(value: Any) -> Any:
    is_ready = type(value) is MetaTensor and not vars(value)[PENDING_OPERATIONS]
    return value if is_ready else apply_pending_transforms(value, None)
