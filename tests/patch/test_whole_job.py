"""A small training job that goes through every part but the boxes."""

import random

import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, decollate_batch
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric, HausdorffDistanceMetric
from monai.networks.nets import UNet

from fastcore import patch
from tests.nn.networks import replacing_small_layers
from tests.patch.comparing import assert_same, cases, patched, same_as_stock

KEYS = ["image", "label"]
NAMES = {
    "models": {"UNet"},
    "losses": {"DiceCELoss"},
    "optimizers": {"SGD"},
    "transforms": {"Compose(ScaleIntensityd, Spacingd)"},
    "caches": {"CacheDataset"},
    "loaders": {"DataLoader(RandCropByPosNegLabeld ... RandGaussianNoised)", "list_data_collate"},
    "inferers": {"sliding_window_inference"},
    "postprocessing": {"AsDiscrete", "Invertd", "decollate_batch"},
    "metrics": {"DiceMetric", "HausdorffDistanceMetric"},
}


def job():
    def preprocessing():
        return [T.ScaleIntensityd("image"), T.Spacingd(KEYS, (1, 1, 1.3), mode=("bilinear", "nearest"))]

    crop = T.RandCropByPosNegLabeld(KEYS, "label", (8, 8, 8), num_samples=2)
    augment = T.Compose([*preprocessing(), crop, T.RandFlipd(KEYS, 0.5), T.RandGaussianNoised("image", 0.5)])
    loader = DataLoader(CacheDataset(cases(), augment, progress=False), shuffle=True)
    model = UNet(3, 1, 3, (4, 8), (2,), num_res_units=1, dropout=0.1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    losses = []
    for batch in [*loader, *loader]:
        optimizer.zero_grad()
        losses.append(DiceCELoss(to_onehot_y=True, softmax=True)(model(batch["image"]), batch["label"]))
        losses[-1].backward()
        optimizer.step()
    prepare = T.Compose(preprocessing())
    batch = next(iter(DataLoader([prepare(cases()[0])])))
    with torch.no_grad():
        batch["pred"] = SlidingWindowInferer(8, 4)(batch["image"], model.eval())
    (case,) = decollate_batch(batch)
    pair = [T.AsDiscrete(argmax=True, to_onehot=3)(case["pred"])], [T.AsDiscrete(to_onehot=3)(case["label"])]
    scores = DiceMetric()(*pair), HausdorffDistanceMetric()(*pair)
    inverted = T.Invertd("pred", prepare, "image", nearest_interp=False)(case)["pred"]
    next_draws = torch.rand(1), np.random.rand(), random.random(), crop.R.rand()
    return losses, scores, inverted, dict(model.state_dict()), next_draws


@pytest.fixture(autouse=True)
def small_layers_are_replaced_too():
    with replacing_small_layers():
        yield


def test_each_part_is_replaced_and_gives_the_stock_results(calls):
    report = same_as_stock(job, 1e-4)
    assert report.replaced.keys() == set().union(*NAMES.values())
    assert report.fallbacks == {}
    assert report.replaced["SGD"] == report.replaced["DiceCELoss"] == 6
    assert {backend for backend, _ in calls} == {"cpp"}
    assert {"models", "backward", "loaders", "other"} <= report.seconds.keys()


@pytest.mark.parametrize("part", NAMES)
def test_a_part_can_be_switched_off(part):
    report = patched(job, disable=[part])[1]
    assert report.replaced.keys().isdisjoint(NAMES[part])
    left = NAMES.keys() - {part} - ({"loaders"} if part == "transforms" else set())
    assert all(NAMES[other] <= report.replaced.keys() for other in left)
    assert f"switched off: {part}" in str(report)


def test_no_kernel_runs_with_every_part_off_or_after_uninstalling(calls):
    same_as_stock(job, 0, disable=patch.PARTS)
    job()
    assert calls == []


def test_a_check_compares_every_part_and_changes_nothing():
    found, report = patched(job, check=True)
    assert_same(found, patched(job)[0], 0)
    assert report.differences.keys() == report.replaced.keys()
    assert 0 < max(report.differences.values()) < 1e-3
    assert "no more than rounding" in str(report)
