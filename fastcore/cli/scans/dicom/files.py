"""Reads the headers of DICOM files, and picks the images of a series from among the other files of its folder."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydicom
from pydicom import uid
from pydicom.datadict import tag_for_keyword
from pydicom.dataelem import RawDataElement, convert_raw_data_element

from fastcore.cli.scans.formats import DICOM_FILE, starts_as_dicom

PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
IMAGE, OVERVIEW, DOSE, SEGMENTATION = range(4)  # a folder is read as the first of these kinds that it holds
_UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass(frozen=True, eq=False)
class File:
    path: Path
    dataset: pydicom.FileDataset  # without its pixels

    def get(self, keyword: str, default: Any = None) -> Any:
        """A number, code or UID. Slices share most of theirs, and converting them costs as much as reading a file."""
        element: Any = self.dataset.get_item(tag_for_keyword(keyword) or 0)
        if isinstance(element, RawDataElement):
            element = _converted(RawDataElement(*element[:4], 0, *element[5:]))  # less its place in the file
        return default if element is None or element.value in (None, "") else element.value

    @property
    def syntax(self) -> uid.UID:
        return self.dataset.file_meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian

    @functools.cached_property
    def kind(self) -> int:
        if "SegmentSequence" in self.dataset:
            return SEGMENTATION
        if self.get("Modality") == "RTDOSE":
            return DOSE
        is_screenshot = self.get("SOPClassUID") == uid.SecondaryCaptureImageStorage and not self.has_position
        return OVERVIEW if is_screenshot or "LOCALIZER" in self.get("ImageType", ()) else IMAGE

    @property
    def has_position(self) -> bool:
        return bool(self.get("ImagePositionPatient") and self.get("ImageOrientationPatient"))

    @functools.cached_property
    def pixel_keyword(self) -> str | None:
        return next((keyword for keyword in PIXEL_KEYWORDS if keyword in self.dataset), None)

    @property
    def frame_count(self) -> int:
        return int(self.get("NumberOfFrames") or 1)

    @property
    def pixel_bytes(self) -> int:
        """What its pixels take uncompressed, with one sample each."""
        return self.frame_count * math.prod(self.get(each, 1) for each in ("Rows", "Columns", "BitsAllocated")) // 8

    @property
    def pixel_element(self) -> Any:
        """Where the pixels lie in the file."""
        return self.dataset.get_item(self.pixel_keyword or "", keep_deferred=True)


_converted = functools.lru_cache(256)(convert_raw_data_element)


def read_file(path: Path) -> File | None:
    """None for a sound file that holds no image, such as a structure set or a DICOMDIR."""
    try:
        if not starts_as_dicom(path):
            raise ValueError("it does not start as DICOM does")
        file = File(path, pydicom.dcmread(path, defer_size=1024, force=True))
        if file.pixel_keyword:
            _check_length(file)
            return file
        stored_class = file.dataset.file_meta.get("MediaStorageSOPClassUID") or file.get("SOPClassUID")
        if not (stored_class and len(file.dataset)) or re.search("(Image|Segmentation) Storage", stored_class.name):
            raise ValueError("it ends before its pixels")
        return None
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # pydicom has many ways to refuse a file
        raise _damaged(path, str(error)) from None


def lone_images(paths: list[Path], segmentations: bool, is_top: bool) -> list[Path] | None:
    """Of a folder's files, those that are each a case, as radiographs are. None if the folder is one case.

    Only as many headers are read as it takes to tell: for a series, two.
    """
    kinds, seen, has_volume = {}, set(), False
    for path in paths:
        try:
            file = read_file(path)
        except (ValueError, OSError):  # reported when its case is read
            kinds[path] = IMAGE
            continue
        if file is None or (file.kind == SEGMENTATION and not segmentations):
            continue
        if file.kind != SEGMENTATION and file.get("SeriesInstanceUID") in seen:
            return None
        kinds[path] = file.kind
        has_volume |= file.kind == IMAGE and "PerFrameFunctionalGroupsSequence" in file.dataset
        seen.add(file.get("SeriesInstanceUID"))
    if not has_volume:  # radiographs may be stored as screenshots are
        kinds = {path: IMAGE if kind == OVERVIEW else kind for path, kind in kinds.items()}
    best = min(kinds.values(), default=IMAGE)
    images = [path for path, kind in kinds.items() if kind == best]
    # One image is named by its folder, as a series is. In the folder of all the labels, a segmentation keeps its name.
    return None if len(images) == 1 and not (best == SEGMENTATION and is_top) else images


def read_series(folder: Path) -> list[File]:
    paths = sorted(each for each in folder.iterdir() if each.name[0] != "." and each.is_file())
    is_dicom = {path: path.name.lower().endswith(DICOM_FILE.endings) or starts_as_dicom(path) for path in paths}
    files = [file for path in paths if is_dicom[path] and (file := read_file(path))]
    # A slice that has lost its start and has no ending shows only by its name.
    names = {_without_numbers(file.path) for file in files}
    if stray := next((path for path in paths if not is_dicom[path] and _without_numbers(path) in names), None):
        raise _damaged(stray, "it is named as the slices are")
    best = min((file.kind for file in files), default=IMAGE)
    files = [file for file in files if file.kind == best]
    if (count := len({file.get("SeriesInstanceUID") for file in files})) != 1:
        raise ValueError(f"it holds {count or 'no'} series of DICOM images; give each series a folder of its own")
    return files


def _check_length(file: File) -> None:
    """Before any memory is set aside for what the header claims."""
    element, is_deflated = file.pixel_element, file.syntax == uid.DeflatedExplicitVRLittleEndian
    if element.length == _UNDEFINED_LENGTH:  # compressed frames, whose end pydicom has found
        return
    held = element.length if is_deflated else min(element.length, file.path.stat().st_size - element.value_tell)
    if held < file.pixel_bytes:
        raise ValueError(f"its header needs {file.pixel_bytes:,} bytes of pixels, and it has {held:,}")


def _damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path.name} is damaged or is not an image ({reason}); replace it, or move it out of the folder")


def _without_numbers(path: Path) -> str:
    return re.sub("[0-9a-fA-F]+", "0", path.name)
