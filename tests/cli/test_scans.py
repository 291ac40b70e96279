"""Finding, reading, aligning and writing users' scans."""

import gzip
import itertools
import json
import os
import re
import struct
import sys
import tracemalloc
import unicodedata

import imagecodecs
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastcore.cli import scans
from fastcore.cli.common.errors import UserError
from tests.cli.scan_files import (
    IMAGE,
    LABEL,
    OBLIQUE,
    RNG,
    TILTED,
    assert_equal,
    refused,
    reoriented,
    save_scan,
    save_series,
)

VOLUME_ENDINGS = [".nii.gz", ".NII", ".nrrd", ".nhdr", ".mha", ".mhd", ".mgz", ""]


@pytest.mark.parametrize("ending", VOLUME_ENDINGS)
def test_a_volume_is_read_and_its_label_written_on_the_same_grid(tmp_path, ending):
    path = save_scan(tmp_path / f"é 1{ending}", IMAGE)
    image = scans.read_image(path)
    assert_equal(image.voxels, IMAGE[None].astype(np.float32 if ending == ".mgz" else np.int16))  # as stored
    np.testing.assert_allclose(scans.read_header(path).affine, OBLIQUE, atol=1e-4)

    (out := tmp_path / "out").mkdir()
    target = out / f"é 1{scans.label_ending(path)}"
    scans.write_label(target, LABEL, image.header)
    written = scans.read_label(target)
    assert_equal(written.voxels, LABEL[None])
    np.testing.assert_allclose(written.header.affine, OBLIQUE, atol=1e-4)
    assert len(list(out.iterdir())) == (2 if ending in (".nhdr", ".mhd") else 1)
    if ".nii" in target.name:
        assert_equal(np.asarray(nibabel.load(target).dataobj), LABEL)


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".mha"])
def test_channels_in_one_file_or_in_several(tmp_path, ending):
    both = np.stack([IMAGE, -IMAGE], -1)
    image = scans.read_image(save_scan(tmp_path / f"both{ending}", both))
    assert_equal(image.voxels, np.moveaxis(both, -1, 0))
    second = save_scan(tmp_path / f"b{ending}", *reoriented(-IMAGE, OBLIQUE, [[2, -1], [0, 1], [1, 1]]))
    assert_equal(scans.read_image([save_scan(tmp_path / "a.nii", IMAGE), second]).voxels, image.voxels)
    scans.write_label(tmp_path / f"label{ending}", LABEL, image.header)
    assert_equal(scans.read_label(tmp_path / f"label{ending}", image.header).voxels, LABEL[None])


def test_every_orientation_is_aligned_exactly(tmp_path):
    like = scans.read_header(save_scan(tmp_path / "image.nrrd", IMAGE))
    for order, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        path = save_scan(tmp_path / "label.nii", *reoriented(LABEL, OBLIQUE, np.transpose([order, signs])))
        assert_equal(scans.read_label(path, like).voxels, LABEL[None])


MISPLACED = {
    "its origin is shifted by 2.5 mm": (LABEL, OBLIQUE @ nibabel.affines.from_matvec(np.eye(3), (0, 0, 1))),
    "its spacing is (0.8, 1.25, 5) mm against (0.8, 1.25, 2.5)": (LABEL, OBLIQUE @ np.diag([1, 1, 2, 1])),
    "rotated by 10 degrees": (
        LABEL,
        nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(np.pi / 18)) @ OBLIQUE,
    ),
    "has shape (7, 6, 4), but": (LABEL[..., :4], OBLIQUE),
}


@pytest.mark.parametrize("message", MISPLACED)
def test_a_label_on_another_grid_names_the_difference(tmp_path, message):
    like = scans.read_header(save_scan(tmp_path / "image.nii", IMAGE))
    with refused(message):
        scans.read_label(save_scan(tmp_path / "label.nii", *MISPLACED[message]), like)


def test_a_segmentation_that_slicer_cropped_is_padded(tmp_path):
    like = scans.read_header(save_scan(tmp_path / "image.nii", IMAGE))
    affine = OBLIQUE @ nibabel.affines.from_matvec(np.eye(3), (2, 0, 1))
    path = save_scan(tmp_path / "a.seg.nrrd", *reoriented(LABEL[2:5, :, 1:], affine, [[1, -1], [0, -1], [2, 1]]))
    assert_equal(scans.read_label(path, like).voxels[0], np.pad(LABEL[2:5, :, 1:], [(2, 2), (0, 0), (1, 0)]))


