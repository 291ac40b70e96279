"""Segments discs in noise. It is an ordinary MONAI script, with five imports changed to fastcore's classes."""

import torch
from monai.networks.nets import UNet
from monai.transforms import Compose, RandFlipd, RandSpatialCropd
from monai.utils import set_determinism

from fastcore.data import CacheDataset, ThreadDataLoader
from fastcore.losses import DiceCELoss
from fastcore.metrics import DiceMetric
from fastcore.optim import Adam
from fastcore.optim.lr_scheduler import CosineAnnealingLR

EPOCHS, KEYS = 6, ("image", "label")


def disc() -> dict[str, torch.Tensor]:
    row, column = torch.arange(32) - torch.randint(10, 22, (2, 1))
    label = (row[:, None] ** 2 + column**2 < 50).float()[None]
    return {"image": label + 0.5 * torch.randn_like(label), "label": label}


def main() -> list[tuple[float, float]]:
    set_determinism(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    augment = Compose([RandSpatialCropd(KEYS, 24), RandFlipd(KEYS, prob=0.5)])
    dataset = CacheDataset([disc() for _ in range(32)], augment, progress=False)
    loader = ThreadDataLoader(dataset, batch_size=4, shuffle=True)
    held_out = ThreadDataLoader(CacheDataset([disc() for _ in range(8)], progress=False), batch_size=4)

    model = UNet(spatial_dims=2, in_channels=1, out_channels=2, channels=(8, 16), strides=(2,)).to(device)
    criterion, metric = DiceCELoss(to_onehot_y=True, softmax=True), DiceMetric(include_background=False)
    optimizer = Adam(model.parameters(), lr=0.03)
    scheduler = CosineAnnealingLR(optimizer, T_max=EPOCHS * len(loader))

    history = []
    for epoch in range(1, EPOCHS + 1):
        model.train()
        for batch in loader:
            loss = criterion(model(batch["image"].to(device)), batch["label"].to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()

        model.eval()
        metric.reset()
        with torch.no_grad():
            for batch in held_out:
                metric(model(batch["image"].to(device)).argmax(1, keepdim=True), batch["label"].to(device))
        history.append((loss.item(), float(metric.aggregate())))
        print("epoch {}: loss {:.4f}, held-out Dice {:.4f}".format(epoch, *history[-1]))
    return history


if __name__ == "__main__":
    main()
