"""Segmentations with named segments, from 3D Slicer and in DICOM, and how `evaluate` puts two files on one grid."""

import json

import nibabel
import nrrd
import numpy as np
import pytest
import torch
from pydicom import uid

from fastcore.cli import main, scans
from fastcore.cli.common.errors import Ending
from fastcore.cli.common.job import Job
from fastcore.cli.evaluate.matching import Match, read_label_maps
from fastcore.cli.scans.labels import Labels
from fastcore.cli.train.cases.folder import read_folder
from tests.cli.dicom_files import save, save_all, segmentation, slices
from tests.cli.runs import checkpoint_of, edit, metrics_of, train
from tests.cli.scan_files import LPS, OBLIQUE, assert_equal, refused, save_scan

TRUTH = np.zeros((7, 5, 8), np.uint8)  # a frame has an odd number of bits, and some slices are empty
TRUTH[1:4, 1:4, 1:3], TRUTH[2, 2, 2], TRUTH[4:, 3:, 5] = 1, 2, 2
CLASSES = Labels({(1,): "liver", (2,): "Liver tumour"})
REGIONS = Labels({(1, 2): "liver", (2,): "Liver tumour"})
SWAPPED = {"liver_tumour": TRUTH == 2, "LIVER": TRUTH == 1}
SOURCES = slices(TRUTH.astype(np.int16))


def save_slicer(path, masks, layered=False, box=np.s_[0:, 0:, 0:], keys=("Name", "Layer", "LabelValue")):
    lps = LPS @ OBLIQUE @ nibabel.affines.from_matvec(np.eye(3), [each.start for each in box])
    layers = np.stack([mask[box] for mask in masks.values()]).astype(np.uint8)
    fields = {"space": "left-posterior-superior", "space origin": lps[:3, 3], "space directions": lps[:3, :3].T}
    for n, name in enumerate(masks):
        values = {"Name": name, "Layer": n * layered, "LabelValue": 1 if layered else n + 1}
        fields |= {f"Segment{n}_{key}": str(values[key]) for key in keys}
    if layered:
        fields |= {"space directions": np.vstack([[np.nan] * 3, lps[:3, :3].T]), "kinds": ["list", *["domain"] * 3]}
    nrrd.write(
        str(path), layers if layered else (layers.T * np.arange(1, len(masks) + 1)).T.max(0).astype("u1"), fields
    )
    return path


def save_dicom(folder, masks, *kind, **options):
    return save(folder / "a.dcm", segmentation(SOURCES, masks, *kind, **options))


EDITORS = {
    "slicer": lambda folder, masks: save_slicer(folder / "a.seg.nrrd", masks, box=np.s_[1:, 1:, 1:6]),
    "label map": lambda folder, masks: save_dicom(folder, masks, "LABELMAP"),
    "slicer's layers": lambda folder, masks: save_slicer(folder / "a.seg.nrrd", masks, True, np.s_[1:, 1:, 1:6]),
    "slicer 4.10": lambda folder, masks: save_slicer(folder / "a.nrrd", masks, True, keys=["Name"]),
    "binary": save_dicom,
    "with empty frames": lambda folder, masks: save_dicom(folder, masks, omit_empty_frames=False),
    "fractional": lambda folder, masks: save_dicom(folder, {k: 0.2 + 0.5 * v for k, v in masks.items()}, "FRACTIONAL"),
    "fractional, of 0 and 1": lambda folder, masks: save_dicom(
        folder, {k: v / 255 for k, v in masks.items()}, "FRACTIONAL"
    ),
    "rle": lambda folder, masks: save_dicom(folder, masks, "FRACTIONAL", transfer_syntax_uid=uid.RLELossless),
}


@pytest.fixture(scope="module")
def like(tmp_path_factory):
    return scans.read_header(save_all(tmp_path_factory.mktemp("image"), SOURCES))


@pytest.mark.parametrize("editor", EDITORS)
def test_segments_take_the_values_of_their_names_or_else_their_numbers(tmp_path, like, editor):
    path = EDITORS[editor](tmp_path, SWAPPED)
    assert_equal(scans.read_label(path, like, CLASSES).voxels[0], TRUTH)
    assert_equal(scans.read_label(path, like).voxels[0], np.uint8([0, 2, 1])[TRUTH])
    far = Labels({(300,): "liver", (-4,): "liver tumour"})
    assert_equal(scans.read_label(path, like, far).voxels[0], np.int16([0, 300, -4])[TRUTH])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("editor", ["slicer's layers", "binary"])
