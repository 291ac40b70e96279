"""The train command on two real gloo processes."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pytest
import torch
from monai.networks.nets import UNet

from fastcore.cli.common.job import Job
from fastcore.cli.train.cases.folder import read_folder
from fastcore.cli.train.validation import validate
from fastcore.metrics import DiceMetric
from tests import forks
from tests.cli.runs import arguments, assert_same_run, checkpoint_of, metrics_of, train
from tests.support import LOOPBACK, ROOT, decathlon, environment, save, torchrun

FLAGS = ("--patch-size", "8", "--batch-size", "2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three cases are held out of `data`, and one of `few`, so that rank 1 has none."""
    folder = tmp_path_factory.mktemp("torchrun")
    data = decathlon(folder / "data", shape=(16, 18), cases=12)
    for part in ("imagesTr", "labelsTr"):  # a larger case, so that the shares differ in patches
        save(data / part / "case_1.nii.gz", np.eye(24, dtype=np.uint8))
    decathlon(folder / "few", shape=(16, 18), cases=4)
    save(shutil.copytree(data, folder / "bad") / "labelsTr/case_2.nii.gz", np.full((16, 18), 7, np.uint8))
    return folder


@pytest.fixture(scope="module")
def runs(folder):
    """For each run, what each rank saw."""

    def plan(out, *flags, data="data", **events):
        return {"arguments": arguments(folder / data, folder / out, *FLAGS, *flags, epochs=2), **events}

    plans = {
        "whole": plan("whole"),
        "light": plan("light", "--augment", "light", "--cache", "disk"),
        "stock": plan("stock", "--augment", "light", "--stock"),
        "stopped": plan("resumed", signal=15),
        "resumed": plan("resumed", "--resume"),
        "few": plan("of few", "--stock", data="few"),
        "bad": plan("of bad", data="bad"),
        "again": plan("whole"),
        "full": plan("full", full=True),
        "unlike": plan("unlike") | {"on rank 1": ["--epochs", "3"]},
        "crash": plan("crash", crash=2),
    }
    (folder / "plans.json").write_text(json.dumps(plans))
    forks.two_ranks("-m", "tests.cli.two_ranks", folder)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: [rank[name] for rank in ranks] for name in plans}


def test_each_rank_reads_its_share_and_only_rank_0_speaks(runs):
    pytest.importorskip("fastcore._C")  # without it, each rank warns
    first, second = runs["whole"]
    assert (first["status"], first["err"], second["status"], second["out"] + second["err"]) == (0, "", 0, "")
    assert "on 2 ranks of cpu" in first["out"]
    assert set(first["read"]) & set(second["read"]) == {"case_1.nii.gz"}  # it pads nine training cases to ten
    assert len(set(first["read"] + second["read"])) == 12
    different = set(map(tuple, first["batches"] + second["batches"]))
    assert len(first["batches"]) == len(second["batches"]) == len(different) / 2


@pytest.mark.parametrize(("data", "out"), [("data", "whole"), ("few", "of few")])
def test_the_score_is_that_of_the_saved_model_on_each_case_once(runs, folder, data, out):
    saved = checkpoint_of(folder / out)
    model = UNet(**saved["config"]["network"])
    model.load_state_dict(saved["model"])
    expected, _ = validate(Job(), read_folder(folder / data, Job()), model, (8, 8), DiceMetric())
    assert any(expected)
    assert [row["dice"] for row in metrics_of(folder / out)["dice"]] == pytest.approx(expected)


def test_stock_sees_the_same_batches(runs, folder):
    ours, stock = (torch.tensor([rank["batches"] for rank in runs[name]]) for name in ("light", "stock"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-6)  # a fused scale and shift round once
    ours, stock = (checkpoint_of(folder / out)["progress"]["losses"][:3] for out in ("light", "stock"))
    torch.testing.assert_close(ours, stock, rtol=1e-3, atol=0)


def test_a_signal_to_one_rank_stops_both_and_they_resume_exactly(runs, folder, capsys):
    assert [(rank["status"], len(rank["batches"])) for rank in runs["stopped"]] == [(143, 15)] * 2
    assert_same_run(folder / "resumed", folder / "whole")
    assert train(folder / "data", folder / "resumed", *FLAGS, "--resume", epochs=2) == 1
    assert "the run had 2 process(es), but this job has 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bad", "case_2.nii.gz contains the value 7"),
        ("again", "already holds"),
        ("full", "disk full"),
        ("unlike", "epochs is 3 on rank 1, but 2 on rank 0"),
    ],
)
def test_one_ranks_error_ends_both_with_one_line(runs, name, message):
    first, second = runs[name]
    assert (first["status"], second["status"], second["err"]) == (1, 1, "")
    (line,) = first["err"].splitlines()
    assert message in line


def test_a_crash_in_a_step_ends_both(runs):
    first, second = runs["crash"]
    advice = "out of memory while training; lower --batch-size, --patch-size or --model-size"
    assert (first["status"], second["status"], second["err"]) == (1, 1, f"error on rank 1: UserError: {advice}\n")


def test_ctrl_c_on_torchrun_leaves_a_checkpoint(folder, tmp_path):
    command = [*torchrun(), "-m", "fastcore", *arguments(folder / "few", tmp_path, *FLAGS, epochs=10**5)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment(LOOPBACK), **options) as job:
        started = any(line.startswith("epoch 1/") for line in job.stdout)
        job.send_signal(signal.SIGINT)
        output = job.communicate(timeout=300)[0]
    assert started
    assert output.count(f"interrupted after step {len(checkpoint_of(tmp_path)['progress']['losses'])} of") == 1
