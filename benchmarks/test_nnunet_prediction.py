"""nnU-Net's prediction and preprocessing of a CT, with and without fastcore. It needs nnU-Net's environment.

A command runs once, in a process of its own, and its memory is that of its largest process. The network is untrained,
so its labels are noisy, which is the slowest case for fastcore's export. `--tiny` shrinks the scan and the network.
"""

import functools
import json
import os
import shutil
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import torch

from benchmarks import scans
from benchmarks.measure import run_measured
from fastcore import patch

os.environ["nnUNet_wandb_enabled"] = "0"  # noqa: SIM112  # nnU-Net must not log to a service

from tests.nnunet.plans import make_plans  # it skips this file if nnU-Net is missing

# isort: split
import blosc2
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

TITLE = "nnU-Net's prediction and preprocessing"
CASES = ["nnUNetv2_predict", "nnU-Net export", "nnU-Net preprocessing", "nnUNetv2_plan_and_preprocess"]
CONTENDERS = ["fastcore", "nnU-Net"]
DEVICES = ["cpu"]
TURNS = 1

NAME, CLASSES = "Dataset001_Test", 25
FULL = SimpleNamespace(shape=scans.CT_FILE_SHAPE, spacing=3.0, window=96, features=[32, 64, 128, 256, 320])
TINY = SimpleNamespace(shape=(56, 46, 10), spacing=15.0, window=16, features=[4, 8])
TRAINING_SPACING = 0.5  # of the plan's, for the row of preprocessing
EXTRA_SLICES = (-4, 0, 4)  # of each training case
# The share of voxels whose class may differ. An untrained network has many classes within a rounding of each other.
TIES = 0.005


def architecture(features):
    stages = len(features)
    options = {"n_stages": stages, "features_per_stage": features, "conv_op": "torch.nn.Conv3d", "conv_bias": True}
    options |= {"kernel_sizes": [[3] * 3] * stages, "strides": [[1] * 3, *[[2] * 3] * (stages - 1)]}
    options |= {"n_conv_per_stage": [2] * stages, "n_conv_per_stage_decoder": [2] * (stages - 1)}
    options |= {"norm_op": "torch.nn.InstanceNorm3d", "norm_op_kwargs": {"eps": 1e-5, "affine": True}}
    options |= {"nonlin": "torch.nn.LeakyReLU", "nonlin_kwargs": {"inplace": True}}
    return {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": options,
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }


def plans_and_dataset(size, spacing):
    labels = {"background": 0} | {f"organ {label}": label for label in range(1, CLASSES)}
    dataset = {"labels": labels, "channel_names": {"0": "CT"}, "file_ending": ".nii.gz"}
    plans = make_plans(list(spacing), [size.window] * 3, architecture=architecture(size.features))
    return PlansManager(plans), dataset | {"numTraining": len(EXTRA_SLICES)}


