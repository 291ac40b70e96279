"""A check must find a fault that is put into each part."""

import math
import threading

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Identity

from fastcore import patch
from fastcore._ops.select import implementation
from fastcore._targets.compare import compare
from tests.nn.networks import replacing_small_layers
from tests.patch.comparing import patched
from tests.patch.test_whole_job import job


@pytest.mark.parametrize(
    ("found", "expected", "relative", "is_beyond_rounding"),
    [
        ({"a": [torch.tensor([2.5, 4.0001])]}, {"a": [torch.tensor([2.5, 4.0])]}, 2.5e-5, False),
        (np.array([0.5, 2.2]), np.array([0.5, 2.0]), 0.1, True),
        (torch.tensor([math.nan, math.inf, 0.5]), torch.tensor([math.nan, math.inf, 0.5]), 0, False),
        (torch.tensor([math.nan, 0.5]), torch.tensor([1.0, 0.5]), math.inf, True),
        (torch.eye(99)[0].diag(), torch.zeros(99, 99), 0, False),
        (torch.eye(99), torch.zeros(99, 99), 0, True),
        (torch.zeros(0), torch.zeros(0), 0, False),
        (torch.zeros(2), torch.zeros(3), 0, True),
        (torch.zeros(2), torch.zeros(2).double(), 0, True),
        (torch.zeros(2), MetaTensor(torch.zeros(2)), 0, True),
        (MetaTensor(torch.zeros(2), 2 * torch.eye(4)), MetaTensor(torch.zeros(2)), 1, True),
        ({"a": "x"}, {"a": "y"}, 0, True),
        ({"a": 1}, {"b": 1}, 0, True),
    ],
)
def test_the_comparison(found, expected, relative, is_beyond_rounding):
    difference = compare(found, expected)
    assert (difference.relative, difference.is_beyond_rounding) == (pytest.approx(relative, 0.01), is_beyond_rounding)


def spoil(monkeypatch, path, change):
    module, name = path.rsplit(".", 1)
    real = getattr(pytest.importorskip(module), name)
    monkeypatch.setattr(path, lambda *args, **kwargs: change(real(*args, **kwargs)))


def test_a_fault_in_each_part_is_found_and_named(monkeypatch):
    step = implementation("sgd", "cpp").step
    monkeypatch.setattr(implementation("sgd", "cpp"), "step", lambda *args: step(*args) and step(*args))
    spoil(monkeypatch, "fastcore._ops.convolution.cpu.forward", lambda output: 1.1 * output)
    spoil(monkeypatch, "fastcore._ops.dice.modules.dice_loss", lambda result: (1.1 * result[0], result[1]))
    spoil(monkeypatch, "fastcore._targets.monai.metrics.overlap.dice_counts", lambda counts: counts + 50)
    spoil(monkeypatch, "fastcore._targets.monai.sliding_window.pack", lambda output: 1.1 * output)
    spoil(monkeypatch, "fastcore._ops.channels.argmax", torch.zeros_like)
    gather = implementation("gather", "cpp").gather
    monkeypatch.setattr(
        implementation("gather", "cpp"), "gather", lambda plans, outs: (gather(plans, outs), outs[0].mul_(0.5))
    )
    with replacing_small_layers():
        report = patched(job, check=1)[1]
    assert report.beyond_rounding == [
        "UNet",
        "DiceCELoss",
        "SGD",
        "Compose(ScaleIntensityd, Spacingd)",
        "DataLoader(RandCropByPosNegLabeld ... RandGaussianNoised)",
        "sliding_window_inference",
        "AsDiscrete",
        "Invertd",
        "DiceMetric",
    ]
    assert "MORE THAN ROUNDING. --no-models --no-losses --no-optimizers" in str(report)


def test_a_network_is_checked_in_inference_after_any_number_of_training_steps(monkeypatch):
    spoil(
        monkeypatch, "fastcore._ops.convolution.cpu.forward", lambda output: output + torch.is_inference_mode_enabled()
    )
    patch.install(check=1)
    model, image = torch.nn.Conv2d(4, 4, 3), torch.rand(1, 4, 128, 128)
    model(image), model(image)
    assert patch.report().beyond_rounding == []
    with torch.inference_mode():
        model(image)
    assert patch.report().beyond_rounding == ["Conv2d"]


def test_a_check_that_cannot_run_leaves_the_program_alone():
    patch.install(check=True)
    image = MetaTensor(torch.rand(1, 4, 4), meta={"lock": threading.Lock()})
    assert Compose([Identity(), Identity()])(image).shape == (1, 4, 4)  # a lone one is not worth fusing
    assert patch.report().fallbacks["Compose(Identity, Identity)"][0].startswith("a check could not run: TypeError")
