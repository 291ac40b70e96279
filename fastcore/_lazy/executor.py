"""Runs the stages of lazy images. Stages that do not wait for each other run in one call, whichever image they have."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fastcore._lazy.image import LazyImage
from fastcore._lazy.stages import Pass, Reduce
from fastcore._ops import gather as op
from fastcore._ops.buffers import allocate
from fastcore._ops.gather.spec import Box
from fastcore._tree import wrap_as_subclass

Stage = TypeVar("Stage", Pass, Reduce)


def materialize(images: Sequence[LazyImage]) -> list[Any]:
    """Apply the pending stages, and return each image as its metadata's `kind`."""
    passes = [_final_pass(image) for image in images]
    _run_passes(passes)
    results = []
    for image, final in zip(images, passes, strict=True):
        values, metadata = final.result, image.metadata
        assert values is not None
        is_array = metadata.kind is np.ndarray
        results.append(
            values.numpy() if is_array else wrap_as_subclass(values, metadata.kind, metadata.final_attributes())
        )
    return results


def write_batch(images: Sequence[LazyImage], out: Tensor | Sequence[Tensor]) -> None:
    """Write images of one dtype and device each to its own contiguous tensor or, if of one shape, all to one."""
    passes = [image.open_pass(out[0].dtype if isinstance(out, Sequence) else out.dtype) for image in images]
    _run_inputs(passes)
    op.gather(images[0].backend, [each.plan() for each in passes], out)


def write_to(places: Sequence[tuple[LazyImage, Tensor]]) -> None:
    """As `write_batch`, and make each tensor its image's source."""
    if places:
        write_batch(*zip(*places, strict=True))
    for image, out in places:
        image.start_pass(out)


def lies_in(image: LazyImage, out: Tensor) -> bool:
    """Whether `write_to` has put the image there."""
    return image.is_identity and isinstance(image.source, Tensor) and image.source.data_ptr() == out.data_ptr()


def is_view(image: LazyImage) -> bool:
    """Whether the image is its source tensor, or a crop of that, and so is not to be copied."""
    source, resample = image.source, image.resample
    is_unchanged = not (image.is_borrowed or image.program) and source.dtype == image.dtype and resample.is_window
    return is_unchanged and isinstance(source, Tensor) and resample.strides[4 - image.ndim :] == source.stride()[1:]


def flush(images: Iterable[LazyImage]) -> None:
    """Apply the pending stages, and make each result its image's source. It may be narrower than the image's dtype."""
    images = list(images)
    for image in images:
        image.upload()
        image.close_pass()
    _run_passes([image.source for image in images if isinstance(image.source, Pass)])
    for image in images:
        if isinstance(image.source, Pass):
            assert image.source.result is not None
            image.source = image.source.result


def read_values(image: LazyImage) -> Tensor:
    """The image's voxels, for reading only. They may be in a narrower dtype than the image's, with any strides."""
    flush([image])
    assert isinstance(image.source, Tensor)
    return image.source


def view_values(image: LazyImage) -> Tensor:
    """As `read_values`, but a crop that `is_view` is not copied."""
    view = _final_pass(image).result if is_view(image) else None
    return read_values(image) if view is None else view


def foreground_box(image: LazyImage) -> Box | None:
    """The spatial start and stop of the voxels that are above 0 in any channel, or None if there are none."""
    if image.resample.interpolates:
        flush([image])
    measured = image.open_pass(torch.float32)
    _run_inputs([measured])
    box = op.bounding_box(image.backend, measured.plan())
    return box and (box[0][4 - image.ndim :], box[1][4 - image.ndim :])


def _final_pass(image: LazyImage) -> Pass:
    """The pass whose result is the image."""
    source = image.source
    if isinstance(source, Pass) and image.is_identity and not image.is_borrowed and source.dtype == image.dtype:
        return source
    final = image.open_pass(image.dtype)
    if isinstance(source, Tensor) and is_view(image):
        start = source.storage_offset() + image.resample.offset
        final.finish(source.as_strided(image.shape, source.stride(), start))
    return final


def _run_passes(passes: list[Pass]) -> None:
    passes = [each for each in dict.fromkeys(passes) if each.result is None]
    if not passes:
        return
    _run_inputs(passes)
    waiting = [each for each in passes if each.result is None]  # one may have been another's input
    for group in _grouped(waiting, lambda p: (p.device, p.dtype, p.shape[0], len(p.shape), p.argmax)):
        plans, outs = [each.plan() for each in group], [allocate(p.shape, p.dtype, p.device) for p in group]
        if group[0].argmax:
            for plan, out in zip(plans, outs, strict=True):
                op.gather_labels(group[0].backend, plan, out)
        else:
            op.gather(group[0].backend, plans, outs)
        for each, out in zip(group, outs, strict=True):
            each.finish(out)


def _run_inputs(passes: list[Pass]) -> None:
    """Run the earlier passes and the reductions that these passes read."""
    if sources := [each.source for each in passes if isinstance(each.source, Pass)]:
        _run_passes(sources)
    if reductions := [e for each in passes for e in each.source_program + each.program if isinstance(e, Reduce)]:
        run_reductions(reductions)


def run_reductions(reductions: list[Reduce]) -> None:
    """Measure, and derive the instructions of, those that have not yet run."""
    reductions = [each for each in dict.fromkeys(reductions) if each.instructions is None]
    _run_inputs([each.measured for each in reductions])
    waiting = [each for each in reductions if each.instructions is None]
    for group in _grouped(waiting, lambda each: (each.measured.device, each.nonzero)):
        plans = [each.measured.plan() for each in group]
        for each, found in zip(group, op.statistics(group[0].measured.backend, plans, group[0].nonzero), strict=True):
            each.instructions = each.derive(found)
            del each.measured  # it holds its source's memory


def _grouped(stages: list[Stage], key: Callable[[Stage], Any]) -> Iterable[list[Stage]]:
    groups: dict[Any, list[Stage]] = {}
    for stage in stages:
        groups.setdefault(key(stage), []).append(stage)
    return groups.values()