def write_model(folder, plans, dataset):
    (folder / "fold_0").mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(plans.plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    torch.manual_seed(0)
    network = nnUNetTrainer.build_network_architecture(plans, plans.get_configuration("it"), 1, CLASSES, False)
    checkpoint = {"trainer_name": "nnUNetTrainer", "init_args": {"configuration": "it"}}
    torch.save(checkpoint | {"network_weights": network.state_dict()}, folder / "fold_0/checkpoint_final.pth")


def write_cases(folder, shape, dataset):
    for name in ("imagesTr", "labelsTr", "imagesTs"):
        (folder / name).mkdir(parents=True)
    for case, extra in enumerate(EXTRA_SLICES):  # the field of view is fixed, so each has its own spacing
        files = scans.ct_files((shape[0] + extra, shape[1] + extra, shape[2] + extra // 2))
        shutil.copy(files["image"], folder / f"imagesTr/ct{case}_0000.nii.gz")
        shutil.copy(files["label"], folder / f"labelsTr/ct{case}.nii.gz")
    shutil.copy(scans.ct_files(shape)["image"], folder / "imagesTs/ct_0000.nii.gz")
    (folder / "dataset.json").write_text(json.dumps(dataset))


@pytest.fixture(scope="module")
def job(request, tmp_path_factory):
    size, root = TINY if request.config.getoption("--tiny") else FULL, tmp_path_factory.mktemp("nnunet")
    plans, dataset = plans_and_dataset(size, [size.spacing] * 3)
    write_model(root / "results" / NAME / "nnUNetTrainer__nnUNetPlans__it", plans, dataset)
    write_cases(root / "raw" / NAME, size.shape, dataset)

    @functools.cache
    def run(contender, command, *arguments):
        """The seconds, the peak bytes, and the folder that `arguments` call OUT, and that gets preprocessed files."""
        out = tmp_path_factory.mktemp("out")
        folders = {"raw": root / "raw", "results": root / "results", "preprocessed": out}
        settings = [f"nnUNet_{name}={folder}" for name, folder in folders.items()]
        python = [sys.executable, *["-m", "fastcore", "run"] * (contender == "fastcore")]
        program = [Path(sysconfig.get_path("scripts"), command)]
        program += [out if each == "OUT" else each for each in arguments]
        return *run_measured(["env", *settings, *python, *program]), out

    files = scans.ct_files(size.shape)
    return SimpleNamespace(size=size, root=root, dataset=dataset, plans=plans, files=files, run=run)


@contextmanager
def running(contender):
    if contender == "fastcore":
        patch.install(quiet=True)
    try:
        yield
    finally:
        patch.uninstall()
    assert contender != "fastcore" or (patch.report().replaced and not patch.report().fallbacks)


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def assert_same_case(found, expected):
    for suffix in (".b2nd", "_seg.b2nd"):
        arrays = [blosc2.open(f"{stem}{suffix}", mode="r")[:] for stem in (found, expected)]
        np.testing.assert_allclose(*arrays, rtol=2e-7, atol=1e-12)


def predict(job, contender, record, race, report):
    flags = "-d", "1", "-c", "it", "-f", "0", "-device", "cpu", "--disable_tta"
    flags += ("-npp", "1", "-nps", "1") * (job.size is TINY)
    command = "nnUNetv2_predict", "-i", job.root / "raw" / NAME / "imagesTs", "-o", "OUT", *flags
    seconds, peak_bytes, out = job.run(contender, *command)
    record([seconds], peak_bytes=peak_bytes)
    if contender == "fastcore":
        expected = voxels(job.run("nnU-Net", *command)[2] / "ct.nii.gz")
        other_class = np.mean(voxels(out / "ct.nii.gz") != expected)
        report("nnUNetv2_predict: voxels whose class is not the stock one, per million", contender, other_class * 1e6)
        assert other_class < TIES
        assert len(np.unique(expected)) > 1


def export(job, contender, record, race, report):
    """From the logits to the written file. Each organ's logit stands above noise in the others."""
    configuration, preprocessor = job.plans.get_configuration("it"), DefaultPreprocessor(verbose=False)
    with running("fastcore"):
        _, labels, properties = preprocessor.run_case(
            [job.files["image"]], job.files["label"], job.plans, configuration, job.dataset
        )
    logits = torch.rand(CLASSES, *labels.shape[1:], generator=torch.Generator().manual_seed(0)).mul_(4).sub_(4)
    logits = logits.scatter_(0, torch.from_numpy(labels).long().relu(), 5.0).half().numpy()
    arguments = logits, properties, configuration, job.plans, job.dataset, str(job.root / f"export {contender}")
    with running(contender):
        race(lambda: export_prediction_from_logits(*arguments), check=lambda _: None)
    if len(results := list(job.root.glob("export *"))) == len(CONTENDERS):
        np.testing.assert_array_equal(*map(voxels, results))


def preprocess(job, contender, record, race, report):
    """One labelled CT, from its files to nnU-Net's."""
    plans = PlansManager(make_plans([job.size.spacing * TRAINING_SPACING] * 3, [job.size.window] * 3))
    arguments = [job.files["image"]], job.files["label"], plans, plans.get_configuration("it"), job.dataset

    def run():
        for path in job.root.glob(f"case {contender}*"):
            path.unlink()
        DefaultPreprocessor(verbose=False).run_case_save(str(job.root / f"case {contender}"), *arguments)

    with running(contender):
        race(run, check=lambda _: None)
    if len(results := list(job.root.glob("case *.pkl"))) == len(CONTENDERS):
        assert_same_case(*(path.with_suffix("") for path in results))


def plan_and_preprocess(job, contender, record, race, report):
    """Three CTs, for every configuration that the planner makes."""
    command = "nnUNetv2_plan_and_preprocess", "-d", "1", *["-np", "1", "-npfp", "1"] * (job.size is TINY)
    seconds, peak_bytes, out = job.run(contender, *command)
    record([seconds], peak_bytes=peak_bytes)
    if contender == "fastcore":
        stock = job.run("nnU-Net", *command)[2]
        for path in stock.glob("*/*.json"):
            assert (out / path.relative_to(stock)).read_text() == path.read_text()
        cases = [path.with_suffix("") for path in stock.glob("*/*/*.pkl")]
        assert len(cases) >= 2 * len(EXTRA_SLICES)
        for case in cases:
            assert_same_case(out / case.relative_to(stock), case)


def test_nnunet(job, entry, record, race, report):
    case, _, contender = entry
    [predict, export, preprocess, plan_and_preprocess][CASES.index(case)](job, contender, record, race, report)
