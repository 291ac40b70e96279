"""What the train command chooses from the data, and the layouts and formats that it reads."""

import json
import struct

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from nibabel.affines import from_matvec
from PIL import Image

from fastcore.cli.common.errors import Ending
from fastcore.cli.common.job import Job
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.plan import Plan
from fastcore.cli.train.cases.fitting import patch_size
from fastcore.cli.train.cases.folder import read_folder
from fastcore.cli.train.cases.task import CaseInfo, Options, Task
from fastcore.cli.train.patches.augmentation import augmentation
from tests.cli.scan_files import save_series

LABEL = np.zeros((20, 14, 10), np.uint8)
LABEL[7:13, 2:5, 1:4], LABEL[8:12, 7:12, 5:9] = 1, 2
IMAGE = np.float32([10, 200, 300])[LABEL]
TURNED = [[2, -1], [0, 1], [1, -1]]


def nifti(voxels, spacing=(1, 1, 1), origin=(0, 0, 0)):
    return nibabel.Nifti1Image(voxels, nibabel.affines.from_matvec(np.diag(np.float64(spacing)), origin))


def listed(folder, cases, flags=None, **fields):
    """Reads a data list of those images and labels. The first is held out."""
    for number, volumes in enumerate(cases):
        for kind, volume in zip(("image", "label"), volumes, strict=True):
            nibabel.save(volume if hasattr(volume, "affine") else nifti(volume), folder / f"{kind}{number}.nii")
    entries = [{"image": f"image{n}.nii", "label": f"label{n}.nii"} for n in range(len(cases))]
    (folder / "list.json").write_text(json.dumps({"training": entries, **fields}))
    return read_folder(folder / "list.json", Job(), Options(**flags or {}))


def assert_lined_up(case, label=LABEL):
    np.testing.assert_array_equal(case.label[0], label)
    for channel in case.image:
        np.testing.assert_array_equal(np.unique(channel, return_inverse=True)[1].reshape(label.shape), label)


def test_images_and_labels_in_any_orientation_end_up_in_one(tmp_path):
    image, label = nifti(IMAGE, (1, 2, 3)), nifti(LABEL, (1, 2, 3))
    turned = [each.as_reoriented(TURNED) for each in (image, label)]
    task = listed(tmp_path, [(turned[0], label), (image, turned[1]), turned])
    assert task.plan.spacing == (1, 2, 3)
    for case in (*task.training, *task.held_out):
        assert_lined_up(case)


@pytest.mark.parametrize(("axis", "mirrored"), [(0, ()), (1, (0,)), (2, (0,))])
def test_single_slices_in_any_plane_are_2d(tmp_path, axis, mirrored):
    label = LABEL.take([(9, 3, 2)[axis]], axis)
    upright = [nifti(each, (1, 2, 3)) for each in (np.float32([10, 200, 300])[label], label)]
    task = listed(tmp_path, [upright, [each.as_reoriented(TURNED) for each in upright], upright])
    assert (task.plan.spacing, task.plan.mirror_axes) == (tuple(np.delete([1, 2, 3], axis)), mirrored)
    for case in (*task.training, *task.held_out):
        assert_lined_up(case, label.squeeze(axis))
        np.testing.assert_array_equal(case.placement.labels_to_scan(case.label), case.scan_label)
    (case,) = listed(tmp_path, [upright] * 2, {"spacing": [0.5]}).held_out
    np.testing.assert_array_equal(case.placement.labels_to_scan(case.label), label[None])
    assert case.image.shape == case.label.shape


def test_all_bad_cases_are_listed_at_once(tmp_path):
    cases = [(IMAGE, LABEL)] * 3 + [(IMAGE, nifti(LABEL, origin=(0, 4, 0))), (IMAGE, nifti(LABEL, (1, 1, 2)))]
    with pytest.raises(Ending) as caught:
        listed(tmp_path, [*cases, (IMAGE, LABEL * 3), (np.stack([IMAGE] * 2, -1), LABEL)], labels={1: "a", 2: "b"})
    heading, *lines = str(caught.value).splitlines()
    assert heading == "error: 4 of 7 cases cannot be used:"
    found = {line.split()[0].rstrip(":"): line for line in lines}
    for number, words in ((3, "shifted by 4 mm"), (4, "spacing is (1, 1, 2)"), (5, "value 3"), (6, "2 channel")):
        assert words in found[f"image{number}.nii"]


