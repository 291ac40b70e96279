"""A stock MONAI script with its cache on the GPU. It prints what each step asked of the stand-in CUDA runtime."""

import json

import torch
from monai import transforms as T
from monai.data import CacheDataset, ThreadDataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

from tools import cuda_standin

KEYS, SIDE, PATCH, EPOCHS = ["image", "label"], 48, 16, 3

set_determinism(0)
items = [{"image": torch.rand(1, *[SIDE] * 3), "label": torch.randint(3, (1, *[SIDE] * 3)).float()} for _ in range(2)]
steps = [
    T.ScaleIntensityd("image"),
    T.EnsureTyped(KEYS, device="cuda"),
    T.RandCropByPosNegLabeld(KEYS, "label", [PATCH] * 3, num_samples=2),
    T.RandFlipd(KEYS, 0.5),
    T.RandRotate90d(KEYS, 0.5),
    T.RandScaleIntensityd("image", 0.1, prob=1.0),
    T.RandShiftIntensityd("image", 0.1, prob=1.0),
]
loader = ThreadDataLoader(CacheDataset(items, T.Compose(steps), progress=False), shuffle=True)
model = UNet(3, 1, 3, (2, 4), (2,), num_res_units=1).cuda()
criterion = DiceCELoss(to_onehot_y=True, softmax=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))

losses, epochs = [], []
for _ in range(EPOCHS):
    before = cuda_standin.counters()
    for batch in loader:
        optimizer.zero_grad()
        loss = criterion(model(batch["image"].cuda()), batch["label"].cuda())
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())  # the script's own sync
    epochs.append(cuda_standin.counters().since(before)._asdict())
print(json.dumps({"steps": len(loader), "epochs": epochs, "losses": losses}))