def test_files_without_a_position_are_matched_by_index(tmp_path):
    like = scans.read_header(save_scan(tmp_path / "image.nii", IMAGE))
    assert_equal(scans.read_label(save_scan(tmp_path / "label.nii", LABEL, None), like).voxels[0], LABEL)
    radiograph = scans.read_header(save_scan(tmp_path / "radiograph", IMAGE[:6, :, :1]))
    Image.fromarray(LABEL[:6, :, 0].T).save(tmp_path / "mask.png")
    assert_equal(scans.read_label(tmp_path / "mask.png", radiograph).voxels[0], LABEL[:6, :, :1])


def test_nifti_scaling_byte_order_units_and_both_forms(tmp_path):
    header = nibabel.Nifti2Header(endianness=">")
    header.set_data_dtype(np.int16)
    volume = nibabel.Nifti2Image(IMAGE / 7 + 3, OBLIQUE, header)
    volume.set_qform(np.diag([2.0, 3, 4, 1]), "scanner")
    volume.set_sform(OBLIQUE, "mni")
    volume.header.set_xyzt_units("micron")
    nibabel.save(volume, path := tmp_path / "a.nii.gz")
    image, source = scans.read_image(path), nibabel.load(path)
    assert image.voxels.dtype == np.float32
    np.testing.assert_allclose(image.voxels[0], source.get_fdata(), atol=1e-4)
    np.testing.assert_allclose(image.header.spacing, [0.002, 0.003, 0.004])  # pixdim's, as in MONAI and ITK
    scans.write_label(tmp_path / "b.nii.gz", LABEL.astype(np.int16) * 300, image.header)
    written = nibabel.load(tmp_path / "b.nii.gz")
    assert_equal(written.get_fdata(), LABEL * 300.0)
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(getattr(written, form)(coded=True), getattr(source, form)(coded=True))


def test_nifti_in_colour_and_with_a_quaternion_past_one(tmp_path):
    colours = np.zeros(LABEL.shape, [(name, "u1") for name in "RGB"])
    colours["G"] = LABEL
    header = nibabel.Nifti1Image(colours, None).header
    header["qform_code"], header["quatern_c"], header["vox_offset"] = 1, 1.0000004, 352
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4) + colours.tobytes("F"))
    image = scans.read_image(tmp_path / "a.nii")
    assert_equal(image.voxels, np.stack([LABEL * 0, LABEL, LABEL * 0]))
    np.testing.assert_allclose(image.header.affine, np.diag([-1, 1, -1, 1]), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("stored", [1, 2, 3, 4])
@pytest.mark.parametrize("ending", [".png", ".tif"])
def test_pictures_keep_all_bits_and_alpha_if_it_is_declared(tmp_path, ending, stored, dtype):
    pixels, path = RNG.integers(np.iinfo(dtype).max, size=(7, 6, stored), dtype=dtype), tmp_path / f"a{ending}"
    if ending == ".png":
        path.write_bytes(imagecodecs.png_encode(pixels.squeeze()))
    else:
        options = {"photometric": "rgb" if stored > 2 else "minisblack", "extrasamples": [2] * (1 - stored % 2)}
        tifffile.imwrite(path, pixels.squeeze(), compression="lzw", **options)
    expected = np.moveaxis(pixels, -1, 0)[..., None]
    assert_equal(scans.read_image(path, stored).voxels, expected)
    assert_equal(scans.read_image(path).voxels, expected[: stored - 1 + stored % 2])


@pytest.mark.parametrize("ending", [".png", ".bmp", ".tiff"])
def test_a_palette_colours_an_image_but_not_a_label(tmp_path, ending):
    palette, picture = RNG.integers(256, size=(4, 3), dtype=np.uint8), Image.fromarray(LABEL[..., 0])
    picture.putpalette(palette.tobytes())
    picture.save(path := tmp_path / f"a{ending}")
    image = scans.read_image(path)
    assert_equal(image.voxels, palette.T[:, LABEL[..., :1]])
    assert_equal(scans.read_label(path).voxels[0], LABEL[..., :1])
    scans.write_label(tmp_path / f"b{ending}", LABEL[..., 1:2], image.header)
    assert_equal(np.asarray(Image.open(tmp_path / f"b{ending}")), LABEL[..., 1])


@pytest.mark.parametrize("writer", ["pillow", "imagej", "by page"])
def test_tiff_stacks(tmp_path, writer):
    pages, path = np.moveaxis(LABEL, -1, 0), tmp_path / "a_0000.tif"
    if writer == "pillow":
        Image.fromarray(pages[0]).save(path, save_all=True, append_images=[Image.fromarray(page) for page in pages[1:]])
    elif writer == "imagej":
        tifffile.imwrite(path, pages, imagej=True, metadata={"axes": "ZYX"})
    else:
        for page in pages:
            tifffile.imwrite(path, page, append=True)
    (tmp_path / "a.json").write_text(json.dumps({"spacing": [3, 1, 2]}))
    image = scans.read_image(path)
    assert_equal(image.voxels, LABEL[None])
    assert image.header.spacing == (1, 2, 3)
    scans.write_label(tmp_path / "b.tif", LABEL, image.header)
    assert_equal(tifffile.imread(tmp_path / "b.tif"), pages)


def test_a_tilted_gantry_shears_the_affine(tmp_path):
    image = scans.read_image(save_series(tmp_path, IMAGE, TILTED, ending=""))
    assert_equal(image.voxels[0], IMAGE)
    np.testing.assert_allclose(image.header.affine, TILTED, atol=1e-6)


BAD_SERIES = {
    "from 2.5 to 5 mm apart": lambda files: files[2].unlink(),
    "is damaged or is not an image": lambda files: files[0].write_bytes(b"junk"),
    "it holds 2 series": lambda files: save_series(files[0].parent, IMAGE, OBLIQUE, "1.2.3.5"),
}


@pytest.mark.parametrize("message", BAD_SERIES)
def test_a_bad_series(tmp_path, message):
    (frames,) = scans.read_header(save_series(tmp_path, IMAGE, OBLIQUE)).source
    BAD_SERIES[message]([frame.file.path for frame in frames])
    with refused(message):
        scans.read_image(tmp_path)


@pytest.mark.parametrize("ending", [".nii.gz", ".nii", ".nrrd", ".mha", ".png", ".tif"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.6, 0.9])
def test_a_file_that_is_cut_short_is_refused_in_one_line(tmp_path, ending, kept):
    noise, path = RNG.integers(256, size=(40, 40, 8), dtype=np.uint8), tmp_path / f"a{ending}"
    if ending in (".png", ".tif"):
        pages = [Image.fromarray(page) for page in noise.T]
        pages[0].save(path, save_all=ending == ".tif", append_images=pages[1:] if ending == ".tif" else [])
    else:
        save_scan(path, noise)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UserError, match=rf"^{re.escape(str(path))} is not a readable [\w ]+: \S.*$"):
        scans.read_image(path)


