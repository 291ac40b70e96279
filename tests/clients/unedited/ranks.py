"""Trains and validates with DistributedDataParallel over gloo. Arguments: data folder, output folder."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from monai import transforms
from monai.data import CacheDataset, DataLoader, DistributedSampler, load_decathlon_datalist, partition_dataset
from monai.losses import DiceLoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.utils import set_determinism

KEYS = ["image", "label"]
data, out = map(Path, sys.argv[1:])
dist.init_process_group("gloo")
rank = dist.get_rank()
set_determinism(0)  # one seed for all ranks, and no set_epoch below: common mistakes, which must keep their effect

cases = load_decathlon_datalist(data / "dataset.json")
reading = [transforms.LoadImaged(KEYS, ensure_channel_first=True), transforms.NormalizeIntensityd("image")]
augmentation = [transforms.RandSpatialCropd(KEYS, 12), transforms.RandGaussianNoised("image", 1.0)]
training = CacheDataset(cases, transforms.Compose(reading + augmentation), progress=False)
loader = DataLoader(training, batch_size=2, sampler=DistributedSampler(training, shuffle=True))
share = partition_dataset(cases[:3], num_partitions=dist.get_world_size())[rank]
held_out = CacheDataset(share, transforms.Compose([*reading, transforms.CenterSpatialCropd(KEYS, 16)]), progress=False)

network = UNet(3, 1, 3, channels=(8, 16), strides=(2,), num_res_units=1)
replica = torch.nn.parallel.DistributedDataParallel(network)
criterion = DiceLoss(to_onehot_y=True, softmax=True)
optimizer = torch.optim.Adam(replica.parameters(), 0.01, eps=1e-4)
losses = []
for _ in range(3):
    for batch in loader:
        optimizer.zero_grad()
        loss = criterion(replica(batch["image"]), batch["label"])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

dice = DiceMetric(num_classes=3)
with torch.no_grad():
    for batch in DataLoader(held_out):
        dice(network(batch["image"]).argmax(1, keepdim=True), batch["label"])
scores = torch.tensor(dice.aggregate("none").tolist())
torch.save({"losses": torch.tensor(losses), "scores": scores, "weights": network.state_dict()}, out / f"rank_{rank}.pt")
del replica  # if it outlived the group, torch would join gloo's threads with the GIL held, and could hang
dist.destroy_process_group()