def test_segments_may_overlap_only_as_the_regions_do(tmp_path, like, editor, order):
    path = EDITORS[editor](tmp_path, dict([("liver", TRUTH > 0), ("liver tumour", TRUTH == 2)][::order]))
    assert_equal(scans.read_label(path, like, REGIONS).voxels[0], TRUTH)
    with refused("has the overlapping segments 'liver"):
        scans.read_label(path, like, CLASSES)


@pytest.mark.filterwarnings("error")
def test_segments_that_no_class_is_named_for(tmp_path, like):
    def read(*names):
        masks = dict(zip(names, [TRUTH == 1, TRUTH == 2, TRUTH == 3], strict=False))
        return scans.read_label(save_slicer(tmp_path / "a.seg.nrrd", masks), like, CLASSES).voxels[0]

    assert_equal(read("Segment_1", "Segment_2"), TRUTH)
    assert_equal(read("liver tumour", "liver", "left empty"), np.uint8([0, 2, 1])[TRUTH])
    with pytest.warns(UserWarning, match="no class is named 'tumor', so that segment counts as 2"):
        assert_equal(read("liver", "tumor"), TRUTH)
    with refused("the segment 'tumor' has no class's name"):
        read("tumor", "liver")
    with refused("the segment 'Segment_1' has no class's name"):  # only the empty segment shows that 1 is no liver
        read("Segment_1", "Segment_2", "liver")


@pytest.mark.parametrize("habit", ["counts from 0", "gives a binary file a maximum"])
def test_a_writers_habit_empties_no_segment(tmp_path, like, habit):
    written = segmentation(SOURCES, {"liver": TRUTH == 1, "tumour": TRUTH == 2})
    if habit == "counts from 0":
        for each in written.iterall():
            if each.keyword in ("SegmentNumber", "ReferencedSegmentNumber"):
                each.value -= 1
    else:
        written.MaximumFractionalValue = 255
    assert_equal(scans.read_label(save(tmp_path / "a.dcm", written), like).voxels[0], TRUTH)


@pytest.mark.parametrize("kept", [[2], [2, 5], [1, 2, 5]], ids=str)
@pytest.mark.parametrize("spacing", ["declared", "missing"])
def test_a_dicom_segmentation_with_few_frames(tmp_path, like, kept, spacing):
    mask = (TRUTH > 0) & np.isin(range(8), kept)
    dataset = segmentation(SOURCES, {"liver": mask})
    if spacing == "missing":
        del dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices
    assert_equal(scans.read_label(save(tmp_path / "a.dcm", dataset), like).voxels[0], mask.astype(np.uint8))


def test_frames_in_every_other_slice_get_a_warning(tmp_path, like):
    """They may be a head CT's thick slices, or slices that were left empty. The file does not tell."""
    mask = np.broadcast_to(np.isin(range(8), [0, 1, 3, 5]), TRUTH.shape)
    with pytest.warns(UserWarning, match="the slices between are read as empty"):
        assert_equal(scans.read_label(save_dicom(tmp_path, {"a": mask}), like).voxels[0], mask.astype(np.uint8))


def maps_of(prediction, label, labels=CLASSES, by_index=False):
    return read_label_maps(Match("a", (prediction,), (label,)), labels, by_index)


@pytest.mark.parametrize("editor", ["slicer", "binary"])
def test_what_is_predicted_outside_a_cropped_label_counts(tmp_path, editor):
    predicted = TRUTH.copy()
    predicted[0, 0, 7] = 1
    maps = maps_of(save_scan(tmp_path / "p.nii", predicted), EDITORS[editor](tmp_path, SWAPPED))
    assert_equal(maps.prediction, predicted)
    assert_equal(maps.label, TRUTH)


def test_two_cropped_files_are_scored_in_the_box_around_both_and_by_the_labels_names(tmp_path):
    label = save_slicer(tmp_path / "l.seg.nrrd", dict(reversed(SWAPPED.items())), box=np.s_[1:, 1:, 1:6])
    maps = maps_of(save_slicer(tmp_path / "p.seg.nrrd", SWAPPED, box=np.s_[0:, 1:, 1:7]), label, Labels({}))
    assert_equal(maps.label, TRUTH[:, 1:, 1:7])
    assert_equal(maps.prediction, maps.label)