@pytest.mark.parametrize("size", [1000, 32767])
@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".mha", ".mhd"])
def test_a_false_header_is_refused_before_memory_is_taken(tmp_path, ending, size):
    path = tmp_path / f"a{ending}"
    if ".nii" in ending:
        raw = bytearray(nibabel.Nifti1Image(IMAGE, OBLIQUE).to_bytes())
        raw[42:48] = struct.pack("<3h", size, size, size)
        path.write_bytes(gzip.compress(raw) if ending == ".nii.gz" else raw)
    else:
        save_scan(path, IMAGE)
        path.write_bytes(path.read_bytes().replace(b"7 6 5", b"%d %d %d" % (size, size, size)))
    with pytest.raises(UserError, match=r"its header needs [\d,]+ bytes|the limits are"):
        scans.read_header(path)


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
def test_raw_voxels_must_all_be_in_the_file(tmp_path, ending):
    sitk.WriteImage(sitk.GetImageFromArray(IMAGE.T), path := tmp_path / f"a{ending}")
    path.write_bytes(path.read_bytes().replace(b"7 6 5", b"7 6 500"))
    with refused("its header needs 21,000 bytes"):
        scans.read_header(path)


@pytest.mark.parametrize("ending", [".mha", ".nrrd"])
def test_itks_endings_in_upper_case(tmp_path, ending):
    image = scans.read_image(save_scan(tmp_path / f"a{ending}", IMAGE).rename(tmp_path / f"b{ending.upper()}"))
    scans.write_label(path := tmp_path / f"c{ending.upper()}", LABEL, image.header)
    assert_equal(image.voxels[0], IMAGE)
    assert_equal(scans.read_label(path).voxels[0], LABEL)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
