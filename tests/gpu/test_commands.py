"""The train and predict commands on a GPU."""

import math

import nibabel
import pytest

from fastcore import backend as backends
from fastcore.cli import main
from tests.cli.runs import metrics_of
from tests.support import decathlon


@pytest.mark.parametrize("amp", [[], ["--amp"]], ids=["float32", "amp"])
def test_a_run_from_a_gpu_predicts_there_as_on_the_cpu(gpu, tmp_path, amp):
    data, out = decathlon(tmp_path / "data", cases=3), tmp_path / "run"
    small = ["--epochs", "1", "--model-size", "small", "--patch-size", "8", "--batch-size", "2"]
    with backends.use("auto"):  # scans are prepared on the host
        assert not main(["train", str(data), "--out", str(out), "--device", gpu.device, *small, *amp])
        for name, device in (("gpu", gpu.device), ("cpu", "cpu")):
            folders = [str(out), str(data / "imagesTr" / "case_0.nii.gz"), "--out", str(tmp_path / name)]
            assert not main(["predict", *folders, "--device", device, *amp * (name == "gpu")])
    assert all(map(math.isfinite, metrics_of(out)["epoch_losses"]))
    on_gpu, on_cpu = (nibabel.load(tmp_path / name / "case_0.nii.gz").get_fdata() for name in ("gpu", "cpu"))
    assert (on_gpu == on_cpu).mean() > 0.95  # a barely trained network has many near ties