def test_a_false_header_is_refused_unread(tmp_path):
    listed(tmp_path, [(IMAGE, LABEL)] * 2)
    with (tmp_path / "image1.nii").open("r+b") as file:
        file.seek(42)
        file.write(struct.pack("<3h", 1000, 1000, 1000))
    with pytest.raises(Ending, match="needs 4,000,000,352 bytes"):
        read_folder(tmp_path / "list.json", Job())


def test_spacing_is_the_training_cases_median_unless_given(tmp_path):
    cases = [(nifti(IMAGE, each), nifti(LABEL, each)) for each in ((2, 2, 2), (1, 1, 2), (1, 1, 4), (0.5, 0.5, 5))]
    task = listed(tmp_path, cases)
    assert task.plan.spacing == (1, 1, 4)
    assert [case.image.shape for case in task.held_out] == [task.all_held_out[0].shape] == [(1, 40, 28, 5)]
    assert task.held_out[0].scan_label.shape == (1, *LABEL.shape)
    assert listed(tmp_path, cases, {"spacing": [2.0]}).held_out[0].label.shape == (1, *LABEL.shape)


def test_a_scan_in_other_units_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="image0.nii has voxels of 0.001x0.001x0.001 mm"):
        listed(tmp_path, [(nifti(IMAGE, [1e-3] * 3), nifti(LABEL, [1e-3] * 3))] + [(IMAGE, LABEL)] * 2)


@pytest.mark.parametrize(
    ("names", "air", "flags", "expected"),
    [
        (["MRI", "ct"], 10, {}, (None, (190, 310))),
        (None, -1000, {}, (None, (190, 310))),
        (["T1", "T2"], -1000, {}, (None, None)),
        (None, 10, {}, (None, None)),
        (["PET", "CT"], 10, {"window": [-5.0, 5.0]}, (None, (-5, 5))),
        (None, 10, {"window": [-5.0, 5.0]}, ((-5, 5), (-5, 5))),
        (None, 10, {"intensity": "window"}, ((190, 310), (190, 310))),
        (["CT", "CT"], -1000, {"intensity": "zscore"}, (None, None)),
    ],
)
def test_ct_gets_a_window_around_its_labelled_voxels(tmp_path, names, air, flags, expected):
    image = np.stack([IMAGE, np.where(LABEL, IMAGE, np.float32(air))], -1)
    task = listed(tmp_path, [(image * 9, LABEL), (image, LABEL)], flags, modality=names)
    assert task.plan.windows == expected


def test_a_wide_border_of_zeros_is_cropped(tmp_path):
    cases = [[np.pad(each, ((30, 30), (0, 0), (0, 0))) for each in (IMAGE, LABEL)]] * 2
    assert listed(tmp_path, cases).all_training[0].shape == (1, 36, 14, 10)
    assert listed(tmp_path, cases, {"crop_zeros": False}).all_training[0].shape == (1, 80, 14, 10)


@pytest.mark.parametrize(
    ("shape", "spacing", "size", "expected"),
    [
        ((35, 50, 36), (1, 1, 1), "small", (32, 48, 32)),
        ((200, 200, 200), (1, 1, 1), "large", (128, 128, 128)),
        ((458, 379, 84), (0.8, 0.8, 4), "small", (80, 80, 16)),
        ((3, 500), (1, 1), "medium", (16, 496)),
    ],
)
def test_patches_are_about_as_long_in_millimetres_along_each_axis(shape, spacing, size, expected):
    task = Task("", "", Labels({}), [], [], [CaseInfo("", (1, *shape), 0)], [], Plan(len(shape), True, spacing))
    assert patch_size(task, None, size) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("liver", (0,)), ("bright lesion", (0,))]
    + [(name, ()) for name in ("kidney_left", "RightLung", "Parotid_L", "ctx-lh-insula", "LEFT ATRIUM")],
)
def test_labels_that_name_a_side_are_not_mirrored(tmp_path, name, expected):
    assert listed(tmp_path, [(IMAGE, LABEL)] * 2, labels={1: name, 2: "b"}).plan.mirror_axes == expected


def test_classes_that_keep_to_one_side_are_not_mirrored_whatever_their_names(tmp_path):
    pair = np.zeros_like(LABEL)
    pair[6:8], pair[12:14] = 1, 2
    shifted = [nifti(np.roll(pair, shift, 0)) for shift in (0, -6, 6, -6, 6)]
    shifted[1:3] = [each.as_reoriented(TURNED) for each in shifted[1:3]]
    assert listed(tmp_path, [(each, each) for each in shifted]).plan.mirror_axes == ()
    assert listed(tmp_path, [(each, each) for each in (pair, pair, pair[::-1])]).plan.mirror_axes == (0,)