@pytest.mark.parametrize("ending", [".nrrd", ""])
def test_a_latin_1_name_is_refused_before_it_can_abort_itk(tmp_path, ending):
    save_scan(tmp_path / f"a{ending}", IMAGE).rename(tmp_path / os.fsdecode(b"M\xfcller" + ending.encode()))
    (case,) = scans.find_scans(tmp_path)
    with refused("its path is not valid UTF-8"):
        scans.read_image(case.paths)


def test_a_jpeg_is_no_label(tmp_path):
    Image.fromarray(LABEL[..., 0]).save(tmp_path / "a.jpg")
    with refused("save labels as PNG"):
        scans.read_label(tmp_path / "a.jpg")


def test_what_follows_the_voxels_takes_no_memory(tmp_path):
    path = tmp_path / "a.nii.gz"
    path.write_bytes(gzip.compress(nibabel.Nifti1Image(IMAGE, OBLIQUE).to_bytes() + bytes(2**24), 1))
    tracemalloc.start()
    voxels, peak = scans.read_image(path).voxels, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_equal(voxels[0], IMAGE)
    assert peak < 2**22


BAD_LABELS = {
    "contains the value 0.5": LABEL % 2 / np.float32(2),
    "contains NaN": np.where(LABEL, 1, np.nan),
    "has 2 channels": np.stack([LABEL, LABEL + 1], -1),
    "holds complex64": LABEL.astype(np.complex64),
    "too large for a label": LABEL * 1e30,
}


@pytest.mark.parametrize("message", BAD_LABELS)
def test_bad_label_values(tmp_path, message):
    with refused(message):
        scans.read_label(save_scan(tmp_path / "a.nii", BAD_LABELS[message]))


@pytest.mark.parametrize("stored", [np.float64, np.int64, np.uint32])
def test_large_label_values_stay_apart(tmp_path, stored):
    values = np.array([0, 1, 484682470, 484682475], np.int32)[LABEL]
    assert_equal(scans.read_label(save_scan(tmp_path / "a.nii", values.astype(stored))).voxels[0], values)


@given(st.sampled_from([np.uint8, np.int16, np.int32]), st.lists(st.integers(-300, 300), unique=True), st.randoms())
def test_numbering_labels(dtype, values, random):
    voxels = np.array(random.choices([*values, 0, 7], k=24)).astype(dtype).reshape(2, 3, 4).T[::-1]
    expected = [values.index(value) + 1 if value in values else 0 for value in voxels.ravel().tolist()]
    assert scans.number_labels(voxels, values).ravel().tolist() == expected
    assert scans.label_values(voxels) == np.unique(voxels).tolist()


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    Image.fromarray(LABEL[..., 0]).save(path := tmp_path / "a.png")
    before = path.read_bytes()
    with refused("holds values from 0 to 65535"):
        scans.write_label(path, LABEL[..., :1] * np.int32(70000), scans.read_header(path))
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


FOUND = [
    (1, "a_0000 b_0000 c", {"a": "a_0000", "b": "b_0000", "c": "c"}),
    (1, "amos_0000 amos_0001 amos_0004", {name: name for name in ("amos_0000", "amos_0001", "amos_0004")}),
    (1, "a_0000 a_0001 b_0000 b_0001", {"a": "a_0000 a_0001", "b": "b_0000 b_0001"}),
    (2, "a_0000 a_0001 b_0001 c_0000", {name: f"{name}_0000 {name}_0001" for name in "abc"}),
]


@pytest.mark.parametrize(("channels", "stems", "expected"), FOUND)
def test_channel_suffixes_and_numbered_cases(tmp_path, channels, stems, expected):
    for stem in stems.split():
        save_scan(tmp_path / f"{stem}.nii", LABEL)
    found = scans.find_images(tmp_path, channels)
    assert {case.name: " ".join(path.stem for path in case.paths) for case in found} == expected


def test_finding_files_and_series(tmp_path):
    for name in ("a_0000.nii", "a_0001.nii", unicodedata.normalize("NFD", "é.1.mhd"), "patient/study"):
        save_scan(tmp_path / name, IMAGE)
    for name in ("._a.nii", ".DS_Store", "notes.txt", "patient/README"):
        (tmp_path / name).write_bytes(b"junk")
    assert [case.name for case in scans.find_scans(tmp_path)] == ["a_0000", "a_0001", "patient_study", "é.1"]
    assert [case.name for case in scans.find_scans(tmp_path / "patient/study")] == ["study"]
    (case,) = scans.find_images(tmp_path / "a_0001.nii", 2)
    assert case == scans.CaseFiles("a", (tmp_path / "a_0000.nii", tmp_path / "a_0001.nii"))
