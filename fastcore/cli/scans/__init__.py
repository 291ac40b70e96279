"""Users' image and label files: finding, reading, aligning and writing them.

Whatever the format, voxels have the shape (channels, x, y, z), and an affine maps (x, y, z) to millimetres in RAS. A 2D
file has one slice along z. A picture's x counts its rows, y its columns and z its pages. Arrays keep the order in which
the file stores them, so their strides can be anything, and negative after `align`.

A file that cannot be used raises a `UserError` of one line, which starts with the file's path. Every function may be
called from several threads at once.
"""

from fastcore.cli.scans.alignment import align, check_alignment, scoring_grid
from fastcore.cli.scans.finding import CaseFiles, find_images, find_scans, other_files, split_channel
from fastcore.cli.scans.formats import ENDINGS, label_ending, split_ending
from fastcore.cli.scans.header import MAX_CHANNELS, MAX_VALUES, Header, Scan
from fastcore.cli.scans.reading import check_label, read_header, read_image, read_label
from fastcore.cli.scans.values import label_values, narrowest_dtype, number_labels
from fastcore.cli.scans.writing import write_label

__all__ = [
    "ENDINGS",
    "MAX_CHANNELS",
    "MAX_VALUES",
    "CaseFiles",
    "Header",
    "Scan",
    "align",
    "check_alignment",
    "check_label",
    "find_images",
    "find_scans",
    "label_ending",
    "label_values",
    "narrowest_dtype",
    "number_labels",
    "other_files",
    "read_header",
    "read_image",
    "read_label",
    "scoring_grid",
    "split_channel",
    "split_ending",
    "write_label",
]
