"""Lightning trains a small UNet on whole volumes, which TorchIO loads and augments."""

import lightning
import monai
import torch
import torchio as tio
from journal import Journal


class Segmenter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = monai.networks.nets.UNet(3, 1, 4, channels=(8, 16, 32, 64), strides=(2, 2, 2))
        self.criterion = monai.losses.DiceCELoss(softmax=True)

    def loss(self, batch):
        return self.criterion(self.net(batch["image"][tio.DATA]), batch["label"][tio.DATA])

    def training_step(self, batch):
        loss = self.loss(batch)
        journal.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), batch_size=8)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


journal = Journal()
lightning.seed_everything(0)
pairs = journal.pairs("small_mri")
subjects = [tio.Subject(image=tio.ScalarImage(each["image"]), label=tio.LabelMap(each["label"])) for each in pairs]
prepare = tio.Compose([tio.RescaleIntensity((-1, 1)), tio.CropOrPad((48, 64, 48)), tio.OneHot(4)])
augment = [tio.RandomAffine(), tio.RandomGamma(p=0.5), tio.RandomNoise(p=0.5), tio.RandomBiasField(p=0.25)]
train_set = tio.SubjectsDataset(subjects[8:], transform=tio.Compose([prepare, *augment]))
val_set = tio.SubjectsDataset(subjects[:8], transform=prepare)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=journal.epochs, default_root_dir=journal.out, logger=False)
trainer.fit(Segmenter(), tio.SubjectsLoader(train_set, batch_size=8), tio.SubjectsLoader(val_set, batch_size=8))
journal.close(val_loss=trainer.callback_metrics["val_loss"].item())
