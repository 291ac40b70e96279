"""The three commands from end to end, as they are and under `run`."""

import json
import pickle
import re
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.nnunet.plans import LABELS, labels_of, make_scan, read, write
from tests.support import ROOT, run

blosc2 = pytest.importorskip("blosc2")

DATASET = "Dataset001_Test"
MODEL = f"results/{DATASET}/ShortTrainer__nnUNetPlans__3d_fullres"


def side_by_side(folder, command, *arguments, results=None):
    """Runs it in the folders `stock` and `patched` at once, and returns the patch's report."""

    def run_in(name, *start):
        settings = {
            "nnUNet_raw": folder / "raw",
            "nnUNet_preprocessed": folder / name / "preprocessed",
            "nnUNet_results": folder / (results or name) / "results",
            "nnUNet_extTrainer": Path(__file__).with_name("trainers"),
            "nnUNet_n_proc_DA": int(command != "nnUNetv2_train"),  # training workers would not be seeded
            "PYTHONPATH": ROOT,
        }
        (folder / name).mkdir(exist_ok=True)
        return run(*start, *arguments, cwd=folder / name, env={key: str(value) for key, value in settings.items()})

    with ThreadPoolExecutor() as pool:
        stock = pool.submit(run_in, "stock", Path(sysconfig.get_path("scripts"), command))
        report = run_in("patched", sys.executable, "-m", "fastcore", "run", command).stderr
        stock.result()
    assert "the patch of" not in report
    assert "was compared with" not in report
    return report


def both(folder, path, load):
    return [load(folder / name / path) for name in ("patched", "stock")]


@pytest.mark.slow
def test_preprocessing_training_and_prediction_give_stocks_files(tmp_path):
    raw = tmp_path / "raw" / DATASET
    for seed, spacing in enumerate([(1.0, 1.0, 1.0), (1.2, 1.1, 0.9)]):
        scan = make_scan(seed, (18, 18, 18))  # with fewer than three stages, nnU-Net's own loss is NaN
        write(raw / "imagesTr" / f"case{seed}_0000.nii.gz", scan, spacing)
        write(raw / "labelsTr" / f"case{seed}.nii.gz", labels_of(scan), spacing)
    described = LABELS | {"channel_names": {"0": "CT"}, "numTraining": 2, "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(described))

    side_by_side(tmp_path, "nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "3d_fullres", "-np", 1, "-npfp", 1)
    found, expected = both(tmp_path, f"preprocessed/{DATASET}/nnUNetPlans.json", Path.read_text)
    assert found == expected
    for case in ("case0", "case1"):
        stem = f"preprocessed/{DATASET}/nnUNetPlans_3d_fullres/{case}"
        np.testing.assert_allclose(*both(tmp_path, f"{stem}.b2nd", lambda path: blosc2.open(path, "r")[:]), atol=1e-5)
        np.testing.assert_equal(*both(tmp_path, f"{stem}_seg.b2nd", lambda path: blosc2.open(path, "r")[:]))
        found, expected = both(tmp_path, f"{stem}.pkl", Path.read_bytes)
        assert b"fastcore" not in found
        np.testing.assert_equal(pickle.loads(found), pickle.loads(expected))

    report = side_by_side(tmp_path, "nnUNetv2_train", 1, "3d_fullres", "all", "-tr", "ShortTrainer", "-device", "cpu")
    assert re.search(r"nnUNetDataLoader +7 calls", report), report
    assert re.search(r"DC_and_CE_loss +[1-9]\d* calls", report), report
    checkpoint = f"{MODEL}/fold_all/checkpoint_final.pth"
    assert b"fastcore." not in (tmp_path / "patched" / checkpoint).read_bytes()
    found, expected = both(tmp_path, checkpoint, lambda path: torch.load(path, weights_only=False))
    torch.testing.assert_close(found["logging"]["train_losses"], expected["logging"]["train_losses"], rtol=0, atol=1e-4)
    torch.testing.assert_close(found["network_weights"], expected["network_weights"], rtol=0, atol=1e-3)

    # Both predict with the checkpoint that was written under the patch.
    model = ("-d", 1, "-c", "3d_fullres", "-f", "all", "-tr", "ShortTrainer", "-device", "cpu", "-npp", 1, "-nps", 1)
    side_by_side(tmp_path, "nnUNetv2_predict", "-i", raw / "imagesTr", "-o", "out", *model, results="patched")
    for case in ("case0", "case1"):
        found, expected = both(tmp_path, f"out/{case}.nii.gz", read)
        assert found[1:] == expected[1:]
        assert len(np.unique(expected[0])) > 1
        assert (found[0] != expected[0]).mean() < 1e-3  # a network of six steps has many near ties
