"""Reading a DICOM series as the predict command does, from its folder to its voxels, beside SimpleITK."""

import functools
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk
from pydicom import uid

from benchmarks.scans import ct_files, folder
from fastcore.cli import scans
from tests.cli.dicom_files import save, slices

TITLE = "Reading a DICOM series, from its folder to its voxels"
DEVICES = ["cpu"]
CASES = {
    "A CT of 500 slices of 512x512": uid.ExplicitVRLittleEndian,
    "A CT of 500 slices of 512x512, as lossless JPEG": uid.JPEGLosslessSV1,
}
CONTENDERS = ["fastcore", "SimpleITK"]
TURNS = 3
SLICES, PRIVATE_TAGS = 500, 150


@functools.cache
def series(syntax):
    ct, path = nibabel.load(ct_files((512, 512, 20))["image"]), Path(folder.name, syntax)
    stored = (np.asarray(ct.dataobj) + 1024).clip(0)[..., np.arange(SLICES) % ct.shape[2]]
    for number, dataset in enumerate(slices(stored, ct.affine, syntax=syntax, RescaleSlope=1, RescaleIntercept=-1024)):
        block = dataset.private_block(0x0019, "A SCANNER", create=True)
        for offset in range(PRIVATE_TAGS):
            block.add_new(offset, "DS", offset)
        save(path / f"{number}.dcm", dataset)
    return path


def with_fastcore(path):
    (case,) = scans.find_images(path, 1)
    return scans.read_image(scans.read_header(case.paths, 1))


def with_simpleitk(path):
    reader = sitk.ImageSeriesReader()
    reader.SetFileNames(reader.GetGDCMSeriesFileNames(str(path)))
    return reader.Execute()


@functools.cache
def checked(syntax):
    path = series(syntax)
    ours, theirs = with_fastcore(path), with_simpleitk(path)
    assert np.array_equal(ours.voxels[0].T, sitk.GetArrayViewFromImage(theirs))
    np.testing.assert_allclose(ours.header.spacing, theirs.GetSpacing(), rtol=1e-5)
    return path


def test_reading_a_series(race, entry):
    case, _, contender = entry
    race(functools.partial(with_fastcore if contender == "fastcore" else with_simpleitk, checked(CASES[case])))
