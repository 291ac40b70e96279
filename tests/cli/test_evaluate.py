"""The evaluate command."""

import csv
import json
import math

import monai.metrics
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastcore.cli import main, scans
from fastcore.cli.evaluate import command as _command
from fastcore.cli.evaluate import matching as _matching
from fastcore.cli.evaluate import picture as _picture
from fastcore.cli.evaluate import scoring as _scoring
from tests.cli.runs import metrics_of
from tests.cli.scan_files import OBLIQUE, reoriented, save_scan

SPACING = (0.8, 1.25, 2.5)
LABEL = np.zeros((14, 12, 10), np.int16)
LABEL[1:6, 2:9, 1:5], LABEL[8:13, 1:5, 4:9] = 7, 300
SHIFTED = np.roll(LABEL, (1, 2), (0, 1))


@pytest.fixture
def folders(tmp_path):
    """Saves the predictions and labels, given by file name."""

    def save(predictions, labels):
        for folder, files in (("predictions", predictions), ("labels", labels)):
            for name, voxels in files.items():
                save_scan(tmp_path / folder / name, *(voxels if isinstance(voxels, tuple) else [voxels]))
        return tmp_path

    return save


@pytest.fixture
def drawn(monkeypatch):
    """The slices for the picture, which is not drawn."""
    slices = []
    monkeypatch.setattr(_command, "save_picture", lambda path, given, _: (slices.extend(given), path.touch()))
    return slices


def evaluate(root, *flags, predictions="predictions", labels="labels", out="out"):
    return main(["evaluate", str(root / predictions), str(root / labels), "--out", str(root / out), *map(str, flags)])


