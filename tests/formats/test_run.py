"""run_v1.pt is the train command's checkpoint after step 5 of 12, on the data that `decathlon` makes here."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

from fastcore.cli.stored_run.loading import load_run
from fastcore.cli.stored_run.migration import migrated
from fastcore.cli.stored_run.plan import Plan
from tests.cli.runs import checkpoint_of, edit, metrics_of, train
from tests.support import decathlon

STORED = Path(__file__).with_name("run_v1.pt")


@pytest.mark.parametrize("with_what_it_ignored", [False, True])
def test_version_1_of_a_run_resumes(tmp_path, with_what_it_ignored):
    data, out, saved = decathlon(tmp_path / "data", shape=(16, 18)), tmp_path / "out", torch.load(STORED)
    if with_what_it_ignored:
        edit(data, lambda listing: listing.update(validation=listing["training"][1:2], modality={"0": "CT"}))
        edit(data, lambda listing: listing["training"][0].update(fold=3, image2="other.nii"))
        label = nibabel.load(path := data / "labelsTr/case_1.nii.gz")
        nibabel.save(nibabel.Nifti1Image(np.asarray(label.dataobj), np.diag([-3, 2, 1, 1])), path)
    out.mkdir()
    shutil.copy(STORED, out / "checkpoint.pt")
    assert train(data, out, "--patch-size", "8", "--resume", epochs=3) == 0
    before, after = (torch.as_tensor(run["progress"]["losses"]) for run in (saved, checkpoint_of(out)))
    assert (len(before), metrics_of(out)["steps"]) == (5, 12)
    assert torch.equal(after[:5], before)
    assert after[5:].max() < before[0]  # it went on from the trained weights
    assert metrics_of(out)["data"]["held_out"] == ["case_0.nii.gz", "case_5.nii.gz"]
    assert load_run(out).plan == Plan(2)
    assert train(data, out, "--resume", epochs=3) == 0  # and so does what that stored


def test_version_1_of_a_run_as_the_next_release_saved_it(tmp_path, capsys):
    """That completed the config and marked it, but kept the checksums."""
    data, saved = decathlon(tmp_path / "data", shape=(16, 18)), torch.load(STORED)
    config = migrated(saved)["config"] | {"first_release": True}
    del config["match_by_index"]
    progress = saved["progress"] | {
        "version": 2,
        "validations": [],
        "data": saved["progress"]["data"] | {"held_out": 2},
    }
    torch.save(saved | {"format_version": 2, "config": config, "progress": progress}, tmp_path / "checkpoint.pt")
    assert train(data, tmp_path, "--resume", epochs=3) == 0
    assert "changed" not in capsys.readouterr().err
    assert metrics_of(tmp_path)["config"]["match_by_index"]
