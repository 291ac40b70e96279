"""The frames of a DICOM file: a slice has one, an enhanced file or a segmentation many, and a mosaic one per tile."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastcore.cli.scans.dicom.files import File


@dataclass(frozen=True, eq=False)
class Frame:
    file: File
    index: int  # in its file
    size: tuple[int, int]  # columns and rows
    position: tuple[float, ...]  # of its first pixel, in millimetres in LPS
    plane: tuple[float, ...]  # the directions along a row and down a column, then the spacing of rows and of columns
    slope: float = 1.0
    intercept: float = 0.0
    groups: tuple[Any, ...] = ()  # an enhanced file's functional groups: the frame's own, and the shared ones

    def get(self, group: str, keyword: str, default: Any = None) -> Any:
        return _look_up(self.file, self.groups, group, keyword, default)


def frames_of(file: File) -> list[Frame]:
    """Empty if the file does not say where its frames lie, as radiographs and ultrasound do not."""
    size, count = (file.get("Columns"), file.get("Rows")), file.frame_count
    shared = tuple(file.dataset.get("SharedFunctionalGroupsSequence") or ())
    if own := file.dataset.get("PerFrameFunctionalGroupsSequence"):
        # A file that was cut down to its first frames may still describe the rest.
        if len(own) < count or (len(own) > count and file.pixel_element.length > file.pixel_bytes + 1):
            raise ValueError(f"{file.path.name} has {count:,} frames, but describes {len(own):,}")
        frames = [_frame(file, index, size, (groups, *shared)) for index, groups in enumerate(own[:count])]
    else:
        frames = [_frame(file, 0, size, shared)] if count == 1 else []
    placed = [frame for frame in frames if frame is not None]
    if len(placed) < len(frames):
        return []
    return _tiles(placed[0]) if len(placed) == 1 and is_mosaic(file) else placed


def declared_spacing(file: File) -> list[float] | None:
    """Along x, y and z, from an enhanced file's functional groups. It may have that though its frames have no place."""
    groups = _first_groups(file)
    keywords = ("PixelSpacing", "SpacingBetweenSlices", "SliceThickness")
    pixel, *steps = (_look_up(file, groups, "PixelMeasuresSequence", keyword, 0) for keyword in keywords)
    if not (groups and pixel):
        return None
    return [abs(float(length)) or 1.0 for length in (pixel[1], pixel[0], next(filter(None, steps), 1))]


def check_orientation(file: File) -> None:
    """For a file that ITK has failed to place."""
    groups = _first_groups(file)
    if groups and not _look_up(file, groups, "PlaneOrientationSequence", "ImageOrientationPatient", None):
        raise ValueError("its frames have no ImageOrientationPatient, so their directions are unknown; export it again")


def _first_groups(file: File) -> tuple[Any, ...]:
    sequences = ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence")
    return tuple(items[0] for keyword in sequences if (items := file.dataset.get(keyword)))


def is_mosaic(file: File) -> bool:
    return "MOSAIC" in file.get("ImageType", ())


def _frame(file: File, index: int, size: tuple[int, int], groups: tuple[Any, ...]) -> Frame | None:
    def get(group: str, keyword: str, default: Any = None) -> Any:
        return _look_up(file, groups, group, keyword, default)

    position = get("PlanePositionSequence", "ImagePositionPatient")
    orientation = get("PlaneOrientationSequence", "ImageOrientationPatient")
    if not (position and orientation):
        return None
    plane = (*orientation, *get("PixelMeasuresSequence", "PixelSpacing", (1, 1)))
    slope = float(get("PixelValueTransformationSequence", "RescaleSlope", 1)) or 1.0
    intercept = float(get("PixelValueTransformationSequence", "RescaleIntercept", 0))
    return Frame(file, index, size, tuple(map(float, position)), tuple(map(float, plane)), slope, intercept, groups)


def _look_up(file: File, groups: tuple[Any, ...], group: str, keyword: str, default: Any) -> Any:
    for each in groups:
        if (items := each.get(group)) and (value := items[0].get(keyword)) not in (None, ""):
            return value
    return file.get(keyword, default)


def _tiles(whole: Frame) -> list[Frame]:
    """Only Siemens' own header tells in which direction a mosaic's slices run."""
    from nibabel.nicom.dicomwrappers import wrapper_from_data

    mosaic: Any = wrapper_from_data(whole.file.dataset)
    if not mosaic.is_mosaic:
        raise ValueError(
            f"{whole.file.path.name} is a mosaic that has lost Siemens' CSA header, which gives the order of its "
            "slices; export it again with its private tags"
        )
    rows, columns, count = mosaic.image_shape
    if not rows or not columns:
        raise ValueError(f"{whole.file.path.name} is a mosaic of {count:,} tiles, which its pixels cannot hold")
    positions = mosaic.image_position + np.outer(range(count), mosaic.slice_normal * mosaic.voxel_sizes[2])
    return [
        Frame(whole.file, index, (columns, rows), tuple(position), whole.plane, whole.slope, whole.intercept)
        for index, position in enumerate(positions)
    ]