def rows_of(root):
    with (root / "out/cases.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def monai_scores(predicted, labelled, spacing=SPACING, tolerance=1.0):
    y_pred, y = (torch.from_numpy(mask.copy())[None, None] for mask in (predicted, labelled))
    scores = {
        "dice": monai.metrics.compute_dice(y_pred, y),
        "hd95_mm": monai.metrics.compute_hausdorff_distance(y_pred, y, True, percentile=95, spacing=spacing),
        "surface_dice": monai.metrics.compute_surface_dice(y_pred, y, [tolerance], True, spacing=spacing),
    }
    sizes = {"labelled_voxels": int(labelled.sum()), "predicted_voxels": int(predicted.sum())}
    return pytest.approx({name: score.item() for name, score in scores.items()} | sizes, rel=1e-5)


def test_scores_are_monais_in_any_format_and_orientation(folders):
    turned = reoriented(SHIFTED, OBLIQUE, [[2, -1], [0, 1], [1, -1]])
    root = folders({"a.nrrd": turned, "b.nii": LABEL.astype(np.float32)}, {"a.nii.gz": LABEL, "b.mha": LABEL})
    assert evaluate(root, "--tolerance", 1.5) == 0
    found = metrics_of(root / "out")
    for value in (7, 300):
        expected = monai_scores(value == SHIFTED, value == LABEL, tolerance=1.5)
        assert found["cases"]["a"]["classes"][str(value)] == expected
    assert found["cases"]["b"]["mean_dice"] == 1
    assert [float(row["dice"]) for row in rows_of(root)] == pytest.approx([4 / 7, 0.4, 1, 1])
    assert Image.open(root / "out/worst_cases.png").convert("RGB").getcolors(3) is None


@given(st.integers(0, 2**32 - 1), st.sampled_from([(6, 5, 4), (7, 6, 1), (5, 1, 6)]), st.booleans())
def test_random_maps_score_as_their_masks_do(seed, shape, with_regions):
    rng, values = np.random.default_rng(seed), [-2, 1, 70000]
    prediction, label = (rng.permutation(np.resize([0, *values], math.prod(shape))).reshape(shape) for _ in "ab")
    maps = _matching.LabelMaps(scans.Header(None, shape, 1, OBLIQUE), prediction[::-1], label, values)
    regions = [(1,), (1, 70000)] if with_regions else []
    scores = _scoring.score_case(maps, regions, 1.3)
    assert set(scores) == {(-2,), *(regions or [(1,), (70000,)])}
    spacing = [length for length, size in zip(SPACING, shape, strict=True) if size > 1]
    for region, found in scores.items():
        masks = (np.isin(each, region).squeeze() for each in (prediction[::-1], label))
        assert vars(found) == monai_scores(*masks, spacing, 1.3)


def test_means_cover_the_cases_that_contain_each_class(folders, drawn, capsys):
    one = LABEL * (LABEL == 7)
    predictions = {
        "false.nii": LABEL,
        "missed.nii": one,
        "right.nii": LABEL,
        "stray.nii": one // 7,
        "void.nii": one * 0,
    }
    labels = {"false.nii": one, "missed.nii": LABEL, "right.nii": LABEL, "stray.nii": one * 0, "void.nii": one * 0}
    root = folders(predictions, labels)
    assert evaluate(root) == 0
    found, diagonal = metrics_of(root / "out"), np.linalg.norm(np.multiply(LABEL.shape, SPACING))
    counts = {"cases": 2, "missed_cases": 1, "false_positive_cases": 1}
    expected = {"name": "300", "dice": 0.5, "hd95_mm": diagonal / 2, "surface_dice": 0.5, **counts}
    assert found["classes"]["300"] == pytest.approx(expected)
    assert (found["mean_dice"], found["classes"]["1"]["dice"]) == (0.75, None)
    assert "1 predicted class(es) that no label contains: 1" in capsys.readouterr().err
    assert [each.title.split()[0] for each in drawn[:2]] == ["stray", "missed"]
    assert {row["case"] for row in rows_of(root)} == set(labels)


def test_a_missing_prediction_scores_zero_unless_it_is_asked_not_to(folders, drawn, capsys):
    root = folders({"a.nii": LABEL, "extra.nii": LABEL}, {"a.nii": LABEL, "b.nii": LABEL})
    for flags, status, dice, message in (
        ([], 1, 0.5, "1 label(s) have no prediction and score 0 (b;"),
        (["--only-predicted", "--overwrite"], 0, 1, "leave out 1 label(s) with no prediction: b"),
    ):
        assert evaluate(root, *flags) == status
        found, errors = metrics_of(root / "out"), capsys.readouterr().err
        assert (found["mean_dice"], found["missing_predictions"]) == (dice, ["b"])
        assert found["predictions_without_label"] == ["extra"]
        assert message in errors
        assert "1 prediction(s) with no label: extra" in errors


def test_bad_files_are_reported_and_the_others_scored(folders, drawn, capsys):
    image = np.arange(4096, dtype=np.int16).reshape(16, 16, 16)
    predictions = {"good.nii": LABEL, "moved.nii": (LABEL, OBLIQUE + np.eye(4, k=3) * 5), "junk.nii": LABEL}
    predictions |= {"twice.nii": LABEL, "twice.mha": LABEL, "image.nii": image}
    root = folders(predictions, {name: LABEL for name in predictions if "mha" not in name} | {"image.nii": image})
    (root / "labels/junk.nii").write_bytes(b"junk")
    assert evaluate(root) == 1
    found, errors = metrics_of(root / "out"), capsys.readouterr().err
    assert {name: case["mean_dice"] for name, case in found["cases"].items()} == {"good": 1, "moved": 0, "twice": 0}
    problems = {"moved": "shifted by 5 mm", "junk": "not a readable", "twice": "same name", "image": "not an image"}
    for name, problem in problems.items():
        assert problem in found["problems"][name]
        assert found["problems"][name] in errors
    assert "2 prediction(s) cannot be used and score 0; 2 label(s) cannot be used" in errors


def test_names_stay_text(folders):
    names = ["007.nii", "1e5.nii", "=1+1.nii", '日本, "$x^$".nii']
    root = folders(*[dict.fromkeys(names, LABEL // 300)] * 2)
    assert evaluate(root) == 0
    assert [row["case"] for row in rows_of(root)] == [*names[:2], "'=1+1.nii", names[3]]
    assert list(metrics_of(root / "out")["cases"]) == [name[:-4] for name in names]


def test_dataset_json_gives_names_regions_and_the_ignore_label(folders, drawn):
    label = LABEL.copy()
    label[:, :, 6:] = 301
    root = folders({"a.nii": SHIFTED}, {"a.nii": label})
    declared = {"background": 0, "=organ": [7, 300], "core": 300, "ignore": 301}
    (root / "dataset.json").write_text(json.dumps({"labels": declared}))
    assert evaluate(root) == 0
    classes = metrics_of(root / "out")["cases"]["a"]["classes"]
    assert list(classes) == ["7+300", "300"]
    assert classes["7+300"] == monai_scores((SHIFTED > 0) & (label != 301), (LABEL > 0) & (label != 301))
    assert [row["name"] for row in rows_of(root)] == ["'=organ", "core"]

    (root / "other.json").write_text(json.dumps({"labels": {"0": "background", "7": "liver", "9": "spleen"}}))
    assert evaluate(root, "--overwrite", "--dataset", root / "other.json") == 0
    names = {key: each["name"] for key, each in metrics_of(root / "out")["classes"].items()}
    assert names == {"7": "liver", "9": "spleen", "300": "300", "301": "301"}


def test_a_bad_dataset_json_stops_it_only_if_it_was_asked_for(folders, drawn, capsys):
    root = folders({"a.nii": LABEL}, {"a.nii": LABEL})
    (root / "dataset.json").write_text("{")
    assert [evaluate(root, "--dataset", root / "dataset.json"), evaluate(root)] == [1, 0]
    error, warning = capsys.readouterr().err.splitlines()
    assert (error.startswith("error"), "dataset.json is not valid JSON" in warning) == (True, True)
    assert list(metrics_of(root / "out")["classes"]) == ["7", "300"]


def test_two_files_are_a_pair_whatever_their_names(folders, drawn):
    root = folders({"x.nii": LABEL}, {"a.nii": LABEL, "x.nii": SHIFTED})
    assert evaluate(root, predictions="predictions/x.nii", labels="labels/a.nii") == 0
    assert metrics_of(root / "out")["mean_dice"] == 1
    assert evaluate(root, "--overwrite", predictions="predictions/x.nii") == 0
    assert list(metrics_of(root / "out")["cases"]) == ["x"]


def test_the_picture_shows_the_worst_slice_the_same_way_up(folders, drawn):
    prediction, affine = LABEL.copy(), np.diag([*SPACING, 1])
    prediction[8:13, :, 6] = 0
    turn = [[2, -1], [0, 1], [1, -1]]
    files = [{"a.nii": (each, affine), "b.nii": reoriented(each, affine, turn)} for each in (prediction, LABEL)]
    root = folders(*files)
    for name in "ab":
        save_scan(root / f"images/{name}_0000.nii", -LABEL, affine)
    assert evaluate(root, "--images", root / "images") == 0
    assert len(drawn) == 2
    for each in drawn:
        np.testing.assert_array_equal([each.label, -each.image], [LABEL[:, ::-1, 6].T] * 2)
        assert (each.prediction.any(), each.aspect) == (False, pytest.approx(1.25 / 0.8))
    _picture.save_picture(root / "picture.png", drawn, {300: "kidney"})
    assert Image.open(root / "picture.png").width > 600


def test_earlier_results_and_runs_are_kept(folders, drawn, capsys):
    root = folders({"a.nii": LABEL}, {"a.nii": LABEL})
    assert [evaluate(root, *flags, out="labels") for flags in ([], [], ["--overwrite"])] == [0, 1, 0]
    assert "already holds metrics.json" in capsys.readouterr().err
    (root / "labels/checkpoint.pt").touch()
    assert evaluate(root, "--overwrite", out="labels") == 1
    assert "holds a run" in capsys.readouterr().err


def test_folders_with_no_name_in_common(folders, capsys):
    root = folders({"a_seg.nii": LABEL}, {"a.nii": LABEL})
    assert evaluate(root) == 1
    assert "predictions has a_seg, and" in capsys.readouterr().err
    assert not (root / "out").exists()
