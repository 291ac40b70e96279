"""Writes scans in each format, without fastcore's own writer."""

import locale
import re

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from fastcore.cli.common.errors import UserError

LPS = np.diag([-1.0, -1, 1, 1])
OBLIQUE = nibabel.affines.from_matvec(
    nibabel.eulerangles.euler2mat(0.2, 0.1, -0.15) * (-0.8, -1.25, 2.5), (31.0, -17.5, 120.25)
)
TILTED = np.array([[-1.0, 0, 0, 5], [0, -1, 0.5, 6], [0, 0, 2, 7], [0, 0, 0, 1]])
RNG = np.random.default_rng(0)
IMAGE = RNG.integers(-1000, 1000, (7, 6, 5), dtype=np.int16)
LABEL = RNG.integers(4, size=IMAGE.shape, dtype=np.uint8)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def refused(message):
    return pytest.raises(UserError, match=re.escape(message))


def save_scan(path, voxels, affine=OBLIQUE):
    """`voxels` is (x, y, z), or (x, y, z, channels). A path without an ending becomes a DICOM series."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name.lower() or path.suffix == ".mgz":
        nibabel.save(nibabel.Nifti1Image(voxels, affine, dtype=voxels.dtype), path)
    elif not path.suffix:
        save_series(path, voxels, affine)
    else:
        image = sitk.GetImageFromArray(voxels.swapaxes(0, 2), isVector=voxels.ndim == 4)
        spacing = nibabel.affines.voxel_sizes(affine)
        image.SetSpacing(spacing.tolist())
        image.SetOrigin((LPS @ affine)[:3, 3].tolist())
        image.SetDirection(((LPS @ affine)[:3, :3] / spacing).ravel().tolist())
        sitk.WriteImage(image, str(path), useCompression=True)
    return path


def save_series(folder, voxels, affine, series="1.2.3.4", ending=".dcm"):
    """The files' names are not in the order of their slices."""
    folder.mkdir(parents=True, exist_ok=True)
    lps, spacing = LPS @ affine, nibabel.affines.voxel_sizes(affine)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    for z, number in enumerate(np.random.default_rng(0).permutation(voxels.shape[2])):
        image = sitk.GetImageFromArray(voxels[:, :, z].T)
        image.SetSpacing(spacing[:2].tolist())
        tags = {
            "0008|0060": "CT",
            "0020|000d": "1.2.3",
            "0020|000e": series,
            "0020|0032": "\\".join(f"{value:.6f}" for value in (lps @ (0, 0, z, 1))[:3]),
            "0020|0037": "\\".join(f"{value:.8f}" for value in (lps[:3, :2] / spacing[:2]).T.ravel()),
        }
        for tag, value in tags.items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"IM{series[-1]}{number}{ending}"))
        writer.Execute(image)
    locale.setlocale(locale.LC_CTYPE, "")  # the writer leaves it at "C", so that later tests would read text as ASCII
    return folder


def reoriented(voxels, affine, orientation):
    """The same anatomy, stored with its axes in another order."""
    turned = nibabel.orientations.apply_orientation(voxels, orientation)
    return turned, affine @ nibabel.orientations.inv_ornt_aff(orientation, voxels.shape)
