"""nnU-Net's predictor from files to files. Stock runs without its workers, whose start would take most of the time."""

import itertools
import multiprocessing
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from fastcore._targets.nnunet import blending, workers
from fastcore._targets.target import TARGETS, Unsupported
from tests.nnunet.plans import LISTING, REGIONS, labels_of, make_predictor, make_scan, read, write
from tests.patch.comparing import assert_same, patched, same_as_stock
from tests.support import python

# isort: split
from tests.nnunet import client

PLANS = {
    "plain": {},
    "regions": {"labels": REGIONS},
    "mirrored folds": {"folds": 2, "mirror_axes": (0, 2)},
    "2d": {"spacing": (1.5, 1.5), "patch_size": (8, 16), "mirror_axes": (0, 1)},
    "thick, padded, no Gaussian": {"spacing": (6.0, 1.5, 1.5), "use_gaussian": False},
    "transposed channels": {"channels": 2, "transpose": (1, 2, 0)},
    "cascade": {"previous_stage": "low"},
}
BLENDING, EXPORTING, LOADING = "sliding window", "predict_from_data_iterator", "preprocessing_iterator_fromfiles"


def write_cases(folder, count=3, channels=1):
    for case in range(count):
        for channel in range(channels):
            write(folder / f"images/case{case}_{channel:04}.nii.gz", make_scan(case + 10 * channel))
        write(folder / f"low/case{case}.nii.gz", labels_of(make_scan(case)))
    return str(folder / "images")


def files_in(folder):
    """Each case's files. Stock would start processes to list them."""
    files = sorted(map(str, Path(folder).iterdir()))
    return [list(channels) for _, channels in itertools.groupby(files, lambda file: file.rpartition("_")[0])]


@pytest.mark.parametrize(
    ("plan", "saves"), [*((plan, False) for plan in PLANS), ("regions", True), ("transposed channels", True)]
)
def test_the_files_are_stocks(tmp_path, monkeypatch, plan, saves):
    predictor = make_predictor(**PLANS[plan])
    images = write_cases(tmp_path, channels=PLANS[plan].get("channels", 1))
    earlier_stage = str(tmp_path / "low") if plan == "cascade" else None
    options = {"save_probabilities": saves, "folder_with_segs_from_prev_stage": earlier_stage}
    (stock := tmp_path / "stock").mkdir()
    predictor.predict_from_files_sequential(files_in(images), str(stock), **options)
    monkeypatch.delattr(multiprocessing.process.BaseProcess, "start")
    out, threads = tmp_path / "out", set(threading.enumerate())
    options |= {"num_processes_preprocessing": 2, "num_processes_segmentation_export": 2}
    _, report = patched(lambda: predictor.predict_from_files(images, str(out), **options), disable=["models"], check=1)
    assert sorted(path.name for path in out.iterdir()) == sorted(path.name for path in stock.iterdir())
    for path in stock.glob("*.nii.gz"):
        assert_same(read(out / path.name), read(path), 0)
        assert len(np.unique(read(path)[0])) > 2
    for path in stock.glob("*.npz"):
        assert_same(dict(np.load(out / path.name)), dict(np.load(path)), 2e-7)
        assert (out / path.name).with_suffix(".pkl").read_bytes() == path.with_suffix(".pkl").read_bytes()
    checked = {"create_nonzero_mask", "resample_data_or_seg", BLENDING, "convert_predicted_logits"}
    checked |= {"save_probabilities"} if saves else set()
    checked |= {"sample_foreground_locations"} if earlier_stage else set()
    assert (set(report.differences), set(report.replaced)) == (checked, {*checked, LISTING, LOADING, EXPORTING})
    assert (report.fallbacks, report.beyond_rounding) == ({}, [])
    assert not [each for each in set(threading.enumerate()) - threads if "tqdm" not in type(each).__module__]


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_blending_is_stocks_to_the_bit(calls, plan, precision):
    predictor = make_predictor(**PLANS[plan])
    image = 30 * torch.randn(predictor.network.in_channels, 7, 13, 27)
    with torch.autocast("cpu", enabled=precision != torch.float32):
        report = same_as_stock(lambda: predictor.predict_logits_from_preprocessed_data(image), 0, disable=["models"])
    assert report.replaced == {BLENDING: len(predictor.list_of_parameters)}
    assert set(calls) == {("cpp" if precision == torch.float32 else "reference", "add_half_window")}


