"""VoxelMorph registers pairs of CTs, by local cross-correlation and bending energy."""

import itertools

import torch
from journal import Journal
from monai import transforms as T
from monai.data import CacheDataset, DataLoader
from monai.losses import BendingEnergyLoss, LocalNormalizedCrossCorrelationLoss
from monai.networks.nets import VoxelMorph
from monai.utils import set_determinism

journal = Journal()
set_determinism(0)
keys = ["fixed", "moving"]
pairs = [dict(zip(keys, pair, strict=True)) for pair in itertools.pairwise(journal.files("ct/images/*")[:4])]
transform = [
    T.LoadImaged(keys, ensure_channel_first=True),
    T.ScaleIntensityRanged(keys, a_min=-1000, a_max=400, b_min=0.0, b_max=1.0, clip=True),
    T.Resized(keys, (96, 96, 80), mode="trilinear"),
    T.RandAffined("moving", prob=1.0, rotate_range=(0.1, 0.1, 0.1), scale_range=0.1, padding_mode="border"),
]
loader = DataLoader(CacheDataset(pairs, T.Compose(transform), progress=False), shuffle=True)
model = VoxelMorph()
similarity, bending = LocalNormalizedCrossCorrelationLoss(kernel_size=9), BendingEnergyLoss()
optimizer = torch.optim.Adam(model.parameters(), 1e-4)

for _ in range(journal.epochs):
    for batch in loader:
        optimizer.zero_grad()
        warped, displacement = model(batch["moving"], batch["fixed"])
        loss = similarity(warped, batch["fixed"]) + bending(displacement)
        loss.backward()
        optimizer.step()
        journal.losses.append(loss.item())
journal.close()
