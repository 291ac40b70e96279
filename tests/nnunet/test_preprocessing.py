"""nnU-Net's fingerprint and preprocessing, stock against patched."""

import json
import multiprocessing
import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastcore._targets.nnunet import workers
from fastcore._targets.target import Unsupported
from tests.nnunet.plans import LABELS, LISTING, REGIONS, labels_of, make_plans, make_scan, write
from tests.patch.comparing import assert_same, patched, same_as_stock

# isort: split
import blosc2
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.preprocessing.cropping.cropping import create_nonzero_mask
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

NAME, CASES = "Dataset001_Test", range(3)
IGNORING = {"labels": {"background": 0, "a": 1, "b": 2, "ignore": 3}}


@given(
    st.lists(st.sampled_from([1, 2, 3, 7, 12]), min_size=2, max_size=3),
    st.sampled_from([0, 0.05, 0.5, 0.8, 1]),
    st.booleans(),
    st.integers(0, 999),
)
def test_the_nonzero_mask(shape, zeros, has_border, seed):
    data = (np.random.default_rng(seed).random((*shape, 2)) >= zeros).astype("f4").T
    data = np.pad(data, [(0, 0), *[(1, 1)] * len(shape)], constant_values=np.nan) if has_border else data
    assert same_as_stock(lambda: create_nonzero_mask(data), 0).replaced == {"create_nonzero_mask": 1}


@pytest.mark.parametrize("dtype", ["f4", "i1"])
@pytest.mark.parametrize("wanted", [[1, 2, 3, 9], [(3, 1), [2, 2], (9,), np.int64(1)], [[-1, 0, 1]], [8, (9,)], []])
@pytest.mark.parametrize("least", [5, 10000])
def test_the_same_foreground_voxels_are_drawn(dtype, wanted, least):
    scan = make_scan()
    labels = np.where(scan == 0, -1, labels_of(scan).astype(dtype))[None].transpose(0, 2, 3, 1)
    sample = DefaultPreprocessor._sample_foreground_locations
    report = same_as_stock(lambda: sample(labels, wanted, min_num_samples=least), 0, check=True)
    assert report.replaced == {"sample_foreground_locations": 1}


def write_dataset(folder, monkeypatch, labels=LABELS, channels=1):
    """Returns the folders of the raw and the preprocessed data set, dataset.json, and each case's files."""
    for name in ("raw", "preprocessed", "results"):
        monkeypatch.setenv(f"nnUNet_{name}", str(folder / name))
    raw, preprocessed, files = folder / "raw" / NAME, folder / "preprocessed" / NAME, []
    for case in CASES:
        images = [raw / f"imagesTr/case{case}_{channel:04}.nii.gz" for channel in range(channels)]
        for channel, path in enumerate(images):
            write(path, make_scan(case + 10 * channel))
        write(label := raw / f"labelsTr/case{case}.nii.gz", labels_of(make_scan(case)))
        files.append((list(map(str, images)), str(label)))
    names = {str(channel): "CT" for channel in range(channels)}
    dataset = labels | {"file_ending": ".nii.gz", "numTraining": len(CASES), "channel_names": names}
    preprocessed.mkdir(parents=True)
    for each in (raw, preprocessed):
        (each / "dataset.json").write_text(json.dumps(dataset))
    monkeypatch.delattr(multiprocessing.process.BaseProcess, "start")
    return raw, preprocessed, dataset, files


def stored(stem):
    arrays = [blosc2.open(f"{stem}{suffix}.b2nd", mode="r") for suffix in ("", "_seg")]
    return [(each[:], each.chunks, each.blocks) for each in arrays], pickle.loads(stem.with_suffix(".pkl").read_bytes())


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (LABELS, {"channels": 2, "transpose": (1, 0, 2)}),
        (REGIONS, {"spacing": (6.0, 0.5, 0.55)}),
        (IGNORING, {"spacing": (2.0, 2.2), "patch_size": (8, 8)}),
    ],
)
def test_the_preprocessed_files_are_stocks(tmp_path, monkeypatch, labels, options):
    _, folder, dataset, files = write_dataset(tmp_path, monkeypatch, labels, options.get("channels", 1))
    (folder / "nnUNetPlans.json").write_text(json.dumps(make_plans(**options)))
    plans, preprocessor = PlansManager(make_plans(**options)), DefaultPreprocessor(verbose=False)
    _, report = patched(lambda: preprocessor.run(1, "it", "nnUNetPlans", 2), check=1)
    for case in CASES:
        stock = tmp_path / f"case{case}"
        preprocessor.run_case_save(str(stock), *files[case], plans, plans.get_configuration("it"), dataset)
        assert_same(stored(folder / f"it/case{case}"), stored(stock), 1e-7)
    each_case = {"create_nonzero_mask": 3, "resample_data_or_seg": 6, "sample_foreground_locations": 3}
    assert report.replaced == each_case | {LISTING: 1, "DefaultPreprocessor": 1}
    assert (report.fallbacks, report.beyond_rounding) == ({}, [])


def test_the_fingerprint_and_the_integrity_check(tmp_path, monkeypatch):
    raw, _, _, files = write_dataset(tmp_path, monkeypatch)
    extractor, _ = patched(lambda: DatasetFingerprintExtractor(1, 2))
    extractor.num_foreground_voxels_for_intensitystats = 300
    (_, found), report = patched(lambda: (verify_dataset_integrity(str(raw), 2), extractor.run()))
    shapes, _, samples, *_ = zip(*(extractor.analyze_case(*case, SimpleITKIO, 100) for case in files), strict=True)
    assert list(map(tuple, found["shapes_after_crop"])) == list(shapes)
    assert found["foreground_intensity_properties_per_channel"][0]["mean"] == float(np.mean(samples))
    assert report.replaced.keys() >= {"verify_dataset_integrity", "DatasetFingerprintExtractor", "create_nonzero_mask"}
    write(raw / "labelsTr/case1.nii.gz", labels_of(make_scan()) + 7)
    with pytest.raises(RuntimeError, match="unexpected labels"):
        patched(lambda: verify_dataset_integrity(str(raw), 2))


def test_many_cases_on_many_cores_keep_their_processes(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    workers._check_dataset({"numTraining": 1000}, 1)
    with pytest.raises(Unsupported, match="enough cases"):
        workers._check_dataset({"numTraining": 100}, 8)
