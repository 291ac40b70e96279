"""A DenseNet121 tells at which height of the body a small PNG lies."""

import torch
from journal import Journal
from monai import transforms as T
from monai.data import DataLoader, decollate_batch
from monai.metrics import ROCAUCMetric
from monai.networks.nets import DenseNet121
from monai.utils import set_determinism


class Pictures(torch.utils.data.Dataset):
    def __init__(self, files, transform):
        self.files, self.transform = files, transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(self.files[index]), int(self.files[index][-5])


journal = Journal()
set_determinism(0)
files = journal.files("thumbnails/*.png")
prepare = [T.LoadImage(image_only=True), T.EnsureChannelFirst(), T.ScaleIntensity()]
augment = [T.RandRotate(0.26, prob=0.5), T.RandFlip(0.5, spatial_axis=0), T.RandZoom(0.5, 0.9, 1.1)]
train_loader = DataLoader(Pictures(files[256:], T.Compose(prepare + augment)), batch_size=128, shuffle=True)
val_loader = DataLoader(Pictures(files[:256], T.Compose(prepare)), batch_size=128)
model = DenseNet121(spatial_dims=2, in_channels=1, out_channels=6)
criterion, optimizer = torch.nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), 1e-5)
to_scores, to_one_hot, auc = T.Activations(softmax=True), T.AsDiscrete(to_onehot=6), ROCAUCMetric()

for _ in range(journal.epochs):
    model.train()
    for images, classes in train_loader:
        optimizer.zero_grad()
        loss = criterion(model(images), classes)
        loss.backward()
        optimizer.step()
        journal.losses.append(loss.item())
    model.eval()
    auc.reset()
    with torch.no_grad():
        for images, classes in val_loader:
            scores = [to_scores(each) for each in decollate_batch(model(images))]
            auc(scores, [to_one_hot(each) for each in decollate_batch(classes, detach=False)])
journal.close(auc=float(auc.aggregate()))
