"""SwinUNETR, with activation checkpointing, learns 13 abdominal organs."""

import torch
from journal import Journal
from monai import transforms as T
from monai.data import CacheDataset, ThreadDataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import SwinUNETR
from monai.utils import set_determinism

journal = Journal()
set_determinism(0)
keys = ["image", "label"]
transform = [
    T.LoadImaged(keys, ensure_channel_first=True),
    T.ScaleIntensityRanged("image", a_min=-175, a_max=250, b_min=0.0, b_max=1.0, clip=True),
    T.CropForegroundd(keys, source_key="image", allow_smaller=True),
    T.Orientationd(keys, axcodes="RAS"),
    T.Spacingd(keys, pixdim=(2.5, 2.5, 3.0), mode=("bilinear", "nearest")),
    T.EnsureTyped(keys, track_meta=False),
    T.RandCropByPosNegLabeld(keys, "label", (64, 64, 64), num_samples=1, image_key="image"),
    *(T.RandFlipd(keys, spatial_axis=[axis], prob=0.1) for axis in range(3)),
    T.RandRotate90d(keys, prob=0.1),
    T.RandShiftIntensityd("image", offsets=0.1, prob=0.5),
]
loader = ThreadDataLoader(CacheDataset(journal.pairs("ct")[:2], T.Compose(transform), progress=False), shuffle=True)
model = SwinUNETR(in_channels=1, out_channels=14, feature_size=48, use_checkpoint=True)
criterion = DiceCELoss(to_onehot_y=True, softmax=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=1e-5)

for _ in range(journal.epochs):
    for batch in loader:
        loss = criterion(model(batch["image"]), batch["label"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        journal.losses.append(loss.item())
journal.close()
