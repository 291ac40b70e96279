"""Takes samples through a Compose: fused where a rule allows it, and as MONAI wrote it elsewhere."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from monai import transforms as T
from monai.data import MetaTensor

from fastcore._ops.select import select_if_compiled
from fastcore.data._augment.rules import RULES, Views
from fastcore.data._augment.sample import Sample

_INVERTIBLE = {kind for kind in RULES if issubclass(kind, T.InvertibleTransform)}
_UNUSUAL = "a key is missing or repeated, or is not an ordinary 2-D or 3-D image"


class Backends(dict[torch.device, str]):
    """Each device's backend, or "" where transforms are better run as written."""

    def __missing__(self, device: torch.device) -> str:
        self[device] = select_if_compiled("gather", device) or ""
        return self[device]


def compose_obstacle(compose: Any, outermost: bool = False) -> str | None:
    if type(compose) not in ((T.Compose,) if outermost else (T.Compose, T.OneOf)):
        return f"{type(compose).__name__} has no rule"
    if outermost and compose.lazy is not False:
        return "the Compose is lazy"
    return None if compose.map_items == 1 and not compose.unpack_items else "its map_items or unpack_items is set"


def obstacle(transform: Any) -> str | None:
    """Why a transform cannot be fused, whatever the sample."""
    if isinstance(transform, T.Compose):
        return compose_obstacle(transform)
    if rule := RULES.get(type(transform)):
        return rule.obstacle(transform)
    known = next((kind for kind in RULES if isinstance(transform, kind)), None)
    return f"it is a subclass of {known.__name__}" if known else "it has no rule"


@functools.cache
def _nested_gets_lists() -> bool:
    """Whether this MONAI gives an inner Compose a whole list of samples, so that OneOf chooses once for them all."""
    return bool(T.Compose([T.Compose([len], map_items=False)])(["a", "b"]) == 2)


class Pipeline:
    def __init__(self, misfits: dict[int, str]) -> None:
        self.backends = Backends()
        self.misfits = misfits  # by transform: why a sample could not be fused

    def run(self, transforms: Any, data: Any) -> Any:
        """`data` is a Sample or a list of them, or whatever else an unfused transform has returned."""
        for transform in transforms:
            data = self._apply(transform, data, obstacle(transform) is None)
        return data

    def wrapped(self, data: Any) -> Any:
        if type(data) is list:
            return [Sample(item, (), self.backends) if type(item) is dict else item for item in data]
        return Sample(data, (), self.backends) if type(data) is dict else data

    def _apply(self, transform: Any, data: Any, fusable: bool) -> Any:
        samples = data if type(data) is list else [data]
        ordinary = all(type(sample) is Sample for sample in samples)
        nested = isinstance(transform, T.Compose)
        if not ordinary or not (fusable or type(transform) is T.Lambdad):
            return self.wrapped(T.apply_transform(transform, made(data), lazy=False))
        if nested and (type(data) is not list or _nested_gets_lists()):
            return self._nested(transform, data)
        apply = self._nested if nested else self._one
        return [apply(transform, sample) for sample in data] if type(data) is list else apply(transform, data)

    def _one(self, transform: Any, data: Sample) -> Any:
        if type(transform) is T.Lambdad:
            # Lambdad reads its own keys and no others, so the rest can stay as they are.
            own = {key: value for key, value in data.made(transform.keys).items() if key in transform.keys}
            data.values |= T.apply_transform(transform, own, lazy=False)
            return data
        try:
            pieces = self._fuse(transform, data)
        except Exception as error:
            raise RuntimeError(f"applying transform {transform}") from error  # as MONAI does
        return self.wrapped(T.apply_transform(transform, data.made(), lazy=False)) if pieces is None else pieces

    def _nested(self, compose: Any, data: Any) -> Any:
        if type(compose) is T.Compose or not compose.transforms:
            return self.run(compose.transforms, data)
        data = self.run([compose.transforms[compose.R.multinomial(1, compose.weights).argmax()]], data)
        for key in data.values if type(data) is Sample else ():
            if (view := data.view(key)) and view.kind is MetaTensor:
                view.fused = True
        return data

    def _fuse(self, transform: Any, sample: Sample) -> Any:
        """None, with nothing drawn, if this sample does not fit the transform's rule."""
        kind = type(transform)
        rule, views = RULES[kind], _views(transform, sample)
        if misfit := views if isinstance(views, str) else rule.misfit(transform, views, sample):
            self.misfits[id(transform)] = misfit
            return None
        assert not isinstance(views, str)
        tracked = transform.converter.track_meta if kind is T.EnsureTyped else None
        sample.were_numpy = set()
        for key, view in views.items():
            if view.kind is np.ndarray:
                sample.were_numpy.add(key)
            view.track(tracked)
            view.fused |= view.kind is MetaTensor and kind in _INVERTIBLE
        pieces = rule.apply(transform, views, sample)
        return sample if pieces is None else pieces


def _views(transform: Any, sample: Sample) -> Views | str:
    """The images under the transform's keys, or why they cannot be fused."""
    views: Views = {}
    first, alike = None, True
    for key in transform.keys:
        if transform.allow_missing_keys and key not in sample:
            continue
        if not (view := sample.view(key)) or key in views:
            return _UNUSUAL
        views[key], first = view, first or view
        alike = alike and view.size == first.size and view.ndim == first.ndim
    return _UNUSUAL if not views else views if alike else "its keys differ in size"


def made(data: Any) -> Any:
    return [made(item) for item in data] if type(data) is list else data.made() if type(data) is Sample else data


def flattened(transforms: Any, depth: int = 0) -> Iterator[tuple[Any, int]]:
    """Each transform with its depth, going into those nested ones that are fused."""
    for transform in transforms:
        yield transform, depth
        if isinstance(transform, T.Compose) and not obstacle(transform):
            yield from flattened(transform.transforms, depth + 1)
