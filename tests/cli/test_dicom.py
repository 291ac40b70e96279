"""DICOM images as scanners write them."""

import gzip
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from fastcore.cli import scans
from tests.cli.dicom_files import ENCODERS, enhanced, instance, item, save, save_all, segmentation, slices
from tests.cli.scan_files import IMAGE, LABEL, LPS, OBLIQUE, TILTED, assert_equal, refused

NIBABELS = Path(nibabel.__file__).parent / "nicom/tests/data"
ACROSS = OBLIQUE[:, [0, 2, 1, 3]]


def assert_reads_as(path, voxels, affine=OBLIQUE):
    image = scans.read_image(path)
    np.testing.assert_allclose(image.voxels, voxels.reshape(-1, *voxels.shape[-3:]), atol=1e-3)
    np.testing.assert_allclose(image.header.affine, affine, atol=1e-4)


@pytest.mark.parametrize("rescale", [None, (1, 0), (1, -1024), (1, 5), (2, -7), (-1, 0), (0.37, 1.5)], ids=str)
@pytest.mark.parametrize(("dtype", "bits"), [("i2", 16), ("u2", 16), ("u2", 12), ("i2", 12), ("u1", 8)])
def test_slices_have_itks_values_dtype_and_affine_to_the_bit(tmp_path, dtype, bits, rescale):
    """A stored run resumes only if the checksum of these is the same."""
    fields = {"BitsStored": bits, "HighBit": bits - 1, "kind": uid.MRImageStorage if bits == 12 else uid.CTImageStorage}
    fields |= {"RescaleSlope": rescale[0], "RescaleIntercept": rescale[1]} if rescale else {}
    datasets = slices((IMAGE[..., :2] * 30).astype(dtype), **fields)  # with the unused bits set
    parts = [sitk.ReadImage(save(tmp_path / f"{n}.dcm", each)) for n, each in enumerate(datasets)]
    expected, image = np.concatenate(list(map(sitk.GetArrayFromImage, parts))).T, scans.read_image(tmp_path)
    assert_equal(image.voxels[0], expected.astype(np.float32) if expected.dtype.kind == "f" else expected)
    steps = np.reshape(parts[0].GetDirection(), (3, 3)) * parts[0].GetSpacing()
    steps[:, 2] = np.subtract(parts[1].GetOrigin(), parts[0].GetOrigin())
    assert image.header.affine.tobytes() == (LPS @ nibabel.affines.from_matvec(steps, parts[0].GetOrigin())).tobytes()


@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless, *ENCODERS]
)
def test_each_transfer_syntax(tmp_path, syntax):
    voxels = np.tile(IMAGE, (5, 5, 1))
    assert_reads_as(
        save_all(tmp_path / "series", slices(voxels, syntax=syntax, RescaleSlope=2, RescaleIntercept=0)), 2 * voxels
    )
    assert_reads_as(save(tmp_path / "a.dcm", enhanced(voxels, range(5), syntax=syntax)), voxels)


