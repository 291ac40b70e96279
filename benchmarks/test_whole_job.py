"""A whole job, from files to a saved prediction: an unedited MONAI script, with and without fastcore, and a tuned one.

Each contender runs once, in a process of its own. `--tiny` runs a small job, to check the scripts.
"""

import functools
import json
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import pytest

from benchmarks import scans
from benchmarks.measure import run_measured

TITLE = "The whole job"
CASES = ["Whole job"]
DEVICES = ["cpu"]
TURNS = 1

SCRIPTS = Path(__file__).parent / "whole_job"
COMMANDS = {
    "fastcore": ["-m", "fastcore", "run", SCRIPTS / "stock.py"],
    "MONAI": [SCRIPTS / "stock.py"],
    "MONAI tuned": [SCRIPTS / "tuned.py"],
}
CONTENDERS = list(COMMANDS)
TINY_FILE_SHAPE, TINY_FLAGS = (70, 60, 24), ["--epochs=2", "--patch=32", "--spacing", "7", "7", "8"]
# The share of voxels whose class may differ. After so few steps, many have two classes that differ only by rounding.
# In the tiny job, stock on one thread differs from stock on two in 0.7%. A shift by one voxel changes over half.
TIES, TINY_TIES = 0.005, 0.1


class Job(NamedTuple):
    seconds: dict  # by phase
    peak_bytes: int
    losses: list
    scores: dict
    prediction: nibabel.Nifti1Image


def write_cases(folder, shape):
    """Five CTs, each with its own number of slices."""
    for case, extra_slices in enumerate((-4, -2, 2, 4, 0)):
        for key, path in scans.ct_files((*shape[:2], shape[2] + extra_slices)).items():
            (folder / f"{key}s").mkdir(exist_ok=True)
            shutil.copy(path, folder / f"{key}s" / f"case_{case}.nii.gz")


@pytest.fixture(scope="module")
def job_of(request, tmp_path_factory):
    """Runs a contender, the first time that it is asked for."""
    shape, flags = (TINY_FILE_SHAPE, TINY_FLAGS) if request.config.getoption("--tiny") else (scans.CT_FILE_SHAPE, [])
    write_cases(data := tmp_path_factory.mktemp("data"), shape)

    @functools.cache
    def run(contender):
        out = tmp_path_factory.mktemp("out")
        seconds, peak_bytes = run_measured([sys.executable, *COMMANDS[contender], data, out, *flags])
        log = json.loads((out / "log.json").read_text())
        phases = {"start-up and exit": seconds - sum(log["seconds"].values())} | log["seconds"]
        (prediction,) = out.glob("*.nii.gz")
        return Job(phases, peak_bytes, log["losses"], log["scores"], nibabel.load(prediction))

    return run


def test_whole_job(request, job_of, record, report, entry):
    job = job_of(contender := entry[2])
    record([sum(job.seconds.values())], peak_bytes=job.peak_bytes)
    for phase, seconds in job.seconds.items():
        record([seconds], f": {phase}")
    if contender != "MONAI":
        ties = TINY_TIES if request.config.getoption("--tiny") else TIES
        compare(job, job_of("MONAI"), ties, lambda title, value: report(f"Whole job: {title}", contender, value))


def compare(actual, expected, ties, report):
    labels = [np.asarray(job.prediction.dataobj) for job in (actual, expected)]
    loss_errors, other_class = np.abs(np.divide(actual.losses, expected.losses) - 1), np.mean(labels[0] != labels[1])
    report("largest relative difference from a stock loss, in millionths", loss_errors.max() * 1e6)
    report("saved voxels whose class is not the stock one, per million", other_class * 1e6)
    # Each step carries the rounding of those before it.
    assert loss_errors[0] < 1e-5
    assert loss_errors.max() < 1e-4
    assert other_class < ties
    assert len(np.unique(labels[1])) > 1
    assert labels[0].dtype == labels[1].dtype
    np.testing.assert_allclose(actual.prediction.affine, expected.prediction.affine, atol=1e-5)
    assert actual.scores == pytest.approx(expected.scores, rel=1e-2)
