"""`Invertd`: gives a prediction the records of the image that it was made from, and undoes them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.transforms import InvertibleTransform, MapTransform, ToTensor
from monai.transforms.post.dictionary import Invertd
from monai.transforms.utils import allow_missing_keys_mode, convert_applied_interp_mode
from monai.utils import TraceKeys

from fastcore._compat.meta_tensor import APPLIED_OPERATIONS, META
from fastcore._compat.transforms import Compose, stock_class
from fastcore._lazy.image import LazyImage
from fastcore._targets.monai.rules.inverses import inverse_function, undo_last, unknown_inverse
from fastcore._targets.monai.rules.registry import Images, UnsupportedSample, rule
from fastcore._targets.monai.sample import Sample, lazy_image, materialize


def unsupported_inversion(transform: Any) -> str | None:
    undone = transform.transform
    is_compose = stock_class(undone) is Compose and inverse_function(undone) is Compose.inverse
    steps = _steps(undone) if is_compose else [undone]
    if not any(isinstance(step, MapTransform) for step in steps):
        return "its transform is neither a dictionary transform nor a plain Compose with one"
    return next(filter(None, map(unknown_inverse, steps)), None)


@rule(Invertd, unsupported_options=unsupported_inversion, takes_images=False)
def invertd(transform: Any, images: Images, sample: Sample) -> None:
    names = (transform.orig_keys, transform.meta_keys, transform.orig_meta_keys, transform.meta_key_postfix)
    options = (transform.nearest_interp, transform.to_tensor, transform.device, transform.post_func)
    rows = zip(transform.keys, *names, *options, strict=True)
    present = [row for row in rows if row[0] in sample.values or not transform.allow_missing_keys]
    # Nothing may be declined once an image has changed.
    changed = [row[0] for row in present]
    originals = [_original(sample, row[0], row[1], changed[:index]) for index, row in enumerate(present)]
    for original, row in zip(originals, present, strict=True):
        key, orig_key, meta_key, orig_meta_key, postfix, nearest_interp, to_tensor, device, post_func = row
        image, records = sample.values[key], original[APPLIED_OPERATIONS]
        image.metadata.replace(original[META], convert_applied_interp_mode(records) if nearest_interp else records)
        inverted = _undo_all(transform.transform, orig_key, Sample({orig_key: image}, (), sample.backends))
        result = inverted.values[orig_key]
        moves = device is not None and torch.device(device) != image.device
        if type(result) is not LazyImage or moves or callable(post_func):
            result = _finish(materialize(inverted)[orig_key], to_tensor, device, post_func)
        sample.set(key, result)
        if (orig_meta_key := orig_meta_key or f"{orig_key}_{postfix}") in sample.values:
            sample.set(meta_key or f"{key}_{postfix}", inverted.values.get(orig_meta_key))


def _steps(undone: Any) -> Any:
    return undone.flatten().transforms if isinstance(undone, Compose) else [undone]


def _original(sample: Sample, key: Any, orig_key: Any, changed: list[Any]) -> dict[str, Any]:
    """The attributes of the image whose records are to be undone."""
    if key in changed or orig_key in changed:
        raise UnsupportedSample(f"it reads {key if key in changed else orig_key!r} after it has inverted it")
    image, original = sample.image(key), sample.values.get(orig_key)
    original = original if type(original) is LazyImage else lazy_image(original, False, sample.backends)
    if not image or not original:
        raise UnsupportedSample(sample.why_no_image(orig_key if image else key))
    if not (image.metadata.is_tracked and original.metadata.is_tracked and get_track_meta()):
        raise UnsupportedSample(f"{key!r} or {orig_key!r} is not a MetaTensor, or metadata is not tracked")
    if image.ndim != original.ndim:
        raise UnsupportedSample(f"{key!r} and {orig_key!r} differ in their number of axes")
    attributes = original.metadata.final_attributes()
    has_status = any(TraceKeys.STATUSES in record for record in attributes[APPLIED_OPERATIONS])
    if has_status or f"{orig_key}{TraceKeys.KEY_SUFFIX}" in sample.values:
        raise UnsupportedSample("the records are kept beside the image, or say that it cannot be inverted")
    return attributes


def _undo_all(undone: Any, key: Any, sample: Sample) -> Sample:
    """As `undone.inverse` on a sample with one key. A step that has no rule runs as MONAI wrote it."""
    for step in reversed(_steps(undone)):
        if not isinstance(step, InvertibleTransform):
            continue
        uses = step.keys.count(key) if isinstance(step, MapTransform) else None
        if uses == 0 and getattr(inverse_function(step), "__module__", "").startswith("monai."):
            continue
        image = sample.image(key)
        if uses == 1 and image and image.metadata.is_tracked and len(sample.values) == 1:
            before = image.snapshot()
            try:
                undo_last(step, image)
                continue
            except UnsupportedSample:
                sample.values[key] = before
        with allow_missing_keys_mode(undone):
            alone = Compose([step], undone.map_items, undone.unpack_items) if step is not undone else step
            sample = Sample(dict(alone.inverse(materialize(sample))), (), sample.backends)
    return sample


def _finish(result: Any, to_tensor: bool, device: Any, post_func: Any) -> Any:
    if to_tensor and not isinstance(result, MetaTensor):
        result = ToTensor()(result)
    if isinstance(result, torch.Tensor):
        result = result.to(device=device)
    elif isinstance(result, np.ndarray) and device is not None and torch.device(device).type != "cpu":
        raise ValueError(f"the inverse is a NumPy array, which cannot move to {device}; pass to_tensor=True")
    return post_func(result) if callable(post_func) else result
