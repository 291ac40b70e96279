"""nnU-Net's training batches.

Its loader reads a patch large enough for any rotation, of which `SpatialTransform` mostly keeps the middle quarter.
Here the transform draws first, and only the voxels that it needs are read. The later transforms run as they are listed.
"""

from __future__ import annotations

import copy
import functools
import pkgutil
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._compat.nnunet_training import dataset_of
from fastcore._targets.backends import compiled_backend
from fastcore._targets.compare import compare, copied_for_check
from fastcore._targets.nnunet.augmentation import TRANSFORMS
from fastcore._targets.nnunet.spatial import SPATIAL, Draw, check_needs_no_voxels
from fastcore._targets.subclasses import check_unchanged
from fastcore._targets.target import Reporter, Target, Unsupported

LOADER = "nnunetv2.training.dataloading.data_loader:nnUNetDataLoader"
COMPOSE = f"{TRANSFORMS}.utils.compose:ComposeTransforms"
TO_2D, TO_3D = (f"{TRANSFORMS}.utils.pseudo2d:Convert{each}Transform" for each in ("3DTo2D", "2DTo3D"))
CROP = "acvl_utils.cropping_and_padding.bounding_boxes:crop_and_pad_nd"
BEYOND_THE_SCAN = -1  # the loader's label there


class Batch(Target):
    part = "loaders"

    def name(self, loader: Any, /) -> str | None:
        """None without a `SpatialTransform`, as in validation, where all that is read is kept."""
        return self.title if SPATIAL in map(_path, getattr(loader.transforms, "transforms", ())) else None

    def run(self, reporter: Reporter, loader: Any, /) -> dict[str, Any]:
        check_unchanged(loader, pkgutil.resolve_name(LOADER), "generate_train_batch")
        if not reporter.is_enabled("transforms"):
            raise Unsupported("the part transforms is disabled")
        if loader.pad_sides is not None:
            raise Unsupported("pad_sides, with which a patch may miss the scan")
        compiled_backend("gather")
        spatial, rest, is_planar = _split(loader)
        check_needs_no_voxels(spatial, loader.patch_size[is_planar:])
        rewind = _saved_generators()
        try:
            with torch.no_grad(), _thread_pools().limit(limits=1):
                return _batch(loader, spatial, rest, is_planar)
        except Exception:
            rewind()  # for the stock code, which now runs
            raise

    def run_checked(self, reporter: Reporter, loader: Any, /) -> dict[str, Any]:
        rewind, transforms = _saved_generators(), copied_for_check(lambda: copy.deepcopy(loader.transforms))
        batch = reporter.timed("ours", self.run, reporter, loader)
        resume = _saved_generators()
        with reporter.checking() as record:
            try:
                found, spare = batch | _next_draws(), copy.copy(loader)
                spare.transforms = transforms.result()
                rewind()
                record(compare(found, reporter.timed("stock", self.original, spare) | _next_draws()))
            finally:
                resume()
        return batch


BATCH = Batch(f"{LOADER}.generate_train_batch", SPATIAL, COMPOSE, TO_2D, TO_3D, CROP)


def _path(transform: Any) -> str:
    return f"{type(transform).__module__}:{type(transform).__qualname__}"


def _split(loader: Any) -> tuple[Any, list[Any], bool]:
    """The `SpatialTransform`, the transforms that follow, and whether it works slice by slice."""
    if _path(loader.transforms) != COMPOSE:
        raise Unsupported(f"the transforms are in a {type(loader.transforms).__name__}")
    listed = list(loader.transforms.transforms)
    if _path(listed[0]) == SPATIAL:
        return listed[0], listed[1:], loader.patch_size_was_2d
    if list(map(_path, listed[:3])) == [TO_2D, SPATIAL, TO_3D] and not loader.patch_size_was_2d:
        return listed[1], listed[3:], True
    raise Unsupported("another transform comes before SpatialTransform")


def _saved_generators() -> Callable[[], None]:
    """The function that puts the global generators back to where they are now."""
    states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()

    def restore() -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])

    return restore


def _next_draws() -> dict[str, str]:
    return {"NumPy's next draw": str(np.random.random()), "torch's next draw": str(torch.rand(1).item())}


