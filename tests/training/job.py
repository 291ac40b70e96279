"""A run that checkpoints after every step, and resumes if it finds one."""

import os
import signal
from pathlib import Path

import torch
from monai.transforms import Compose, RandFlip, RandSpatialCrop
from torch.nn.parallel import DistributedDataParallel

from fastcore.data import CacheDataset, ThreadDataLoader
from fastcore.training import load_checkpoint, save_checkpoint
from tests.training.parts import states, step, trained


def train(folder, seed, stop_after=None, kill=False):
    """Three epochs of four steps. It returns the final states."""
    torch.manual_seed(seed)
    augment = Compose([RandSpatialCrop(3), RandFlip(0.5)]).set_random_state(seed)
    cases = [torch.arange(9.0).view(1, 9).add(index).sin() for index in range(12)]
    loader = ThreadDataLoader(CacheDataset(cases, augment, progress=False), batch_size=3, shuffle=True, buffer_size=2)
    job, path = trained(0), Path(folder, "last.pt")
    model = DistributedDataParallel(job.model) if torch.distributed.is_initialized() else job.model
    first = load_checkpoint(path, model, job.optimizer, job.scheduler, loader=loader) if path.exists() else 0
    for epoch in range(first, 3):
        for batch in loader:
            step(model, job.optimizer, job.scheduler, batch[:, 0])
            save_checkpoint(
                epoch, "net", model, job.optimizer, folder, path.name, scheduler=job.scheduler, loader=loader
            )
            if job.scheduler.last_epoch == stop_after:
                return os.kill(os.getpid(), signal.SIGKILL) if kill else None
    return states(job)
