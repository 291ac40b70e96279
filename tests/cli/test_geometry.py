"""Units, NIfTI's two forms, the orientation of photos, and backgrounds of NaN."""

import itertools
import re
import sys
from pathlib import Path

import monai
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image, ImageOps

from fastcore.cli import scans
from fastcore.cli.scans.units import millimetres
from tests.cli.scan_files import IMAGE, LABEL, OBLIQUE, assert_equal, refused, save_scan

SPACING = (0.8, 1.25, 2.5)
PAGES = np.moveaxis(LABEL, -1, 0)


def in_nrrd(path):
    fields = {"space": "RAS", "space directions": OBLIQUE[:3, :3].T, "space origin": OBLIQUE[:3, 3]}
    nrrd.write(str(path), LABEL, fields | {"space units": ["microns"] * 3})


def in_meta_image(path):
    image = sitk.ReadImage(save_scan(path, LABEL))
    image.SetMetaData("ITK_VoxelUnits", "um")
    sitk.WriteImage(image, path)


def in_pair(path, kind=nibabel.Nifti1Pair):
    volume = kind(LABEL, OBLIQUE)
    volume.header.set_xyzt_units("micron")
    nibabel.save(volume, path)


def in_analyze(path):
    volume = nibabel.AnalyzeImage(LABEL, np.diag([*SPACING, 1]))
    volume.header["vox_units"] = b"um"
    volume.to_filename(path)


def in_imagej(path):
    metadata = {"axes": "ZYX", "spacing": 2.5, "unit": "\\u00B5m"}
    tifffile.imwrite(path, PAGES, imagej=True, resolution=(1 / 1.25, 1 / 0.8), metadata=metadata)


def in_ome(path):
    sizes = {"PhysicalSizeY": 0.8, "PhysicalSizeX": 1.25, "PhysicalSizeZ": 2500, "PhysicalSizeZUnit": "nm"}
    tifffile.imwrite(path, PAGES, ome=True, metadata={"axes": "ZYX", **sizes})


