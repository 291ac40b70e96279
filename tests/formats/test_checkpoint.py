"""A checkpoint that an earlier release wrote. It is never regenerated: a new format version gets a new file."""

from pathlib import Path

import numpy as np
import torch

from fastcore.data import DataLoaderX
from fastcore.optim import Adam
from fastcore.optim.lr_scheduler import CosineAnnealingLR
from fastcore.training import load_checkpoint

STORED = Path(__file__).parent / "checkpoint_v1.pt"


def parts(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2, affine=False), torch.nn.Linear(2, 1))
    model[0].bias = None  # batch norm cancels it, so Adam would follow its rounding errors
    optimizer = Adam(model.parameters(), lr=0.1, eps=1e-3)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": CosineAnnealingLR(optimizer, 4, fused=True),
        "scaler": torch.amp.GradScaler("cpu", init_scale=4.0 * seed),
        "loader": DataLoaderX(torch.arange(12.0)[:, None], batch_size=3, shuffle=True),
    }


def steps(model, optimizer, scheduler, scaler, loader):
    for batch in loader:
        optimizer.zero_grad()
        scaler.scale((model(batch) - batch).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        yield batch.tolist(), np.random.rand(), scheduler.last_epoch, scaler.get_scale()


def test_version_1_of_a_checkpoint_trains_on():
    """The file holds the first two of the four steps of seed 1, as epoch 3."""
    whole = parts(1)
    expected = list(steps(**whole))
    resumed = parts(2)
    assert load_checkpoint(STORED, **resumed) == 3
    saved = torch.load(STORED)
    torch.testing.assert_close(resumed["model"].state_dict(), saved["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(resumed["optimizer"].state_dict()["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    assert list(steps(**resumed)) == expected[2:]
    # Batch norm cancels the first layer's scale too, so it follows rounding errors, which vary with the threads.
    torch.testing.assert_close(resumed["model"][2].state_dict(), whole["model"][2].state_dict())


def test_its_keys_under_plain_torch_load():
    saved = torch.load(STORED)
    assert (saved.pop("fastcore_version"), saved.pop("epoch"), saved.pop("model")) == (1, 3, "net")
    assert saved.keys() == {"state_dict", "optimizer", "scheduler", "scaler", "loader", "random"}
