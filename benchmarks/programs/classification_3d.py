"""A 3D ResNet18 sorts resized CTs into two classes."""

import torch
from journal import Journal
from monai import transforms as T
from monai.data import DataLoader, ImageDataset
from monai.networks.nets import resnet18
from monai.utils import set_determinism

journal = Journal()
set_determinism(0)
files = journal.files("ct/images/*")
classes = [index % 2 for index in range(len(files))]
prepare = [T.ScaleIntensity(), T.EnsureChannelFirst(), T.Resize((96, 96, 96))]
train_set = ImageDataset(files[1:], labels=classes[1:], transform=T.Compose([*prepare, T.RandRotate90(0.5)]))
val_set = ImageDataset(files[:1], labels=classes[:1], transform=T.Compose(prepare))
model = resnet18(spatial_dims=3, n_input_channels=1, num_classes=2, conv1_t_stride=2)
criterion, optimizer = torch.nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), 1e-5)

for _ in range(journal.epochs):
    model.train()
    for images, targets in DataLoader(train_set, batch_size=2, shuffle=True):
        optimizer.zero_grad()
        loss = criterion(model(images), targets)
        loss.backward()
        optimizer.step()
        journal.losses.append(loss.item())
    model.eval()
    with torch.no_grad():
        val_loss = sum(criterion(model(images), targets).item() for images, targets in DataLoader(val_set))
journal.close(val_loss=val_loss)
