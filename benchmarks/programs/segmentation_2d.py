"""A 2D UNet learns from patches of PNG slices, and is validated with a sliding window."""

import torch
from journal import Journal
from monai import transforms as T
from monai.data import DataLoader, Dataset, decollate_batch
from monai.inferers import sliding_window_inference
from monai.losses import DiceLoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.utils import set_determinism

journal = Journal()
set_determinism(0)
keys, pairs = ["image", "label"], journal.pairs("slices")
prepare = [T.LoadImaged(keys), T.EnsureChannelFirstd(keys), T.ScaleIntensityd(keys)]
augment = [T.RandCropByPosNegLabeld(keys, "label", (96, 96), num_samples=4), T.RandRotate90d(keys, prob=0.5)]
train_loader = DataLoader(Dataset(pairs[20:], T.Compose(prepare + augment)), batch_size=2, shuffle=True)
val_loader = DataLoader(Dataset(pairs[:20], T.Compose(prepare)))
model = UNet(2, 1, 1, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)
criterion, optimizer = DiceLoss(sigmoid=True), torch.optim.Adam(model.parameters(), 1e-3)
to_mask, dice = T.Compose([T.Activations(sigmoid=True), T.AsDiscrete(threshold=0.5)]), DiceMetric()

for _ in range(journal.epochs):
    model.train()
    for batch in train_loader:
        optimizer.zero_grad()
        loss = criterion(model(batch["image"]), batch["label"])
        loss.backward()
        optimizer.step()
        journal.losses.append(loss.item())
    model.eval()
    dice.reset()
    with torch.no_grad():
        for batch in val_loader:
            logits = sliding_window_inference(batch["image"], (96, 96), 4, model)
            dice([to_mask(each) for each in decollate_batch(logits)], batch["label"])
journal.close(dice=dice.aggregate().item())
