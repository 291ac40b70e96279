"""The trainer in examples/nnunet/ beside nnU-Net's own."""

import json
from pathlib import Path

import pytest
import torch

from fastcore import patch
from fastcore.patch import _install
from tests.support import ROOT

finder = pytest.importorskip("nnunetv2.utilities.find_objects")

NETWORKS = {
    "PlainConvUNet": {"n_conv_per_stage": [2, 2, 2]},
    "ResidualEncoderUNet": {"n_blocks_per_stage": [1, 2, 2]},
}
CLASSES = {"background": 0, "bright": 1, "dark": 2}
PATCH = 16


def plans(network, batch_dice):
    options = NETWORKS[network] | {
        "n_stages": 3,
        "features_per_stage": [8, 16, 32],
        "kernel_sizes": [[3] * 3] * 3,
        "strides": [[1] * 3, [2] * 3, [2] * 3],
        "n_conv_per_stage_decoder": [2, 2],
        "conv_op": "torch.nn.Conv3d",
        "conv_bias": True,
        "norm_op": "torch.nn.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    architecture = {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{network}",
        "arch_kwargs": options,
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }
    sizes = {"batch_size": 2, "patch_size": [PATCH] * 3, "batch_dice": batch_dice}
    configuration = {"data_identifier": "data", "architecture": architecture, **sizes}
    names = {"dataset_name": "Dataset001_Boxes", "plans_name": "plans", "continue_training": False}
    return names | {"configurations": {"3d_fullres": configuration}}


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Four steps of the trainer of that name, which is found as `nnUNetv2_train -tr` finds it."""
    (tmp_path / "Dataset001_Boxes" / "data").mkdir(parents=True)
    (tmp_path / "Dataset001_Boxes" / "data" / "case.npz").touch()  # its suffix picks the reader, which is not used
    for name in ("nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(name, str(tmp_path))
    _install._latest = None  # as in a new process
    monkeypatch.setenv("nnUNet_extTrainer", str(ROOT / "examples" / "nnunet"))

    def run(name, network="PlainConvUNet", batch_dice=True, labels=CLASSES, deep_supervision=True):
        kind, dataset = (
            finder.recursive_find_trainer_class_by_name(name),
            {"labels": labels, "channel_names": {0: "CT"}},
        )
        trainer = kind(plans(network, batch_dice), "3d_fullres", 0, dataset, torch.device("cpu"))
        trainer.enable_deep_supervision = deep_supervision
        torch.manual_seed(0)
        trainer.initialize()
        losses = []
        for label in torch.randint(len(labels), (4, 2, 1, PATCH, PATCH, PATCH), dtype=torch.int16):
            target = [label, label[..., ::2, ::2, ::2]] if deep_supervision else label
            losses.append(
                trainer.train_step({"data": label + torch.randn(label.shape), "target": target})["loss"].item()
            )
        return torch.tensor(losses), trainer

    return run


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_dice": False},
        {"deep_supervision": False},
        {"network": "ResidualEncoderUNet"},
        {"labels": CLASSES | {"ignore": 3}},
    ],
    ids=str,
)
def test_it_trains_as_nnunets_trainer_does(train, calls, options):
    expected, stock = train("nnUNetTrainer", **options)
    assert not calls
    losses, trainer = train("nnUNetTrainerFastcore", **options)
    assert ("cpp", "normalize") in calls
    torch.testing.assert_close(losses, expected)
    # A voxel that rounds to the other side of LeakyReLU's kink moves some weights by 2e-5. Else they agree to 1e-7.
    torch.testing.assert_close(trainer.network.state_dict(), stock.network.state_dict(), rtol=0, atol=1e-4)
    assert patch.report().replaced["DC_and_CE_loss"] == 4


def test_a_checkpoint_that_names_it_loads_and_leaves_the_patchs_options(train):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    _, trainer = train("nnUNetTrainerFastcore")
    folder = Path(trainer.output_folder_base)
    trainer.save_checkpoint(str(folder / "fold_0" / "checkpoint_final.pth"))
    (folder / "plans.json").write_text(json.dumps(trainer.plans_manager.plans))
    (folder / "dataset.json").write_text(json.dumps(trainer.dataset_json))
    patch.install(disable=["models"], quiet=True)
    session, predictor = _install._latest, nnUNetPredictor(device=torch.device("cpu"))
    predictor.initialize_from_trained_model_folder(str(folder), (0,))
    assert (predictor.trainer_name, _install._latest) == ("nnUNetTrainerFastcore", session)
    torch.testing.assert_close(predictor.network.state_dict(), trainer.network.state_dict())
