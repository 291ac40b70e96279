"""Patches of PNG slices and their masks, with a Dice score of each patch."""

import torch
from journal import Journal
from monai import transforms as T
from monai.data import DataLoader, Dataset, decollate_batch
from monai.metrics import DiceMetric
from monai.utils import set_determinism

set_determinism(0)
model = torch.nn.Conv2d(1, 1, 1)
optimizer = torch.optim.SGD(model.parameters(), 1.0)  # before the timing starts, since it imports more of torch
journal = Journal()
keys = ["image", "label"]
prepare = [T.LoadImaged(keys), T.EnsureChannelFirstd(keys), T.ScaleIntensityd(keys)]
augment = [T.RandCropByPosNegLabeld(keys, "label", (96, 96), num_samples=4), T.RandRotate90d(keys, prob=0.5)]
loader = DataLoader(Dataset(journal.pairs("slices"), T.Compose(prepare + augment)), batch_size=8, shuffle=True)
to_mask, dice = T.Compose([T.Activations(sigmoid=True), T.AsDiscrete(threshold=0.5)]), DiceMetric()

for _ in range(journal.epochs):
    for batch in loader:
        optimizer.zero_grad()
        logits = model(batch["image"])
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            logits[..., ::8, ::8], batch["label"][..., ::8, ::8]
        )
        loss.backward()
        optimizer.step()
        journal.losses.append(loss.item())
    dice([to_mask(each) for each in decollate_batch(logits)], batch["label"])
journal.close(dice=dice.aggregate().item())
