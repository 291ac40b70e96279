"""MONAI's SupervisedTrainer and SupervisedEvaluator, with handlers. Arguments: data folder, output folder."""

import sys
from pathlib import Path

import torch
from ignite.engine import Events
from monai import transforms
from monai.data import CacheDataset, DataLoader, PersistentDataset, load_decathlon_datalist
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import (
    CheckpointSaver,
    HausdorffDistance,
    LrScheduleHandler,
    MeanDice,
    MeanIoUHandler,
    ValidationHandler,
    from_engine,
)
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceFocalLoss
from monai.networks.nets import SegResNet
from monai.utils import set_determinism

KEYS = ["image", "label"]
data, out = map(Path, sys.argv[1:])
set_determinism(0)

cases = load_decathlon_datalist(data / "dataset.json")
reading = [transforms.LoadImaged(KEYS), transforms.EnsureChannelFirstd(KEYS), transforms.NormalizeIntensityd("image")]
augmentation = [
    transforms.RandCropByLabelClassesd(KEYS, "label", 12, num_classes=3, num_samples=2),
    transforms.OneOf([transforms.RandFlipd(KEYS, 1.0, 1), transforms.RandRotate90d(KEYS, 1.0, spatial_axes=(1, 2))]),
    transforms.RandShiftIntensityd("image", 0.1, prob=0.5),
]
training = CacheDataset(cases[:4], transforms.Compose(reading + augmentation), progress=False)
held_out = PersistentDataset(cases[4:], transforms.Compose(reading), out / "cache")

network = SegResNet(init_filters=8, out_channels=3, blocks_down=(1, 1), blocks_up=(1,), dropout_prob=0.1)
optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
scored = {"include_background": False, "output_transform": from_engine(["pred", "label"])}
evaluator = SupervisedEvaluator(
    "cpu",
    DataLoader(held_out),
    network,
    inferer=SlidingWindowInferer(12, 4, overlap=0.25, mode="gaussian"),
    postprocessing=transforms.Compose(
        [
            transforms.Activationsd("pred", softmax=True),
            transforms.AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=3),
            transforms.KeepLargestConnectedComponentd("pred", applied_labels=[1, 2]),
        ]
    ),
    key_val_metric={"dice": MeanDice(**scored)},
    additional_metrics={"iou": MeanIoUHandler(**scored), "hausdorff": HausdorffDistance(**scored)},
)
trainer = SupervisedTrainer(
    "cpu",
    3,
    DataLoader(training, batch_size=2, shuffle=True),
    network,
    optimizer,
    DiceFocalLoss(to_onehot_y=True, softmax=True),
    train_handlers=[
        LrScheduleHandler(scheduler),
        ValidationHandler(1, evaluator),
        CheckpointSaver(out, {"network": network, "optimizer": optimizer}, save_final=True, final_filename="last.pt"),
    ],
)
losses, scores = [], []
trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(trainer.state.output[0]["loss"]))
evaluator.add_event_handler(Events.COMPLETED, lambda: scores.append(list(evaluator.state.metrics.values())))
trainer.run()
torch.save({"losses": torch.tensor(losses), "scores": torch.tensor(scores)}, out / "results.pt")
