"""Orders frames into the slices and volumes of a scan, and finds its grid."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastcore.cli.scans.dicom.frames import Frame
from fastcore.cli.scans.header import LPS_TO_RAS, TOLERANCE

_LONGER = 1.5  # a gap that is this many times its neighbours is a hole
_MAX_STEP_RATIO = 20  # of the longest step to the shortest, which bounds the size of the even grid


def in_one_plane(frames: list[Frame]) -> list[Frame]:
    """Less a single picture across the others, which scanners add to show where a reformatted series lies."""
    counts = Counter(map(_layout, frames))
    usual = counts.most_common(1)[0][0]
    fits = {each: np.allclose(each, usual, rtol=0, atol=1e-3) for each in counts}
    kept, odd = ([frame for frame in frames if fits[_layout(frame)] == wanted] for wanted in (True, False))
    if odd and (len(odd) > 1 or len(kept) < 3 or abs(normal(odd[0]) @ normal(kept[0])) > np.cos(np.pi / 6)):
        names = dict.fromkeys(each.file.path.name for each in (odd[0], kept[0]))
        raise ValueError(f"the slices in {' and '.join(names)} are not of one size and orientation")
    return kept


def normal(frame: Frame) -> np.ndarray:
    """In RAS."""
    across = LPS_TO_RAS[:3, :3] @ np.cross(frame.plane[:3], frame.plane[3:6])
    return across / (np.linalg.norm(across) or 1)


def slices_of(frames: Sequence[Frame]) -> tuple[np.ndarray, np.ndarray]:
    """The positions at which there are frames, in RAS and in order along their normal, and each frame's among them."""
    positions, pixel = np.array([frame.position for frame in frames]) @ LPS_TO_RAS[:3, :3], min(frames[0].plane[6:])
    heights = positions @ normal(frames[0])
    order = np.argsort(heights, kind="stable")
    is_new = np.diff(heights[order], prepend=-np.inf) > 0.01 * pixel
    slices, places = positions[order][is_new], (np.cumsum(is_new) - 1)[np.argsort(order)]
    # With a tilted gantry the line through the slices is not normal to them.
    share = (heights - heights.min()) / (np.ptp(heights) or 1)
    aside = np.linalg.norm(positions - slices[0] - np.outer(share, slices[-1] - slices[0]), axis=1).max()
    if not aside <= TOLERANCE * max(pixel, np.ptp(heights) / max(len(slices) - 1, 1)):
        raise ValueError(f"its slices do not form one stack: some lie {aside:.4g} mm to the side of the others")
    return slices, places


def volumes_of(frames: Sequence[Frame], places: np.ndarray) -> list[list[Frame]]:
    """Each volume's frames in order of position. Times, echoes and diffusion weightings repeat the positions."""
    stacks: list[list[Frame]] = [[] for _ in range(places.max() + 1)]
    for frame, place in zip(frames, places, strict=True):
        stacks[place].append(frame)
    fewest, most = min(stacks, key=len), max(stacks, key=len)
    if len(fewest) < len(most):
        raise ValueError(
            f"it has {len(most)} slices at the position of {most[-1].file.path.name}, and {len(fewest)} at that of "
            f"{fewest[0].file.path.name}; remove the repeated slices, or the volume that is incomplete"
        )
    for stack in stacks if len(most) > 1 else ():
        stack.sort(key=_acquisition_order)
        if len(set(map(_acquisition_order, stack))) < len(stack):
            raise ValueError(
                f"it has {len(stack)} slices at each position, and no time, echo or instance number that orders them; "
                "remove the copies, or give each volume a folder of its own"
            )
    return [list(volume) for volume in zip(*stacks, strict=True)]


def mean_step(slices: np.ndarray) -> np.ndarray:
    return (slices[-1] - slices[0]) / (len(slices) - 1)


def is_even(slices: np.ndarray) -> bool:
    step = mean_step(slices)
    errors = np.linalg.norm(slices - slices[0] - np.outer(range(len(slices)), step), axis=1)
    return bool(errors.max() < TOLERANCE * np.linalg.norm(step))


def even_grid(slices: np.ndarray, frames: Sequence[Frame]) -> tuple[np.ndarray, int]:
    """The step and the number of slices that uneven ones are resampled to: that of their thinnest run."""
    gaps = np.linalg.norm(np.diff(slices, axis=0), axis=1)
    beside = np.maximum(np.r_[0, gaps[:-1]], np.r_[gaps[1:], 0])
    numbers = sorted({int(frame.file.get("InstanceNumber", 0)) for frame in frames})
    repeated = gaps[1:][np.isclose(gaps[1:], gaps[:-1], rtol=TOLERANCE)]
    step = repeated.min() if len(repeated) else np.median(gaps)
    if (gaps > _LONGER * beside).any() or len(set(np.diff(numbers))) > 1 or gaps.max() > _MAX_STEP_RATIO * step:
        raise ValueError(f"its slices lie from {gaps.min():.4g} to {gaps.max():.4g} mm apart; look for missing slices")
    return (slices[-1] - slices[0]) * step / gaps.sum(), round(gaps.sum() / step) + 1


def affine_of(frame: Frame, origin: np.ndarray, step: np.ndarray) -> np.ndarray:
    affine = np.eye(4)
    affine[:3, :2] = LPS_TO_RAS[:3, :3] @ np.reshape(frame.plane[:6], (2, 3)).T * frame.plane[:5:-1]
    affine[:3, 2], affine[:3, 3] = step, origin
    return affine


def declared_steps(frame: Frame) -> list[float]:
    steps = (frame.get("PixelMeasuresSequence", keyword, 0) for keyword in ("SpacingBetweenSlices", "SliceThickness"))
    return [abs(float(step)) for step in steps]


def _layout(frame: Frame) -> tuple[float, ...]:
    return (*frame.size, frame.file.get("SamplesPerPixel", 1), *frame.plane)


def _acquisition_order(frame: Frame) -> tuple[Any, ...]:
    keywords = ("TemporalPositionIdentifier", "EchoNumbers", "InstanceNumber")
    numbers = [frame.file.get(keyword, 0) for keyword in keywords]
    dimensions = frame.get("FrameContentSequence", "DimensionIndexValues", 0)
    return (*np.hstack([*numbers, dimensions]).tolist(), frame.index)
