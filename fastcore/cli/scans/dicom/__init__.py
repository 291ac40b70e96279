"""DICOM: a folder with one series, or one file. pydicom reads each header once, and files are decoded on threads."""

from fastcore.cli.scans.dicom.files import lone_images
from fastcore.cli.scans.dicom.reading import read_header, read_voxels
from fastcore.cli.scans.dicom.segmentation import on_slices_of, read_layers

__all__ = ["lone_images", "on_slices_of", "read_header", "read_layers", "read_voxels"]
