"""segmentation_models_pytorch's ResNet34 Unet on PNG slices, with a hand-written data set and no MONAI."""

import numpy as np
import segmentation_models_pytorch as smp
import torch
from journal import Journal
from PIL import Image


class Slices(torch.utils.data.Dataset):
    def __init__(self, pairs):
        self.pairs = pairs

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        image = np.array(Image.open(self.pairs[index]["image"]).convert("RGB"), np.float32) / 255
        mask = np.array(Image.open(self.pairs[index]["label"])) > 0
        if torch.rand(()) < 0.5:
            image, mask = image[:, ::-1], mask[:, ::-1]
        return torch.tensor(image.transpose(2, 0, 1).copy()), torch.tensor(mask[None].copy()).float()


journal = Journal()
torch.manual_seed(0)
pairs = journal.pairs("slices")
train_loader = torch.utils.data.DataLoader(Slices(pairs[16:64]), batch_size=8, shuffle=True)
val_loader = torch.utils.data.DataLoader(Slices(pairs[:16]), batch_size=8)
model = smp.Unet("resnet34", encoder_weights=None)
dice, bce = smp.losses.DiceLoss("binary"), torch.nn.BCEWithLogitsLoss()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

for _ in range(journal.epochs):
    model.train()
    for images, masks in train_loader:
        optimizer.zero_grad()
        logits = model(images)
        loss = dice(logits, masks) + bce(logits, masks)
        loss.backward()
        optimizer.step()
        journal.losses.append(loss.item())
    model.eval()
    with torch.no_grad():
        val_loss = np.mean([bce(model(images), masks).item() for images, masks in val_loader])
journal.close(val_loss=float(val_loss))