@functools.cache
def _thread_pools() -> Any:
    """Found once, since the search goes through every loaded library."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _batch(loader: Any, spatial: Any, rest: list[Any], is_planar: bool) -> dict[str, Any]:
    keys, stacks = loader.get_indices(), list[Tensor]()
    for index, key in enumerate(keys):
        needs_foreground = loader.get_do_oversample(index)
        image, labels, earlier_labels, properties = dataset_of(loader).load_case(key)
        corner, _ = loader.get_bbox(image.shape[1:], needs_foreground, properties["class_locations"])
        maps = [labels] if earlier_labels is None else [labels, earlier_labels]
        draw = Draw(spatial, loader.patch_size[is_planar:])
        patches = _patches(image, maps, np.array(corner, int), np.array(loader.patch_size, int), draw)
        if loader.patch_size_was_2d:
            patches = [each[:, 0] for each in patches]
        sample = dict(zip(("image", "segmentation"), patches, strict=True))
        for transform in rest:
            sample = transform(**sample)
        has_scales = isinstance(sample["segmentation"], list)
        parts = [sample["image"].float(), *(sample["segmentation"] if has_scales else [sample["segmentation"]])]
        stacks = stacks or [torch.empty((loader.batch_size, *part.shape), dtype=part.dtype) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack[index] = part
    return {"data": stacks[0], "target": stacks[1:] if has_scales else stacks[1], "keys": keys}


def _patches(image: Any, maps: list[Any], corner: np.ndarray, shape: np.ndarray, draw: Draw) -> list[Tensor]:
    """The image and labels that the draw makes of the loader's patch, which has that corner and shape in the scan."""
    lead = 3 - len(draw.size)  # 1 if each slice is transformed alone
    low, high = corner.copy(), corner + shape  # beyond these, all is 0 and has the label `draw.outside`
    if draw.outside == BEYOND_THE_SCAN:
        low[lead:], high[lead:] = np.maximum(low, 0)[lead:], np.minimum(high, image.shape[1:])[lead:]
    start, stop = low.copy(), high.copy()
    start[lead:], stop[lead:] = corner[lead:] + draw.start, corner[lead:] + draw.stop
    first = start.clip(low, high - 1)
    last = stop.clip(first + 1, high)
    values = _own(_read(image, first, last, np.float32, 0), image)
    channels = [_own(_read(each, first, last, np.int16, BEYOND_THE_SCAN), each) for each in maps]
    channels = [each.reshape(-1, *(last - first)) for each in channels]
    labels = channels[0] if len(channels) == 1 else np.concatenate(channels)
    if draw.matrix is None:
        window = start - first, stop - first
        crops = _read(values, *window, np.float32, 0), _read(labels, *window, np.int16, draw.outside)
        return [torch.from_numpy(each) for each in crops]
    values, labels = (each.reshape(-1, *each.shape[1 + lead :]) for each in (values, labels))
    warped = draw.warp(torch.from_numpy(values), torch.from_numpy(labels), (first - corner)[lead:])
    return [each.view(-1, *shape[:lead], *draw.size) for each in warped]


def _read(array: Any, start: np.ndarray, stop: np.ndarray, dtype: type, fill: int) -> np.ndarray:
    """A box of the last three axes of a NumPy or blosc2 array, with `fill` beyond its edges."""
    low, high = (each.clip(0, array.shape[-3:]) for each in (start, stop))
    shape = (*array.shape[:-3], *(stop - start))
    if (low == high).any():
        return np.full(shape, fill, dtype)
    inside = array[(..., *map(slice, low.tolist(), high.tolist()))]
    if inside.shape == shape:
        return np.ascontiguousarray(inside, dtype)
    padded = np.full(shape, fill, dtype)
    place: Any = (..., *map(slice, low - start, high - start))
    padded[place] = inside
    return padded


def _own(box: np.ndarray, stored: Any) -> np.ndarray:
    """The transforms write in place, which must not reach the data set's memory."""
    return box.copy() if isinstance(stored, np.ndarray) and np.may_share_memory(box, stored) else box
