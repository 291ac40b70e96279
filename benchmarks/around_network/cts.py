"""What the programs on CTs share: the usual transforms, and a loop around a convolution of one voxel."""

import torch
from monai import transforms as T

KEYS = ["image", "label"]

torch.manual_seed(0)
model = torch.nn.Conv3d(1, 1, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-2)  # before the timing starts, since it imports more of torch


def preprocessing(keys=KEYS):
    return [
        T.LoadImaged(keys),
        T.EnsureChannelFirstd(keys),
        T.ScaleIntensityRanged("image", -175, 250, 0.0, 1.0, clip=True),
        T.CropForegroundd(keys, "image", allow_smaller=True),
        T.Orientationd(keys, "RAS", labels=None),
        T.Spacingd(keys, (1.5, 1.5, 2.0), mode=("bilinear", "nearest")[: len(keys)]),
    ]


def augmentation():
    return [
        T.RandCropByPosNegLabeld(KEYS, "label", (96, 96, 64), num_samples=4),
        *(T.RandFlipd(KEYS, 0.1, axis) for axis in range(3)),
        T.RandRotate90d(KEYS, 0.1),
        T.RandShiftIntensityd("image", 0.1, prob=0.5),
    ]


def train(journal, loader):
    """The network and the loss see every eighth voxel along each axis, since a GPU would do their work."""
    for _ in range(journal.epochs):
        for batch in loader:
            image, label = (batch[key][:, :, ::8, ::8, ::8] for key in KEYS)
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(image), label)
            loss.backward()
            optimizer.step()
            journal.losses.append(loss.item())
    journal.close()
