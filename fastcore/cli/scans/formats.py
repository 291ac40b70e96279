"""Tells a file's format from its name."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from fastcore.cli.common.errors import UserError


@dataclass(frozen=True)
class Format:
    name: str  # as an error calls it
    module_name: str
    endings: tuple[str, ...]
    writable: bool = True
    picture: bool = False  # its axes are rows, columns and pages

    @property
    def module(self) -> ModuleType:
        """Has `read_header(path)`, `read_voxels(header, label)` and, if writable, `write(path, values, like)`.

        It is imported on first use, so that users of NIfTI do not wait for SimpleITK.
        """
        return import_module(f"fastcore.cli.scans.{self.module_name}")


NIFTI = Format("NIfTI file", "nifti", (".nii.gz", ".nii"))
DICOM_SERIES = Format("DICOM series", "dicom", (), writable=False)
DICOM_FILE = Format("DICOM file", "dicom", (".dcm", ".dicom", ".ima"), writable=False)
OTHER_VOLUME = Format("volume", "other_volumes", (".mgz", ".mgh", ".mnc", ".hdr", ".nii.bz2"), writable=False)
_FORMATS = (
    NIFTI,
    Format("NRRD file", "itk", (".seg.nrrd", ".nrrd", ".nhdr")),
    Format("MetaImage file", "itk", (".mha", ".mhd")),
    Format("picture", "pictures", (".png", ".bmp"), picture=True),
    Format("picture", "pictures", (".jpg", ".jpeg"), writable=False, picture=True),
    Format("TIFF file", "tiff", (".tif", ".tiff"), picture=True),
    DICOM_FILE,
    OTHER_VOLUME,
)
_BY_ENDING = {ending: each for each in _FORMATS for ending in each.endings}
ENDINGS = tuple(_BY_ENDING)
# Files that lie beside scans
COMPANIONS = (".json", ".txt", ".csv", ".md", ".raw", ".zraw", ".raw.gz", ".img", ".img.gz", ".db", ".ini")
# A low tag of group 2 or 8, in either byte order, and then its VR or a short length
_FIRST_TAG = re.compile(rb"(?s)([\x02\x08]\x00[\x00-\x18]\x00|\x00\x08\x00[\x00-\x18])([A-Z]{2}|.\x00{3})")


def split_ending(name: str) -> tuple[str, str]:
    """Split "a.b.NII.gz" into "a.b" and ".NII.gz". The ending is "" unless it is one of ENDINGS, in either case."""
    length = next((len(ending) for ending in ENDINGS if name.lower().endswith(ending)), 0)
    return name[: len(name) - length], name[len(name) - length :]


def format_of(path: Path) -> Format:
    if path.is_dir():
        return DICOM_SERIES
    if ending := split_ending(path.name)[1]:
        return _BY_ENDING[ending.lower()]
    if path.name.lower().endswith((".img", ".img.gz")):  # the other half of an Analyze pair, which a list may name
        return DICOM_FILE if starts_as_dicom(path) else OTHER_VOLUME
    raise UserError(f"{path} has an unknown ending; expected a folder of DICOM files, or one of {', '.join(ENDINGS)}")


def starts_as_dicom(path: Path) -> bool:
    """A slice can have any name. An old one has no preamble, and then raw voxels could pass for it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or (not path.name.lower().endswith(COMPANIONS) and bool(_FIRST_TAG.match(start)))


def label_ending(image: Path) -> str:
    """The ending for this image's label map: its own, unless the format is only read, as DICOM and JPEG are."""
    stored = format_of(image)
    return split_ending(image.name)[1] if stored.writable else ".png" if stored.picture else ".nii.gz"