def test_logits_that_overflow_raise_as_in_stock():
    with pytest.raises(RuntimeError, match="Encountered inf in predicted array"):
        patched(lambda: make_predictor().predict_logits_from_preprocessed_data(torch.full((1, 8, 8, 16), 1e7)))


def test_a_check_finds_a_wrong_blend(monkeypatch):
    monkeypatch.setattr(blending, "add_half_window", lambda sums, logits, weights: sums.add_(2 * logits * weights))
    predictor, image = make_predictor(), torch.randn(1, 8, 9, 16)
    _, report = patched(lambda: predictor.predict_logits_from_preprocessed_data(image), check=True)
    assert report.beyond_rounding == [BLENDING]


def test_arrays_come_back_in_order_and_their_properties_are_not_changed():
    predictor, properties = make_predictor(), {"spacing": [2.5, 1.0, 1.1]}
    images = [make_scan(case, (11 + case, 20, 27))[None] for case in range(5)]
    expected = [predictor.predict_single_npy_array(image, dict(properties)) for image in images]
    arguments = (images, None, [properties] * 5, None, 2, False, 1)
    found, report = patched(lambda: predictor.predict_from_list_of_npy_arrays(*arguments), disable=["models"])
    assert_same(found, expected, 0)
    assert (list(properties), report.replaced["preprocessing_iterator_fromnpy"]) == (["spacing"], 1)


def test_cases_are_loaded_ahead_but_not_without_bound():
    loaded = [threading.Event() for _ in range(9)]
    cases = workers._ahead(lambda index: loaded[index].set() or index, 9, workers=2)
    assert next(cases) == 0
    assert loaded[2].wait(60)
    cases.close()
    assert not loaded[3].is_set()


def test_an_unreadable_scan_is_named_and_earlier_results_are_kept(tmp_path):
    images = write_cases(tmp_path)
    (tmp_path / "images/case2_0000.nii.gz").write_text("no scan")
    with pytest.raises(RuntimeError, match="case 3 of 3") as raised:
        patched(lambda: make_predictor().predict_from_files(images, str(tmp_path / "out")))
    assert "case2_0000.nii.gz" in str(raised.value.__cause__)
    assert read(tmp_path / "out/case0.nii.gz")[0].shape == make_scan().shape


def test_an_error_in_the_export_reaches_the_caller(tmp_path):
    (tmp_path / "out/case0.nii.gz").mkdir(parents=True)
    with pytest.raises(RuntimeError, match="case0"):
        patched(lambda: make_predictor().predict_from_files(write_cases(tmp_path, 1), str(tmp_path / "out")))


def test_code_of_the_users_keeps_its_processes(monkeypatch):
    (exporting,) = [target for target in TARGETS if type(target) is workers.Exporting]
    with pytest.raises(Unsupported, match="Mine may not be safe on threads"):
        exporting.check(make_predictor(normalization_schemes=["Mine"]))
    client.rebind(monkeypatch)
    with pytest.raises(Unsupported, match="the program has replaced convert_predicted"):
        exporting.check(make_predictor())


@pytest.mark.slow
def test_a_client_with_its_own_loop_and_export(tmp_path, monkeypatch):
    predictor, images = make_predictor(), write_cases(tmp_path, 2)
    expected = predictor.predict_from_files_sequential(files_in(images), None)

    def program():
        client.rebind(monkeypatch)
        return predictor.predict_from_files(images)

    found, report = patched(program, disable=["models"], check=True)
    assert_same(found, expected, 0)
    in_worker = {"resample_data_or_seg": 2 * 2 + 2, "LabelManager": 2}
    assert report.replaced == {LISTING: 1, LOADING: 1, "create_nonzero_mask": 2, BLENDING: 2} | in_worker
    assert (report.fallbacks, report.beyond_rounding, report.differences["LabelManager"]) == ({}, [], 0)


def test_the_patch_imports_nothing_of_nnunet_before_the_program_does():
    code = """if True:
        import sys
        from fastcore import patch
        patch.install(quiet=True)
        import nnunetv2
        assert "torch" not in sys.modules
        import torch
        assert "fastcore._targets.nnunet.export" in sys.modules
        assert not [name for name in sys.modules if name.startswith(("nnunetv2.", "monai", "batchgenerators"))]
        from nnunetv2.preprocessing.cropping.cropping import create_nonzero_mask
        create_nonzero_mask(torch.ones(1, 3, 3, 3).numpy())
        assert (patch.report().replaced, patch.report().warnings) == ({"create_nonzero_mask": 1}, [])
    """
    python(code)