@settings(max_examples=10)
@given(st.permutations(range(10)), st.integers(1, 10))
def test_enhanced_frames_in_any_order_each_with_its_own_slope(tmp_path_factory, order, split):
    slopes, folder = np.linspace(0.5, 2, 10), tmp_path_factory.mktemp("enhanced")
    stored = np.concatenate([IMAGE, -IMAGE], 2)
    own = [
        {
            "PixelValueTransformationSequence": [item(RescaleSlope=f"{slopes[n]:.9f}", RescaleIntercept=n)],
            "FrameContentSequence": [item(DimensionIndexValues=[n % 5 + 1, n // 5 + 1])],
        }
        for n in range(10)
    ]
    parts = [part for part in (order[:split], order[split:]) if part]
    save_all(folder, [enhanced(stored[..., part], np.mod(part, 5), TILTED, [own[n] for n in part]) for part in parts])
    assert_reads_as(folder, np.stack(np.split(stored * slopes + np.arange(10), 2, 2)), TILTED)


def test_enhanced_frames_without_positions_keep_their_spacing(tmp_path):
    dataset = enhanced(IMAGE, range(5))
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        del groups.PlanePositionSequence
    measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.PixelSpacing, measures.SliceThickness = [0.5, 0.75], 3
    image = scans.read_image(save(tmp_path / "a.dcm", dataset))
    assert image.header.spacing == pytest.approx((0.75, 0.5, 3))
    np.testing.assert_array_equal(image.voxels[0], IMAGE)


@pytest.mark.parametrize("orientation", [[], [item(ImageOrientationPatient=None)]], ids=["missing", "empty"])
def test_enhanced_frames_without_an_orientation_are_refused_for_that(tmp_path, orientation):
    dataset = enhanced(IMAGE, range(5))
    dataset.SharedFunctionalGroupsSequence[0].PlaneOrientationSequence = orientation
    with refused("its frames have no ImageOrientationPatient"):
        scans.read_image(save(tmp_path / "a.dcm", dataset))


def test_monochrome1_is_inverted_in_frames_as_in_slices(tmp_path):
    voxels, fields = LABEL.astype(np.uint16), {"PhotometricInterpretation": "MONOCHROME1"}
    assert_reads_as(save_all(tmp_path / "series", slices(voxels, **fields)), 65535 - voxels)
    assert_reads_as(save(tmp_path / "a.dcm", enhanced(voxels, range(5), **fields)), 65535 - voxels)


@pytest.mark.filterwarnings("ignore:The DICOM readers are highly experimental")
def test_a_mosaic_is_unpacked_as_nibabel_does(tmp_path):
    from nibabel.nicom.dicomwrappers import wrapper_from_data

    (path := tmp_path / "a.ima").write_bytes(gzip.decompress((NIBABELS / "siemens_dwi_0.dcm.gz").read_bytes()))
    dataset = pydicom.dcmread(path)
    dataset.PixelData = np.random.default_rng(0).integers(4096, size=896**2, dtype=np.uint16).tobytes()
    mosaic = wrapper_from_data(dataset)
    assert_reads_as(save(path, dataset), mosaic.get_data().swapaxes(0, 1), (LPS @ mosaic.affine)[:, [1, 0, 2, 3]])
    dataset.remove_private_tags()
    with refused("is a mosaic that has lost Siemens' CSA header"):
        scans.read_header(save(path, dataset))


@pytest.mark.parametrize("keyword", ["InstanceNumber", "EchoNumbers", "TemporalPositionIdentifier"])
def test_the_volumes_of_a_4d_series_are_its_channels(tmp_path, keyword):
    datasets = slices(-IMAGE, **{keyword: 9}) + slices(IMAGE, **{keyword: 1})
    assert_reads_as(save_all(tmp_path, datasets), np.stack([IMAGE, -IMAGE]))


COMPANIONS = {
    "structure set": lambda: instance(uid.RTStructureSetStorage, Modality="RTSTRUCT", SeriesInstanceUID="1.2.9"),
    "dose": lambda: slices(IMAGE, kind=uid.RTDoseStorage, Modality="RTDOSE", SeriesInstanceUID="1.2.9")[0],
    "segmentation": lambda: segmentation(slices(IMAGE), {"liver": LABEL == 1}),
    "dose report": lambda: instance(uid.SecondaryCaptureImageStorage, LABEL[:1], SeriesInstanceUID="1.2.9"),
    "localizer": lambda: slices(IMAGE, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[0],
    "unmarked overview": lambda: slices(IMAGE, ACROSS)[0],
}


@pytest.mark.parametrize("ending", [".dcm", ".img", ""])
@pytest.mark.parametrize("companion", COMPANIONS)
def test_a_series_beside_other_files(tmp_path, companion, ending):
    folder = save_all(tmp_path / "patient", slices(IMAGE), ending)
    save(folder / f"A{ending}", COMPANIONS[companion]())
    (folder / "README").write_text("scanned on Monday")
    assert scans.find_images(tmp_path, 1) == [scans.CaseFiles("patient", (folder,))]
    assert_reads_as(folder, IMAGE)


def test_structure_sets_are_no_cases_and_segmentations_no_images(tmp_path):
    save_all(tmp_path / "a/ct", slices(IMAGE))
    save(tmp_path / "a/rs/1.dcm", COMPANIONS["structure set"]())
    for name in ("a/seg/1.dcm", "b.dcm"):
        save(tmp_path / name, COMPANIONS["segmentation"]())
    assert [case.name for case in scans.find_images(tmp_path, 1)] == ["a_ct"]
    assert [case.name for case in scans.find_scans(tmp_path)] == ["a_ct", "a_seg", "b"]
    with refused("is a DICOM segmentation, but an image is needed"):
        scans.read_image(tmp_path / "b.dcm")


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless])
def test_a_last_slice_without_an_ending_that_is_cut_anywhere_is_named(tmp_path, syntax):
    *others, last = slices(np.tile(IMAGE, (5, 5, 1))[..., :3], syntax=syntax)
    whole = save(save_all(tmp_path, others, "") / "IM99", last).read_bytes()
    for length in [*range(0, 900, 13), len(whole) - 30]:
        (tmp_path / "IM99").write_bytes(whole[:length])
        with refused("IM99 is damaged"):
            scans.read_header(tmp_path)


@pytest.mark.parametrize("syntax", ENCODERS)
def test_a_frame_that_is_larger_than_its_header_says_is_refused_and_named(tmp_path, syntax):
    save(tmp_path / "big.dcm", enhanced(IMAGE, range(5), syntax=syntax, Rows=2))
    with refused("big.dcm cannot be decoded"):
        scans.read_image(tmp_path)


def test_raw_voxels_that_start_like_a_tag_are_no_slice(tmp_path):
    image = sitk.GetImageFromArray(np.tile(np.int16([8, 5, 10, 0]), (2, 2, 1)))
    sitk.WriteImage(image, tmp_path / "a.mhd")
    assert [case.name for case in scans.find_scans(tmp_path)] == ["a"]


UNEVEN = [0, 1, 2, 3, 5, 7]


def test_two_slice_steps_are_resampled_to_the_thinner(tmp_path):
    ramp = IMAGE[..., :1] + 10 * np.arange(8, dtype=np.int16)
    assert_reads_as(save_all(tmp_path, slices(ramp[..., UNEVEN], TILTED, UNEVEN)), ramp, TILTED)


@pytest.mark.parametrize("editor", ["itk", "highdicom", "series"])
def test_labels_drawn_on_uneven_slices_follow_them(tmp_path, editor):
    heights, mask = [0, 1, 2, 3, 6, 9], np.pad(LABEL == 1, [(0, 0), (0, 0), (1, 0)]).astype(np.uint8)
    sources = slices(mask.astype(np.int16), heights=heights)
    like = scans.read_header(save_all(tmp_path / "image", sources))
    if editor == "itk":
        sitk.WriteImage(read_with_itk(like.path), path := tmp_path / "a.nii")
    else:
        path = like.path if editor == "series" else save(tmp_path / "a.dcm", segmentation(sources, {"a": mask}))
    assert_equal(scans.read_label(path, like).voxels[0], mask[..., [0, 1, 2, 3, 3, 4, 4, 4, 5, 5]])


def read_with_itk(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


BAD_STACKS = {
    "from 2.5 to 5 mm apart; look for missing": lambda: slices(IMAGE, heights=[0, 1, 2, 4, 5]),
    "look for missing slices": lambda: [slices(IMAGE[..., :1], heights=[z], first=z)[0] for z in UNEVEN],
    "2 slices at the position of": lambda: slices(IMAGE, heights=[0, 1, 2, 3, 3]),
    "no time, echo or instance number that orders them": lambda: slices(IMAGE) + slices(IMAGE),
    "are not of one size and orientation": lambda: slices(IMAGE) + slices(IMAGE, ACROSS),
    "do not form one stack": lambda: slices(IMAGE) + slices(IMAGE[..., :1], ImagePositionPatient=[0, 0, 0]),
    "does not say where its slices lie": lambda: slices(IMAGE, ImagePositionPatient=None),
    "its header needs 1,800,000,000 bytes": lambda: slices(IMAGE, Rows=30000, Columns=30000),
    "the limits are": lambda: [enhanced(IMAGE, range(5), syntax=uid.JPEGLSLossless, Rows=30000, Columns=30000)],
}


@pytest.mark.parametrize("message", BAD_STACKS)
def test_a_bad_stack_is_refused_from_its_headers(tmp_path, message):
    with refused(message):
        scans.read_header(save_all(tmp_path, BAD_STACKS[message]()))


def test_no_reader_misplaces_the_result_for_a_tilted_series(tmp_path):
    header = scans.read_header(save_all(tmp_path / "ct", slices(IMAGE, TILTED)))
    with pytest.warns(UserWarning, match="ITK refuses such files"):
        scans.write_label(path := tmp_path / "a.nii.gz", LABEL, header)
    np.testing.assert_allclose(nibabel.load(path).affine, TILTED, atol=1e-5)
    assert nibabel.load(path).get_qform(coded=True)[0] is None
    with pytest.raises(RuntimeError, match="orthonormal"):
        sitk.ReadImage(path)


def test_a_label_drawn_on_itks_upright_reading_of_a_tilted_series_fits_it(tmp_path):
    folder = save_all(tmp_path / "ct", slices(LABEL.astype(np.int16), TILTED))
    sitk.WriteImage(read_with_itk(folder), path := tmp_path / "a.nii")
    assert_equal(scans.read_label(path, scans.read_header(folder)).voxels[0], LABEL)


def test_each_header_is_read_once_and_two_more_to_find_the_series(tmp_path, monkeypatch):
    save_all(tmp_path, slices(IMAGE))
    reads, dcmread = [], pydicom.dcmread
    monkeypatch.setattr(pydicom, "dcmread", lambda path, **options: reads.append(path) or dcmread(path, **options))
    monkeypatch.delattr(sitk.ImageFileReader, "Execute")
    (case,) = scans.find_images(tmp_path, 1)
    assert_equal(scans.read_image(scans.read_header(case.paths)).voxels[0], IMAGE)
    assert len(reads) == 5 + 2


def test_radiographs_are_a_case_each(tmp_path):
    for n in range(2):
        save(
            tmp_path / f"{n}.dcm",
            instance(uid.ComputedRadiographyImageStorage, LABEL.T[:1], SeriesInstanceUID=f"1.{n}"),
        )
    save(tmp_path / "2.dcm", COMPANIONS["structure set"]())
    cases = scans.find_images(tmp_path, 1)
    assert [case.name for case in cases] == ["0", "1"]
    assert_equal(scans.read_image(cases[1].paths).voxels[0], LABEL[..., :1])


@pytest.mark.parametrize(
    "kind", [uid.XRayAngiographicImageStorage, uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage]
)
def test_slices_keep_a_spacing_that_itk_passes_over(tmp_path, kind):
    voxels = LABEL.astype(np.int16)
    assert_reads_as(save_all(tmp_path, slices(voxels, kind=kind)), voxels)


def test_a_localizer_beside_an_enhanced_file_is_no_case(tmp_path):
    voxels = LABEL.astype(np.int16)
    localizer = slices(voxels, ACROSS, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], SeriesInstanceUID="1.9")[0]
    save_all(tmp_path / "patient", [enhanced(voxels, range(voxels.shape[2])), localizer])
    (case,) = scans.find_images(tmp_path, 1)
    assert case.name == "patient"
    assert_reads_as(case.paths[0], voxels)
