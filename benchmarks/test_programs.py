"""The suite: short stock programs of the kinds that users publish, each under `python` and under `fastcore run`.

It needs nnU-Net's environment, with the packages that `make bench-programs` adds. Each program runs once, in a process
of its own, whose memory is the row's.
"""

import functools
import importlib.util
import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import pytest

if not importlib.util.find_spec("nnunetv2"):
    pytest.skip("nnU-Net is missing", allow_module_level=True)

from benchmarks import program_data
from benchmarks import test_nnunet_prediction as nnunet
from benchmarks.measure import run_measured
from benchmarks.report import SUITE, WHOLE_PROCESS

TITLE = SUITE
CASES = {  # the script, and the epochs that take stock about half a minute
    "A bundle that trains a 3D UNet": ("bundle_training", 4),
    "A bundle that predicts 105 classes": ("bundle_prediction", 1),
    "2D classification, DenseNet121": ("classification_2d", 1),
    "3D classification, ResNet18": ("classification_3d", 7),
    "A ResNet34 Unet without MONAI": ("resnet_unet", 1),
    "BraTS with SegResNet": ("brats", 1),
    "VoxelMorph": ("voxelmorph", 1),
    "SwinUNETR": ("swin_unetr", 1),
    "TorchIO under Lightning": ("torchio_lightning", 7),
    "2D diffusion": ("diffusion", 5),
    "2D segmentation": ("segmentation_2d", 6),
    "RetinaNet": ("retinanet", 1),
    "nnU-Net's prediction": ("nnunet_prediction", 1),
}
LAUNCHERS = {"fastcore": ["-m", "fastcore", "run"], "stock": []}
CONTENDERS = list(LAUNCHERS)
DEVICES = ["cpu"]
TURNS = 1


class Outcome(NamedTuple):
    seconds: float  # after the imports
    losses: list
    scores: dict
    process_seconds: float
    peak_bytes: int
    predictions: list


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory):
    """Runs a program, the first time that it is asked for."""
    program_data.write_all(data := tmp_path_factory.mktemp("data"))
    nnunet.write_model(data / "nnunet/model", *nnunet.plans_and_dataset(nnunet.FULL, spacing=(3.5, 3, 3)))
    (data / "nnunet/images").mkdir()
    shutil.copy(data / "ct/images/case_0.nii.gz", data / "nnunet/images/ct_0000.nii.gz")

    @functools.cache
    def run(case, contender):
        (name, epochs), out = CASES[case], tmp_path_factory.mktemp("out")
        script = Path(__file__).with_name("programs") / f"{name}.py"
        seconds, peak = run_measured([sys.executable, *LAUNCHERS[contender], script, data, out, f"--epochs={epochs}"])
        log, predictions = json.loads((out / "log.json").read_text()), sorted(out.glob("*.nii.gz"))
        return Outcome(**log, process_seconds=seconds, peak_bytes=peak, predictions=predictions)

    return run


def test_program(outcome_of, record, report, entry):
    case, _, contender = entry
    found = outcome_of(case, contender)
    record([found.seconds], peak_bytes=found.peak_bytes)
    record([found.process_seconds], WHOLE_PROCESS)
    if contender == "fastcore":
        compare(found, outcome_of(case, "stock"), lambda title, value: report(f"{case}: {title}", contender, value))


def compare(found, expected, report):
    assert expected.losses or expected.predictions
    if expected.losses:
        errors = np.abs(np.subtract(found.losses, expected.losses)) / np.abs(expected.losses).max()
        report("largest difference from a stock loss, in millionths of the largest", errors.max() * 1e6)
        assert errors[0] < 1e-3  # what `--check` takes for rounding
        assert errors.max() < 0.02  # each step carries the rounding of those before it
    assert found.scores == pytest.approx(expected.scores, rel=0.02, abs=0.01)
    for paths in zip(found.predictions, expected.predictions, strict=True):
        ours, stock = map(nibabel.load, paths)
        other_class = np.mean(np.asarray(ours.dataobj) != np.asarray(stock.dataobj))
        report("saved voxels whose class is not the stock one, per million", other_class * 1e6)
        assert other_class < nnunet.TIES
        assert len(np.unique(stock.dataobj)) > 1
        assert ours.get_data_dtype() == stock.get_data_dtype()
        np.testing.assert_allclose(ours.affine, stock.affine, atol=1e-5)
