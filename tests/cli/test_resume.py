"""A run that was stopped and resumed ends as one that never was."""

import signal
import sys

import numpy as np
import pytest
import torch

from fastcore.cli import main
from fastcore.cli.train import loop as _loop
from fastcore.cli.train import validation as _validation
from tests import forks
from tests.cli.runs import arguments, assert_same_run, checkpoint_of, edit, metrics_of, train
from tests.support import decathlon, save

FLAGS = ("--patch-size", "8")  # four steps an epoch


@pytest.fixture
def data(tmp_path):
    return decathlon(tmp_path / "data", shape=(16, 18))


def stopped(data, out, step, action, *flags):
    """Trains for three epochs, with the action in the middle of that step."""
    real = _loop.Trainer._step

    def interrupted(self, batch):
        loss = real(self, batch)
        if len(self.losses) + 1 == step:
            action()
        return loss

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_loop.Trainer, "_step", interrupted)
        return train(data, out, *FLAGS, *flags, epochs=3)


@pytest.mark.parametrize("mode", [[], ["--stock"], ["--amp", "--cache", "disk"]])
def test_signals_leave_a_checkpoint_that_resumes_exactly(data, tmp_path, capsys, mode):
    whole, out, handler = tmp_path / "whole", tmp_path / "out", signal.getsignal(signal.SIGTERM)
    assert train(data, whole, *FLAGS, *mode, epochs=3) == 0
    for step, number in ((1, signal.SIGINT), (4, signal.SIGTERM), (10, signal.SIGINT), (12, signal.SIGINT)):
        flags = [*mode, "--resume"] if step > 1 else mode
        assert stopped(data, out, step, lambda number=number: signal.raise_signal(number), *flags) == 128 + number
        assert f"after step {step} of 12; to carry on" in capsys.readouterr().err
        assert checkpoint_of(out)["epoch"] == step // 4
    before = checkpoint_of(out)["progress"]["seconds"]
    assert train(data, out, *FLAGS, *mode, "--resume", epochs=3) == 0
    assert_same_run(out, whole)
    assert metrics_of(out)["seconds"]["model"] == round(before["model"], 4)
    assert signal.getsignal(signal.SIGTERM) is handler


def test_flags_that_are_left_out_are_the_runs_own(data, tmp_path):
    flags = ("--model", "dynunet", "--activation", "softmax", "--spacing", "1.25", "--fold", "1", "--lr", "0.003")
    assert train(data, tmp_path / "whole", *FLAGS, *flags, epochs=3) == 0
    assert stopped(data, tmp_path / "out", 3, lambda: signal.raise_signal(signal.SIGINT), *flags) == 130
    assert main(["train", "--out", str(tmp_path / "out"), "--device", "cpu", "--resume"]) == 1
    assert not (tmp_path / "out/demo_data").exists()
    assert main(["train", str(data), "--out", str(tmp_path / "out"), "--device", "cpu", "--resume"]) == 0
    assert_same_run(tmp_path / "out", tmp_path / "whole")


def test_a_signal_during_validation_records_no_partial_score(data, tmp_path, monkeypatch):
    assert train(data, tmp_path / "whole", *FLAGS, epochs=3) == 0
    real = _validation._dice
    with monkeypatch.context() as patch:
        patch.setattr(_validation, "_dice", lambda *given: signal.raise_signal(signal.SIGTERM) or real(*given))
        assert train(data, tmp_path / "out", *FLAGS, epochs=3) == 143
    assert not (tmp_path / "out/best.pt").exists()
    assert train(data, tmp_path / "out", "--resume", epochs=3) == 0
    assert_same_run(tmp_path / "out", tmp_path / "whole")


