"""Makes one step of an `Activations` and the `AsDiscrete` after it, which spares the softmax before an argmax."""

from __future__ import annotations

from typing import Any

import torch
from monai import transforms as T

from fastcore._lazy.executor import read_values
from fastcore._ops import channels
from fastcore._targets.monai.fusing.planning import PlannedStep
from fastcore._targets.monai.rules.discrete import activations, as_discrete
from fastcore._targets.monai.rules.forms import array_form, with_options
from fastcore._targets.monai.rules.registry import Images
from fastcore._targets.monai.sample import Sample


class _Pair:
    """It stands in a plan as a transform does, under the first one's name."""

    def __init__(self, first: PlannedStep, second: PlannedStep) -> None:
        self.steps, self.__name__ = (first, second), first.name
        self.keys, self.allow_missing_keys = _keys(first)

    def __call__(self, item: Any) -> Any:
        return self.steps[1].transform(self.steps[0].transform(item))

    def __repr__(self) -> str:
        return " and ".join(repr(step.transform) for step in self.steps)


def without_unread_softmax(steps: list[PlannedStep]) -> list[PlannedStep]:
    """For steps that run in this order."""
    for index, step in enumerate(steps[:-1]):
        after = steps[index + 1]
        if not (step.rule and step.rule.apply is activations and after.rule and after.rule.apply is as_discrete):
            continue
        if not (step.runs_user_code or after.runs_user_code) and _keys(step) == _keys(after):
            rule = step.rule._replace(apply=_apply, unsupported_options=_unsupported_options)
            merged = step._replace(transform=_Pair(step, after), rule=rule)
            return [*steps[:index], merged, *without_unread_softmax(steps[index + 2 :])]
    return steps


def _keys(step: PlannedStep) -> tuple[Any, Any]:
    transform = step.transform
    return (transform.keys, transform.allow_missing_keys) if isinstance(transform, T.MapTransform) else (None, None)


def _unsupported_options(pair: _Pair) -> str | None:
    """The user's code may have set some since the steps were planned."""
    if any(_keys(step) != (pair.keys, pair.allow_missing_keys) for step in pair.steps):
        return "its keys have changed"
    reasons = (step.rule.unsupported_options(step.transform) for step in pair.steps if step.rule)
    return next(filter(None, reasons), None)


def _apply(pair: _Pair, images: Images, sample: Sample) -> None:
    first, second = (step.transform for step in pair.steps)
    activator, converter = array_form(first), array_form(second)
    for key, image in images.items():
        alone = {key: image}
        [(_, sigmoid, softmax, other)] = with_options(first, alone, activator, "sigmoid", "softmax", "other")
        [(_, argmax, classes, *rest)] = with_options(
            second, alone, converter, "argmax", "to_onehot", "threshold", "rounding"
        )
        is_argmax = softmax and argmax and not (sigmoid or activator.sigmoid) and [other, *rest] == [None] * 3
        is_plain = classes is None or (type(classes) is int and classes > 0)
        if is_argmax and is_plain and image.dtype == torch.float32 and image.device.type == "cpu":
            dtype, logits = converter.kwargs.get("dtype", torch.float32), read_values(image).float()
            labels = channels.softmax_argmax(logits, torch.int32 if classes else dtype)
            image.replace_values(channels.one_hot(labels, classes, dtype) if classes else labels)
        else:
            activations(first, alone, sample)
            as_discrete(second, alone, sample)
