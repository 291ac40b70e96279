"""The work that a GPU would wait for: unedited programs in which a one-voxel convolution stands in for the network.

Each runs once, in a process of its own, and is timed after its imports. `--tiny` runs one epoch, to check the scripts.
"""

import functools
import json
import statistics
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest

from benchmarks import program_data
from benchmarks.measure import run_measured

TITLE = "Around the network"
DEVICES = ["cpu"]
TURNS = 1

FOLDER = Path(__file__).parent
# The script, and the epochs that take MONAI about five seconds
CASES = {
    "Around the network: cached CTs": ("cached_cts", 40),
    "Around the network: uncached CTs": ("uncached_cts", 2),
    "Around the network: small pictures": ("pictures", 2),
    "Around the network: patches of pictures": ("slices", 10),
    "Around the network: predicting and saving CTs": ("prediction", 1),
    "Around the network: two workers": ("workers", 1),
    "Around the network: two workers, short epochs": ("short_epochs", 10),
}
LAUNCHERS = {"fastcore": ["-m", "fastcore", "run"], "MONAI": []}
CONTENDERS = list(LAUNCHERS)
TIES = 1e-4  # the share of saved voxels whose two best classes may differ only by rounding


@pytest.fixture(scope="module")
def run(request, tmp_path_factory):
    """Runs a program the first time that it is asked for. Gives its log, its peak memory and its output folder."""
    program_data.write_all(data := tmp_path_factory.mktemp("data"))

    @functools.cache
    def run(case, contender):
        (script, epochs), out = CASES[case], tmp_path_factory.mktemp("out")
        arguments = [data, out, f"--epochs={1 if request.config.getoption('--tiny') else epochs}"]
        command = [sys.executable, *LAUNCHERS[contender], FOLDER / "around_network" / f"{script}.py", *arguments]
        peak_bytes = run_measured(command)[1]
        return json.loads((out / "log.json").read_text()), peak_bytes, out

    return run


def test_program(run, record, entry):
    case, _, contender = entry
    log, peak_bytes, out = run(case, contender)
    record([log["seconds"]], peak_bytes=peak_bytes)
    if contender == "MONAI":
        return
    stock_log, _, stock_out = run(case, "MONAI")
    saved = sorted(stock_out.glob("*.nii.gz"))
    assert saved or stock_log["losses"]
    assert log["losses"] == pytest.approx(stock_log["losses"], rel=1e-4)
    assert log["scores"] == pytest.approx(stock_log["scores"], rel=1e-3)
    for path in saved:
        found, expected = nibabel.load(out / path.name), nibabel.load(path)
        assert found.get_data_dtype() == expected.get_data_dtype()
        np.testing.assert_allclose(found.affine, expected.affine, atol=1e-5)
        assert expected.get_fdata().std() > 0
        assert np.mean(found.get_fdata() != expected.get_fdata()) < TIES


def test_geometric_mean(run, report):
    gains = [run(case, "MONAI")[0]["seconds"] / run(case, "fastcore")[0]["seconds"] for case in CASES]
    report("Around the network: times as fast as MONAI, geometric mean", "fastcore", statistics.geometric_mean(gains))