@pytest.mark.parametrize("mode", [[], ["--stock"]])
def test_more_epochs_go_on_along_the_longer_schedule(data, tmp_path, monkeypatch, capsys, mode):
    out, rates, step = tmp_path / "out", [], _loop.Trainer._step
    assert train(data, out, *FLAGS, *mode, "--val-every", "2", epochs=1) == 0
    before = metrics_of(out)

    def recorded(self, batch):
        rates.append(float(self.parts.optimizer.param_groups[0]["lr"]))
        return step(self, batch)

    monkeypatch.setattr(_loop.Trainer, "_step", recorded)
    assert stopped(data, out, 7, lambda: signal.raise_signal(signal.SIGINT), "--resume") == 130
    assert main(["train", str(data), "--out", str(out), "--device", "cpu", "--resume"]) == 0
    assert "warning: the sch" not in capsys.readouterr().err
    assert rates == pytest.approx(0.005 * (1 + np.cos(np.pi * np.arange(4, 12) / 12)))
    after = metrics_of(out)
    assert (after["epoch_losses"][:1], after["validations"][:1]) == (before["epoch_losses"], before["validations"])
    assert [each["epoch"] for each in after["validations"]] == [1, 2, 3]
    assert train(data, out, "--resume", epochs=2) == 1
    assert "had --epochs 3, but this command has --epochs 2" in capsys.readouterr().err


def test_a_second_ctrl_c_stops_at_once(data, tmp_path):
    assert stopped(data, tmp_path / "out", 6, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]) == 130
    assert len(checkpoint_of(tmp_path / "out")["progress"]["losses"]) == 4


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_a_killed_run_resumes_from_its_last_checkpoint(data, tmp_path):
    code = f"""
import os, signal
from fastcore.cli.train import loop as _loop
from fastcore.cli import main
_loop.CHECKPOINT_SECONDS, step = 0, _loop.Trainer._step
def dying(self, batch):
    return os.kill(os.getpid(), signal.SIGKILL) if len(self.losses) == 6 else step(self, batch)
_loop.Trainer._step = dying
main({arguments(data, tmp_path / "out", *FLAGS, epochs=3)!r})
"""
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    assert forks.python("-c", code, check=False, env=threads).returncode == -signal.SIGKILL
    assert len(checkpoint_of(tmp_path / "out")["progress"]["losses"]) == 6
    assert train(data, tmp_path / "out", *FLAGS, "--resume", epochs=3) == 0
    assert train(data, tmp_path / "whole", *FLAGS, epochs=3) == 0
    assert_same_run(tmp_path / "out", tmp_path / "whole")


def test_another_run_is_refused_and_nothing_is_lost(data, tmp_path, capsys):
    out = tmp_path / "out"

    def refused(message, *flags):
        before = {path: path.read_bytes() for path in out.glob("*")}
        assert train(data, out, "--resume", *flags) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
        assert {path: path.read_bytes() for path in out.glob("*")} == before

    refused("drop --resume to start a new run")
    assert train(data, out) == 0
    refused("had --lr 0.01 and --seed 0, but this command has --lr 0.1 and --seed 3", "--seed", "3", "--lr", "0.1")
    refused("had --patch-size 16 16, but this command has --patch-size 8 8", *FLAGS)
    refused("had no --stock, but this command has --stock", "--stock")
    refused("had --spacing 1.0 1.0, but this command has --spacing 2.0 2.0", "--spacing", "2")
    refused("had --model unet and --fold 0, but", "--model", "dynunet", "--fold", "1")
    save(data / "labelsTr/case_2.nii.gz", np.ones((16, 18), np.uint8))
    refused("the case case_2.nii.gz has changed")
    edit(data, lambda listing: listing["training"].pop())
    refused("had 6 cases, but the data now has 5")
    edit(data, lambda listing: listing["labels"].update({"3": "more"}))
    refused("other labels")

    saved, path = checkpoint_of(out), out / "checkpoint.pt"
    path.write_bytes(path.read_bytes()[:999])
    refused("checkpoint.pt is damaged")
    torch.save(saved | {"progress": {"version": 99}}, path)
    refused("from a later release")
    torch.save({key: saved[key] for key in ("format_version", "model", "optimizer", "epoch", "config")}, path)
    refused("cannot be resumed")