IN_MICRONS = {
    "a.nrrd": in_nrrd,
    "a.nhdr": in_nrrd,
    "per axis.nrrd": lambda path: nrrd.write(str(path), LABEL, {"spacings": SPACING, "units": ["um"] * 3}),
    "a.mha": in_meta_image,
    "pair.hdr": in_pair,
    "a.nii.bz2": lambda path: in_pair(path, nibabel.Nifti1Image),
    "analyze.hdr": in_analyze,
    "imagej.tif": in_imagej,
    "ome.tif": in_ome,
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
@pytest.mark.parametrize("name", IN_MICRONS)
def test_units_are_read_and_results_keep_them(tmp_path, name, dtype):
    IN_MICRONS[name](path := tmp_path / name)
    image = scans.read_image(path)
    assert_equal(image.voxels[0], LABEL)
    np.testing.assert_allclose(image.header.spacing, np.divide(SPACING, 1000), rtol=1e-5)
    np.testing.assert_allclose(
        nibabel.affines.voxel_sizes(image.header.former_affine), 1 if ".tif" in name else SPACING, 1e-5
    )
    scans.write_label(result := tmp_path / f"b{scans.label_ending(path)}", LABEL.astype(dtype), image.header)
    np.testing.assert_allclose(scans.read_header(result).affine, image.header.affine, rtol=1e-5)


@pytest.mark.parametrize("ending", [".nrrd", ".nii"])
def test_a_label_from_itk_which_ignores_the_unit_fits(tmp_path, ending):
    in_nrrd(path := tmp_path / "a.nrrd")
    sitk.WriteImage(sitk.ReadImage(path), label := tmp_path / f"b{ending}")
    assert_equal(scans.read_label(label, scans.read_header(path)).voxels[0], LABEL)


def test_the_spellings_of_units():
    spellings = {1e-3: "um µm μm \ufffdm micron Microns micrometre", 1: "mm millimeters", 10: "cm", 1e3: "m meter"}
    for length, names in (
        spellings | {1e-6: "nm nanometer", 1e-7: "Å angstrom", 25.4: "inch", None: "pixel ?"}
    ).items():
        assert {millimetres(name) for name in names.split()} == {length}
    with pytest.warns(UserWarning, match="'cubit', which is no known length"):
        assert millimetres("cubit") is None


def test_a_spacing_file_overrules_a_tiff_and_is_blamed_for_its_own_faults(tmp_path):
    in_imagej(path := tmp_path / "a.tif")
    (beside := tmp_path / "a.json").write_text('{"spacing": [3, 1, 2]}', "utf-16")
    assert scans.read_header(path).spacing == (1, 2, 3)
    for text, problem in {'{"spacing": [3, 1, 2],}': "is not valid JSON", '{"spacing": [3, [1]]}': "has the"}.items():
        beside.write_text(text)
        with pytest.raises(Exception, match=f"^{re.escape(str(tmp_path / 'a.json'))} {problem}"):
            scans.read_header(path)


def test_the_separate_images_of_an_ome_file_are_no_stack(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        for page in PAGES[:3]:
            file.write(page)
    with refused("3 separate OME images"):
        scans.read_image(path)


def test_a_printers_resolution_is_no_spacing(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PAGES[0], resolution=(300, 300), resolutionunit="inch")
    assert scans.read_header(tmp_path / "a.tif").spacing == (1, 1, 1)


SFORMS = {
    "stale": np.eye(4),
    "moved": nibabel.affines.from_matvec(np.eye(3), (30, 30, 30)) @ OBLIQUE,
    "mirrored": OBLIQUE @ nibabel.affines.from_matvec(np.diag([-1, 1, 1]), (6, 0, 0)),
}


@pytest.mark.parametrize(("sform", "sform_code", "qform_code"), itertools.product(SFORMS, (1, 2), (0, 1)))
def test_two_forms_are_read_as_by_monai_and_a_label_in_either_fits(tmp_path, sform, sform_code, qform_code):
    header = nibabel.Nifti1Image(LABEL, None).header
    header.set_qform(OBLIQUE, qform_code)
    header.set_sform(SFORMS[sform], sform_code)
    nibabel.save(nibabel.Nifti1Image(LABEL, None, header), path := tmp_path / "a.nii")
    like, by_itk = scans.read_header(path), sitk.ReadImage(path)
    np.testing.assert_allclose(like.spacing, by_itk.GetSpacing(), rtol=1e-5)
    if qform_code:
        np.testing.assert_allclose(like.affine, monai.transforms.LoadImage()(path).affine, atol=1e-5)
    sitk.WriteImage(by_itk, tmp_path / "itk.nii")
    scans.write_label(tmp_path / "ours.nii", LABEL, like)
    for label in (tmp_path / "itk.nii", tmp_path / "ours.nii", save_scan(tmp_path / "b.nii", LABEL, SFORMS[sform])):
        assert_equal(scans.read_label(label, like).voxels[0], LABEL)
        assert_equal(scans.read_label(path, scans.read_header(label)).voxels[0], LABEL)


@pytest.mark.parametrize("code", range(1, 9))
@pytest.mark.parametrize("ending", [".jpg", ".png", ".tif"])
def test_a_photo_is_read_as_viewers_show_it(tmp_path, ending, code):
    exif = Image.Exif()
    exif[0x0112] = code
    Image.fromarray(60 * LABEL[..., :3]).save(path := tmp_path / f"a{ending}", exif=exif)
    image = scans.read_image(path)
    with Image.open(path) as picture:
        assert_equal(image.voxels[..., 0], np.moveaxis(np.array(ImageOps.exif_transpose(picture)), -1, 0))
    assert image.header.shape == image.voxels.shape[1:]


def test_a_mask_that_fits_only_the_stored_pixels_turns_with_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PAGES[0]).save(tmp_path / "a.png", exif=exif)
    image = scans.read_image(tmp_path / "a.png")
    for mask in (PAGES[0], np.rot90(PAGES[0], -1)):
        Image.fromarray(mask).save(tmp_path / "mask.png")
        assert_equal(scans.read_label(tmp_path / "mask.png", image.header).voxels, image.voxels)


@pytest.mark.parametrize(("dtype", "white"), [(bool, 1), (np.uint8, 255), (np.uint16, 65535)])
def test_min_is_white_inverts_an_image_but_not_a_label(tmp_path, dtype, white):
    tifffile.imwrite(path := tmp_path / "a.tif", PAGES.astype(dtype), photometric="miniswhite")
    np.testing.assert_array_equal(scans.read_image(path).voxels[0], white - LABEL.astype(dtype).astype(int))
    np.testing.assert_array_equal(scans.read_label(path).voxels[0], LABEL.astype(dtype))


def test_nan_is_zero_as_a_background_and_else_refused(tmp_path):
    inside = np.pad(np.ones((5, 4, 3), bool), 1)
    path = save_scan(tmp_path / "a.nii", np.where(inside, IMAGE, np.nan))
    assert_equal(scans.read_image(path).voxels[0], (IMAGE * inside).astype(np.float32))
    assert_equal(scans.read_label(path).voxels[0], IMAGE * inside)
    for bad in (np.where(inside, np.nan, IMAGE), np.where(inside, np.inf, np.nan)):
        with refused("contains NaN or infinite values"):
            scans.read_image(save_scan(path, bad))


def test_minc2_is_read_and_without_h5py_is_only_its_own_cases_fault(monkeypatch):
    path = Path(nibabel.__file__).parent / "tests/data/small.mnc"
    np.testing.assert_allclose(scans.read_image(path).voxels[0], nibabel.load(path).get_fdata(), rtol=1e-6)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with refused("small.mnc needs h5py"):
        scans.read_image(path)


@pytest.mark.parametrize("name", ["a.nii", "a.hdr"])
def test_a_missing_pixdim_does_not_overrule_the_sform(tmp_path, name):
    nibabel.save(nibabel.Nifti1Image(LABEL, OBLIQUE, dtype=LABEL.dtype), path := tmp_path / name)
    stored = path.read_bytes()
    path.write_bytes(stored[:80] + bytes(12) + stored[92:])  # pixdim[1:4], which nibabel would repair as it writes
    np.testing.assert_allclose(scans.read_header(path).affine, OBLIQUE, atol=1e-5)