def test_mirroring_by_flag(tmp_path):
    cases, labels = [(IMAGE, LABEL)] * 2, {1: "left", 2: "right"}
    plan = listed(tmp_path, cases, {"mirror": ["z", "y"]}, labels=labels).plan
    assert [each.flipper.spatial_axis for each in augmentation("full", plan) if hasattr(each, "flipper")] == [1, 2]
    with pytest.raises(Ending, match="would swap left and right"):
        listed(tmp_path, cases, {"mirror": ["x"]}, labels=labels)


def test_thick_slices_are_rotated_only_in_their_plane():
    affine = augmentation("full", Plan(3, True, (0.8, 0.8, 4.0)))[0]
    assert [angle > 0 for angle in affine.rand_affine.rand_affine_grid.rotate_range] == [False, False, True]


def test_undeclared_labels_come_from_the_files_and_stay_apart(tmp_path):
    values = np.int32([0, 2**30 + 1, 2**30 + 2])
    task = listed(tmp_path, [(IMAGE, values[LABEL]), (IMAGE, values[LABEL % 2])])
    assert task.labels.values == values[1:].tolist()
    assert_lined_up(task.held_out[0])


@pytest.mark.parametrize("layout", ["nnU-Net v1", "a file per channel"])
def test_channels_in_several_files(tmp_path, layout):
    entries = []
    for case in ("a", "b"):
        (tmp_path / case).mkdir()
        nibabel.save(nifti(LABEL), tmp_path / case / "seg.nii")
        nibabel.save(nifti(IMAGE), tmp_path / case / "scan_0000.nii")
        nibabel.save(nifti(IMAGE).as_reoriented(TURNED), tmp_path / case / "scan_0001.nii")
        image = f"{case}/scan.nii" if layout == "nnU-Net v1" else [f"{case}/scan_{n:04}.nii" for n in range(2)]
        entries.append({"image": image, "label": f"{case}/seg.nii", "age": 40})
    (tmp_path / "dataset.json").write_text(json.dumps({"training": entries, "modality": {"0": "T1", "1": "T2"}}))
    (case,) = read_folder(tmp_path, Job()).training
    assert (case.name[:6], len(case.image)) == ("b/scan", 2)
    assert_lined_up(case)
    (tmp_path / "b/scan_0001.nii").unlink()
    with pytest.raises(Ending, match=r"scan_0001\.nii does not exist"):
        read_folder(tmp_path, Job())


def write_itk(voxels, path):
    image = sitk.GetImageFromArray(voxels.T)
    image.SetDirection([-1, 0, 0, 0, -1, 0, 0, 0, 1])  # RAS
    sitk.WriteImage(image, path)


def write_tiff(voxels, path):
    tifffile.imwrite(path, np.moveaxis(voxels, -1, 0), photometric="minisblack")


def write_png(voxels, path):
    plane = voxels[..., 2].astype(np.uint8)
    Image.fromarray(np.dstack([plane] * 4) if "_0000" in path.name else plane).save(path)


@pytest.mark.parametrize(
    ("ending", "write", "channels"),
    [(".nrrd", write_itk, 1), (".mha", write_itk, 1), (".tif", write_tiff, 1), (".png", write_png, 4)],
)
def test_nnunet_folders_in_other_formats(tmp_path, ending, write, channels):
    for part, suffix, voxels in (("imagesTr", "_0000", IMAGE.astype(np.uint16)), ("labelsTr", "", LABEL)):
        (tmp_path / part).mkdir()
        for case in "ab":
            write(voxels, tmp_path / part / f"{case}{suffix}{ending}")
    fields = {"channel_names": dict.fromkeys(range(channels), "x"), "labels": {"a": 1, "b": 2}, "file_ending": ending}
    (tmp_path / "dataset.json").write_text(json.dumps(fields))
    (case,) = read_folder(tmp_path, Job()).training
    assert len(case.image) == channels
    assert_lined_up(case, LABEL[..., 2] if ending == ".png" else LABEL)


def test_dicom_series_with_nifti_labels(tmp_path):
    for case in "ab":
        save_series(tmp_path / case, IMAGE[::-1, ::-1].astype(np.int16), from_matvec(np.diag([-1, -1, 1]), (19, 13, 0)))
    nibabel.save(nifti(LABEL), tmp_path / "label.nii")
    entries = [{"image": case, "label": "label.nii"} for case in "ab"]
    (tmp_path / "dataset.json").write_text(json.dumps({"training": entries}))
    assert_lined_up(read_folder(tmp_path, Job()).training[0])
