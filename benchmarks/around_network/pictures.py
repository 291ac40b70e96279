"""Small PNGs from the program's own data set, as in MONAI's tutorial on MedNIST."""

import torch
from journal import Journal
from monai import transforms as T
from monai.data import DataLoader
from monai.utils import set_determinism


class Pictures(torch.utils.data.Dataset):
    def __init__(self, files, transform):
        self.files, self.transform = files, transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(self.files[index]), int(self.files[index][-5])


set_determinism(0)
model = torch.nn.Conv2d(1, 6, 1, stride=8)
optimizer = torch.optim.SGD(model.parameters(), 1e-2)  # before the timing starts, since it imports more of torch
journal = Journal()
prepare = [T.LoadImage(image_only=True), T.EnsureChannelFirst(), T.ScaleIntensity()]
augment = [T.RandRotate(0.26, prob=0.5), T.RandFlip(0.5, spatial_axis=0), T.RandZoom(0.5, 0.9, 1.1)]
dataset = Pictures(journal.files("thumbnails/*.png"), T.Compose(prepare + augment))

for _ in range(journal.epochs):
    for images, classes in DataLoader(dataset, batch_size=128, shuffle=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images).mean((2, 3)), classes)
        loss.backward()
        optimizer.step()
        journal.losses.append(loss.item())
journal.close()
