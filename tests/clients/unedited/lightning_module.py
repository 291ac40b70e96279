"""A Lightning module with a hand-written network and MONAI's parts. Arguments: data folder, output folder."""

import sys
from pathlib import Path

import lightning
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader, decollate_batch, load_decathlon_datalist
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.utils import set_determinism
from torch import nn

KEYS = ["image", "label"]
data, out = map(Path, sys.argv[1:])
set_determinism(0)


def block(channels_in, channels_out):
    convolution = nn.Conv3d(channels_in, channels_out, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.InstanceNorm3d(channels_out, affine=True), nn.LeakyReLU(inplace=True))


class Segmenter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(block(1, 8), block(8, 8), nn.Conv3d(8, 3, 1))
        self.loss = DiceCELoss(to_onehot_y=True, softmax=True)
        self.dice = DiceMetric(include_background=False)
        self.post_pred = transforms.Compose([transforms.AsDiscrete(argmax=True, to_onehot=3)])
        self.post_label = transforms.Compose([transforms.AsDiscrete(to_onehot=3)])
        self.losses, self.scores = [], []

    def forward(self, image):
        return self.network(image)

    def setup(self, stage):
        cases = load_decathlon_datalist(data / "dataset.json")
        reading = [transforms.LoadImaged(KEYS, ensure_channel_first=True), transforms.ScaleIntensityd("image")]
        augmentation = [
            transforms.RandCropByPosNegLabeld(KEYS, "label", (12, 12, 12), num_samples=2),
            transforms.RandAffined(KEYS, prob=0.5, rotate_range=[0.2] * 3, mode=["bilinear", "nearest"]),
        ]
        self.training_set = CacheDataset(cases[:4], transforms.Compose(reading + augmentation), progress=False)
        self.held_out = CacheDataset(cases[4:], transforms.Compose(reading), progress=False)

    def train_dataloader(self):
        return DataLoader(self.training_set, batch_size=2, shuffle=True, num_workers=1)

    def val_dataloader(self):
        return DataLoader(self.held_out)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02, eps=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]

    def training_step(self, batch, _):
        loss = self.loss(self(batch["image"]), batch["label"])
        self.log("loss", loss, batch_size=4)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, _):
        logits = sliding_window_inference(batch["image"], (12, 12, 12), 4, self.forward)
        labels = [self.post_label(each) for each in decollate_batch(batch["label"])]
        self.dice([self.post_pred(each) for each in decollate_batch(logits)], labels)

    def on_validation_epoch_end(self):
        self.scores.append(self.dice.aggregate().item())
        self.dice.reset()


module = Segmenter()
quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, gradient_clip_val=0.5, default_root_dir=out, **quiet)
trainer.fit(module)
trainer.save_checkpoint(out / "last.ckpt")
torch.save({"losses": torch.tensor(module.losses), "scores": torch.tensor(module.scores)}, out / "results.pt")
