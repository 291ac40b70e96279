"""One small segmentation job, from our parts or from stock ones."""

import monai
import torch
from monai.transforms import Compose, RandFlipd, RandSpatialCropd

from fastcore import data, losses, optim

KEYS, STEPS = ("image", "label"), 12


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3, padding=1), torch.nn.Tanh(), torch.nn.Conv2d(4, 2, 1))


def loss(ours):
    return (losses if ours else monai.losses).DiceCELoss(to_onehot_y=True, softmax=True)


def loader(ours, seed=0, kind="ThreadDataLoader", **options):
    """Four batches an epoch."""
    images = torch.randn(8, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    cases = [{"image": image, "label": (image > 0).float()} for image in images]
    augment = Compose([RandSpatialCropd(KEYS, 8), RandFlipd(KEYS, 0.5)]).set_random_state(seed)
    source = data if ours else monai.data
    dataset = source.CacheDataset(cases, augment, progress=False)
    return getattr(source, kind)(dataset, batch_size=2, shuffle="sampler" not in options, **options)


def optimizer_and_schedule(ours, model, **options):
    if ours:
        optimizer = optim.Adam(model.parameters(), lr=0.01, **options)
        return optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS, fused=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
