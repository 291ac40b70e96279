"""The programs in unedited/ import nothing of fastcore. Each gives its stock results with fastcore behind it."""

import logging
import re
import runpy
import sys
from pathlib import Path

import monai.bundle
import nibabel
import numpy as np
import pytest
import torch
from monai.apps.detection.networks import retinanet_detector
from monai.utils import optional_import

from fastcore import patch
from tests import forks
from tests.support import LOOPBACK, decathlon, run, torchrun

PROGRAMS = Path(__file__).parent / "unedited"
UNDER_FASTCORE = ("-m", "fastcore", "run")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*does not have many workers"),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return decathlon(tmp_path_factory.mktemp("data"))


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """For fastcore's results and for the stock ones."""
    monkeypatch.setattr(logging, "root", logging.RootLogger(logging.WARNING))
    for name in ("ours", "stock"):
        (tmp_path / name).mkdir()
    return tmp_path / "ours", tmp_path / "stock"


@pytest.fixture
def run_both(data, folders, calls, monkeypatch):
    """Runs a script as it is and then under `install()`, and returns the names that were replaced."""

    def run_script(name, out):
        monkeypatch.setattr(sys, "argv", [name, str(data), str(out)])
        runpy.run_path(str(PROGRAMS / name), run_name="__main__")

    def both(name):
        run_script(name, folders[1])
        assert not calls
        patch.install()
        try:
            run_script(name, folders[0])
            report = patch.report()
        finally:
            patch.uninstall()
        assert {backend for backend, _ in calls} == {"cpp"}
        assert "stock code ran" not in report.text
        return set(report.replaced)

    return both


def assert_same(folders, name, *keys):
    """`weights_only` refuses any class of fastcore's, so the file also loads without it.

    Only the losses are continuous: one voxel that rounds to another class, or across an activation's kink, moves a
    score or an Adam step by about 1e-4.
    """
    ours, stock = (torch.load(folder / name, weights_only=True) for folder in folders)
    for key in keys or stock:
        torch.testing.assert_close({key: ours[key]}, {key: stock[key]}, rtol=0, atol=2e-5 if key == "losses" else 1e-3)


def assert_listed(report, *names):
    """For a report that another process printed."""
    assert [name for name in names if not re.search(rf"  {re.escape(name)}.* [1-9]\d* calls?$", report, re.M)] == []
    assert not re.search("stock code ran(?!.*its layers are small)", report)  # as a test's network may be


def test_a_supervised_trainer_and_its_evaluator(run_both, folders):
    replaced = run_both("workflow.py")
    assert replaced >= {"SegResNet", "DiceFocalLoss", "SGD", "CacheDataset", "sliding_window_inference"}
    assert "Compose(Activationsd ... KeepLargestConnectedComponentd)" in replaced
    assert replaced >= {"DiceMetric", "MeanIoU", "HausdorffDistanceMetric"}
    assert_same(folders, "results.pt")
    assert_same(folders, "last.pt", "network")
    ours, stock = ({file.name for file in (folder / "cache").iterdir()} for folder in folders)
    assert ours == stock


def test_a_lightning_module(run_both, folders):
    replaced = run_both("lightning_module.py")
    assert replaced >= {"DiceCELoss", "AdamW", "DataLoader(RandCropByPosNegLabeld, RandAffined)", "DiceMetric"}
    assert_same(folders, "results.pt")
    assert_same(folders, "last.ckpt", "state_dict")


def test_a_retinanet_detector(run_both, folders, monkeypatch):
    if not optional_import("torchvision")[1]:  # with its own ATSS matcher, MONAI needs that class only for isinstance
        monkeypatch.setattr(retinanet_detector, "Matcher", type("Matcher", (), {}))
    assert run_both("detector.py") >= {"convert_box_mode", "clip_boxes_to_image", "box_iou", "batched_nms", "SGD"}
    assert_same(folders, "results.pt")
    assert all(len(found["box"]) == 5 for found in torch.load(folders[0] / "results.pt")["found"])


def test_a_bundle(data, folders):
    configs = PROGRAMS / "bundle" / "configs"
    options = {
        "config_file": str(configs / "train.yaml"),
        "meta_file": str(configs / "metadata.json"),
        "data": str(data),
    }
    monai.bundle.run(**options, out=str(folders[1]))
    flags = [f"--{name}={value}" for name, value in (options | {"out": folders[0]}).items()]
    report = run(sys.executable, *UNDER_FASTCORE, "-m", "monai.bundle", "run", *flags).stderr
    assert_listed(report, "DynUNet", "DiceCELoss", "Adam", "Compose(Activationsd", "DataLoader(Rand", "DiceMetric")
    assert_same(folders, "results.pt")
    assert_same(folders, "last.pt", "network")
    for name in ("case_4_trans.nii.gz", "case_5_trans.nii.gz"):
        ours, stock = (nibabel.load(folder / name) for folder in folders)
        assert ours.header == stock.header
        assert np.unique(stock.dataobj).tolist() == [0, 1, 2]
        assert np.mean(ours.get_fdata() != stock.get_fdata()) < 1e-3  # two classes may tie to rounding


def test_two_gloo_ranks(data, folders):
    forks.two_ranks(PROGRAMS / "ranks.py", data, folders[1])
    report = run(*torchrun(), *UNDER_FASTCORE, PROGRAMS / "ranks.py", data, folders[0], env=LOOPBACK).stderr
    assert_listed(report, "DiceLoss", "Adam", "DataLoader(Rand", "DiceMetric")
    assert "two ranks have the same seed" in report
    assert "set_epoch" in report
    for rank in range(2):
        assert_same(folders, f"rank_{rank}.pt")