def test_a_cropped_label_that_sticks_out_is_the_predictions_fault(tmp_path):
    maps = maps_of(save_scan(tmp_path / "p.nii", TRUTH[..., :4]), EDITORS["slicer"](tmp_path, SWAPPED))
    assert "has shape" in maps.problem
    assert not maps.prediction.any()
    assert_equal(maps.label, TRUTH[1:, 1:, 1:6])


@pytest.mark.parametrize("lacking", ["label", "prediction"])
@pytest.mark.parametrize("lacks", ["geometry", "nrrd's geometry", "a unit", "a true affine"])
def test_a_file_takes_from_its_partner_what_it_lacks(tmp_path, lacks, lacking):
    whole = nibabel.Nifti1Image(TRUTH, OBLIQUE)
    whole.header.set_xyzt_units("micron")
    nibabel.save(whole, tmp_path / "whole.nii")
    if lacks == "nrrd's geometry":
        nrrd.write(str(path := tmp_path / "a.nrrd"), TRUTH)
    else:
        path = save_scan(tmp_path / "a.nii", TRUTH, {"geometry": None, "a unit": OBLIQUE}.get(lacks, np.eye(4)))
    pair = [tmp_path / "whole.nii", path][:: 1 if lacking == "label" else -1]
    if lacks == "a true affine":
        assert "pass --match-by-index" in maps_of(*pair).problem
    maps = maps_of(*pair, by_index=lacks == "a true affine")
    assert_equal(maps.prediction, TRUTH)
    assert_equal(maps.label, TRUTH)
    np.testing.assert_allclose(maps.header.spacing, [0.0008, 0.00125, 0.0025], rtol=1e-5)


def test_evaluate_matches_by_index_if_asked(tmp_path):
    pair = save_scan(tmp_path / "p/a.nii", np.roll(TRUTH, 1, 2)), save_scan(tmp_path / "l/a.nii", TRUTH, np.eye(4))
    assert main(["evaluate", *map(str, pair), "--out", str(tmp_path / "out"), "--match-by-index"]) == 0
    assert metrics_of(tmp_path / "out")["classes"]["2"]["hd95_mm"] == pytest.approx(2.5)


def slicer_data(folder, *orders):
    cases = [{"image": f"{n}.nrrd", "label": f"{n}.seg.nrrd"} for n in range(len(orders))]
    for case, order in zip(cases, orders, strict=True):
        save_scan(folder / case["image"], TRUTH)
        save_slicer(folder / case["label"], dict(list(SWAPPED.items())[::order]))
    (folder / "dataset.json").write_text(json.dumps({"training": cases}))
    return folder


def test_train_needs_declared_labels_for_files_that_number_their_segments_differently(tmp_path):
    assert read_folder(slicer_data(tmp_path, -1, -1), Job()).labels.regions == {(1,): "LIVER", (2,): "liver_tumour"}
    with pytest.raises(Ending, match=r"the segment 'LIVER' is 2 in 1\.nrrd, but 1 in 0\.nrrd; declare the 'labels'"):
        read_folder(slicer_data(tmp_path, -1, 1), Job())
    edit(tmp_path, lambda listing: listing.update(labels={"liver": 1, "liver tumour": 2}))
    task = read_folder(tmp_path, Job())
    for case in (*task.training, *task.held_out):
        assert_equal(case.scan_label[0], TRUTH)


def test_a_run_that_ignored_its_images_unit_resumes(tmp_path):
    data, out = slicer_data(tmp_path, 1, 1), tmp_path / "run"
    assert train(data, out) == 0
    checkpoint = checkpoint_of(out)
    del checkpoint["config"]["plan"]["reads_units"]
    torch.save(checkpoint, out / "checkpoint.pt")
    for path in data.glob("?.nrrd"):
        path.write_bytes(path.read_bytes().replace(b"\nencoding", b'\nspace units: "um" "um" "um"\nencoding'))
    assert train(data, out, "--resume", epochs=2) == 0
    assert len(metrics_of(out)["epoch_losses"]) == 2
