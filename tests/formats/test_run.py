"""run_v1.pt is the train command's checkpoint after step 5 of 12, on the data that `decathlon` makes here."""

import shutil
from pathlib import Path

import torch

from tests.cli.runs import checkpoint_of, metrics_of, train
from tests.support import decathlon

STORED = Path(__file__).with_name("run_v1.pt")


def test_version_1_of_a_run_resumes(tmp_path):
    data, out, saved = decathlon(tmp_path / "data", shape=(16, 18)), tmp_path / "out", torch.load(STORED)
    out.mkdir()
    shutil.copy(STORED, out / "checkpoint.pt")
    assert train(data, out, "--patch-size", "8", "--resume", epochs=3) == 0
    before, after = (torch.as_tensor(run["progress"]["losses"]) for run in (saved, checkpoint_of(out)))
    assert (len(before), metrics_of(out)["steps"]) == (5, 12)
    assert torch.equal(after[:5], before)
    assert after[5:].max() < before[0]  # it went on from the trained weights
