"""Files that earlier releases wrote. They are never regenerated: a new format version gets a new file."""

from pathlib import Path

import numpy as np
import pytest
import torch
from monai import transforms
from monai.data import MetaTensor
from monai.utils import SpaceKeys

from fastcore._targets.monai.datasets.storage import unpack
from fastcore.data import CacheDataset, ThreadDataLoader
from fastcore.data._caching.entry import Entry
from fastcore.optim import SGD, Adam, lr_scheduler
from fastcore.optim.lr_scheduler import CosineAnnealingLR
from tests.data.samples import assert_same

HERE = Path(__file__).parent


def run(optimizer, param, steps, scheduler=None):
    for _ in range(steps):
        param.grad = param.detach().cos()
        optimizer.step()
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize("load_scheduler", [True, False])
def test_version_1_of_the_optimizers_state_trains_on(load_scheduler):
    """The file holds the first three of the five steps below."""
    expected = torch.linspace(-1, 1, 5, dtype=torch.float64, requires_grad=True)
    unfused = torch.optim.Adam([expected], lr=0.1)
    run(unfused, expected, 5, torch.optim.lr_scheduler.CosineAnnealingLR(unfused, 6, 0.001))

    saved = torch.load(HERE / "adam_fused_v1.pt", weights_only=True)
    param = saved["param"].requires_grad_()
    optimizer = Adam([param])
    scheduler = CosineAnnealingLR(optimizer, 6, 0.001, fused=True)
    optimizer.load_state_dict(saved["optimizer"])
    if load_scheduler:
        scheduler.load_state_dict(saved["scheduler"])
    run(optimizer, param, 2)
    torch.testing.assert_close(param, expected.float())


CURVES = {"CosineAnnealingWarmRestarts": (2, 2, 0.01), "WarmupCosineSchedule": (2, 9, 0.01), "CosineLR": (9, 0.1)}


def scheduled(name):
    param = torch.ones(2, requires_grad=True)
    optimizer = SGD([param], lr=0.1, momentum=0.9)
    return param, optimizer, getattr(lr_scheduler, name)(optimizer, *CURVES[name], fused=True)


@pytest.mark.parametrize("name", CURVES)
def test_version_1_of_the_other_curves(name):
    """The file holds each optimizer after three steps."""
    (param, expected, _), (_, optimizer, scheduler) = scheduled(name), scheduled(name)
    run(expected, param, 3)
    optimizer.load_state_dict(torch.load(HERE / "sgd_curves_v1.pt", weights_only=True)[name])
    assert (scheduler.last_epoch, scheduler.get_last_lr()) == (3, [pytest.approx(expected.param_groups[0]["lr"])])
    torch.testing.assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])


def sample():
    meta = {"space": SpaceKeys.LPS, "dim": np.arange(3, dtype=np.int16), "filename_or_obj": "é.nii"}
    return {"label": MetaTensor(torch.eye(32)[None], 2 * torch.eye(3), meta), "more": (np.float32(0.5), None, [b"x"])}


def test_version_1_of_a_disk_cache_entry():
    stored, expected = unpack(Entry.read(HERE / "entry_v1.safetensors", "stamp").packed()), sample()
    assert_same([stored["more"], stored["label"].meta], [expected["more"], expected["label"].meta])
    assert_same(stored["label"].as_tensor(), expected["label"].as_tensor())


def loader(seed, workers):
    torch.manual_seed(seed)
    items = [torch.arange(9.0).view(1, 9) + 10 * index for index in range(5)]
    dataset = CacheDataset(items, transforms.RandSpatialCrop(2), progress=False)
    return ThreadDataLoader(dataset, shuffle=True, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_a_loaders_state(version, workers):
    """The file holds each loader after two batches."""
    resumed = loader(2, workers)
    resumed.load_state_dict(torch.load(HERE / f"loader_v{version}.pt", weights_only=True)[workers])
    assert [batch.tolist() for batch in resumed] == [batch.tolist() for batch in loader(1, workers)][2:]
