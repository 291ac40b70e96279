"""A SegResNet finds three nested tumour regions in MRIs of four channels."""

import torch
from journal import Journal
from monai import transforms as T
from monai.data import DataLoader, Dataset, decollate_batch
from monai.inferers import sliding_window_inference
from monai.losses import DiceLoss
from monai.metrics import DiceMetric
from monai.networks.nets import SegResNet
from monai.utils import set_determinism


class ToRegionsd(T.MapTransform):
    def __call__(self, data):
        label = data["label"]
        return data | {"label": torch.stack([label >= 2, label >= 1, label == 3]).float()}


journal = Journal()
set_determinism(0)
keys, pairs = ["image", "label"], journal.pairs("mri")
prepare = [
    T.LoadImaged(keys),
    T.EnsureChannelFirstd("image"),
    T.EnsureTyped(keys),
    ToRegionsd("label"),
    T.Orientationd(keys, axcodes="RAS"),
    T.Spacingd(keys, pixdim=(1.5, 1.5, 1.5), mode=("bilinear", "nearest")),
]
normalize = T.NormalizeIntensityd("image", nonzero=True, channel_wise=True)
augment = [
    T.RandSpatialCropd(keys, roi_size=(112, 112, 72)),
    *(T.RandFlipd(keys, prob=0.5, spatial_axis=axis) for axis in range(3)),
    normalize,
    T.RandScaleIntensityd("image", factors=0.1, prob=1.0),
    T.RandShiftIntensityd("image", offsets=0.1, prob=1.0),
]
train_loader = DataLoader(Dataset(pairs[1:], T.Compose(prepare + augment)), shuffle=True)
val_loader = DataLoader(Dataset(pairs[:1], T.Compose([*prepare, normalize])))
model = SegResNet(init_filters=16, in_channels=4, out_channels=3, dropout_prob=0.2)
criterion = DiceLoss(smooth_nr=0, squared_pred=True, sigmoid=True)
optimizer = torch.optim.Adam(model.parameters(), 1e-4, weight_decay=1e-5)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=journal.epochs)
to_masks, dice = T.Compose([T.Activations(sigmoid=True), T.AsDiscrete(threshold=0.5)]), DiceMetric()

for _ in range(journal.epochs):
    for batch in train_loader:
        optimizer.zero_grad()
        loss = criterion(model(batch["image"]), batch["label"])
        loss.backward()
        optimizer.step()
        journal.losses.append(loss.item())
    schedule.step()
model.eval()
with torch.no_grad():
    for batch in val_loader:
        logits = sliding_window_inference(batch["image"], (160, 160, 80), 1, model, overlap=0.5)
        dice([to_masks(each) for each in decollate_batch(logits)], batch["label"])
journal.close(dice=dice.aggregate().item())
