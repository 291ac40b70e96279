"""DICOM segmentations. A frame holds one segment in one slice, and empty frames are usually left out."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastcore.cli.scans.dicom import stacking
from fastcore.cli.scans.dicom.frames import Frame
from fastcore.cli.scans.dicom.pixels import stored_frames
from fastcore.cli.scans.header import TOLERANCE, Header, Layer, Segment


def read_header(path: Path, frames: list[Frame]) -> Header:
    """Its grid runs from the first frame to the last. Its `source` has each frame with its place along z."""
    if len({frame.file for frame in frames}) > 1:
        raise ValueError("it holds several segmentations; name one of its files")
    slices, places = stacking.slices_of(frames)
    heights = (slices - slices[0]) @ stacking.normal(frames[0])
    spacing, thickness = stacking.declared_steps(frames[0])
    gap = np.diff(heights).min() if len(slices) > 1 else 0  # among a few frames, none need be neighbours
    indices = _indices(heights, (spacing, gap, thickness) if len(slices) > 3 else (spacing, thickness, gap))
    step = (slices[-1] - slices[0]) / indices[-1] if indices[-1] else stacking.normal(frames[0]) * (spacing or 1)
    is_map, segments = _is_label_map(frames[0]), []
    described = frames[0].file.dataset.SegmentSequence
    shift = any(each.SegmentNumber == 0 for each in described)  # some writers count from 0, which is the background
    for each in described:
        name, number = str(each.get("SegmentLabel") or ""), int(each.SegmentNumber)
        segments.append(Segment(name, 0, number, number) if is_map else Segment(name, number, 1, number + shift))
    shape, affine = (*frames[0].size, int(indices[-1]) + 1), stacking.affine_of(frames[0], slices[0], step)
    source = list(zip(frames, indices[places].tolist(), strict=True))
    return Header(path, shape, 1, affine, cropped=True, segments=tuple(segments), source=source)


def on_slices_of(header: Header, like: Header) -> Header:
    """On the stack of the stored slices of `like`, an uneven series, if each frame lies in one of them."""
    assert like.slices is not None
    frames = [frame for frame, _ in header.source]
    (slices, places), normal = stacking.slices_of(frames), stacking.normal(frames[0])
    heights = like.slices @ normal
    distances = np.abs((slices @ normal)[:, None] - heights)
    if distances.min(1).max() > TOLERANCE * like.spacing[2]:
        return header
    indices = distances.argmin(1)
    origin = slices[0] - (like.slices[indices[0]] - like.slices[0])
    affine = stacking.affine_of(frames[0], origin, stacking.mean_step(like.slices))
    source = list(zip(frames, indices[places].tolist(), strict=True))
    return replace(header, shape=(*header.shape[:2], len(heights)), affine=affine, source=source)


def read_layers(header: Header) -> Iterator[Layer]:
    """Frame by frame, since a volume for each of a hundred segments would not fit in memory."""
    first, gaps = header.source[0][0], np.diff(np.unique([z for _, z in header.source]))
    if ((gaps[1:] == gaps[:-1]) & (gaps[1:] > 1)).any():
        warnings.warn(
            f"{header.path} has frames only every few slices, and the slices between are read as empty; "
            "that is wrong if it was drawn on a series with thicker slices there",
            stacklevel=1,
        )
    is_map = _is_label_map(first)
    highest = first.file.get("MaximumFractionalValue", 1) if first.file.get("SegmentationType") == "FRACTIONAL" else 1
    if highest > 1 and all(values.max() <= 1 for values in stored_frames(first.file)):
        highest = 1  # some writers store a mask as it is, and declare 255
    for (frame, z), values in zip(header.source, stored_frames(first.file), strict=True):
        number = 0 if is_map else frame.get("SegmentIdentificationSequence", "ReferencedSegmentNumber")
        if number is None:
            raise ValueError(f"frame {frame.index + 1} does not say which segment it shows")
        yield Layer(number, np.s_[:, :, z], values.T if is_map else (highest // 2 < values.T).view(np.uint8))


def _indices(heights: np.ndarray, steps: Sequence[float]) -> np.ndarray:
    """On the grid of the first step that fits. If none does, the frames follow an uneven series: see `on_slices_of`."""
    for step in filter(None, steps) if len(heights) > 1 else ():
        indices = np.r_[0, np.rint(np.diff(heights) / step).clip(1, 2**31).cumsum()].astype(int)
        if np.abs(heights * indices[-1] / heights[-1] - indices).max() < TOLERANCE:
            return indices
    return np.arange(len(heights))


def _is_label_map(frame: Frame) -> bool:
    return bool(frame.file.get("SegmentationType") == "LABELMAP")
