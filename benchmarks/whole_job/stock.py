"""Trains a UNet on abdominal CT with MONAI, then scores and saves its prediction for one held-out case.

The data folder holds images/*.nii.gz and labels/*.nii.gz. The last case is held out.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from monai.data import CacheDataset, DataLoader, decollate_batch
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric, HausdorffDistanceMetric
from monai.networks.nets import UNet
from monai.transforms import (
    AsDiscrete,
    AsDiscreted,
    Compose,
    CropForegroundd,
    EnsureChannelFirstd,
    Invertd,
    LoadImaged,
    Orientationd,
    RandCropByPosNegLabeld,
    RandFlipd,
    RandGaussianNoised,
    RandRotated,
    SaveImaged,
    ScaleIntensityRanged,
    Spacingd,
)
from monai.utils import set_determinism

CLASSES = 14
KEYS = ["image", "label"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--patch", type=int, default=96)
    parser.add_argument("--spacing", type=float, nargs=3, default=[1.5, 1.5, 2.0])
    args = parser.parse_args()
    patch = (args.patch,) * 3
    set_determinism(seed=0)

    started = time.perf_counter()
    files = [
        {"image": str(image), "label": str(args.data / "labels" / image.name)}
        for image in sorted(args.data.glob("images/*.nii.gz"))
    ]

    def preprocessing():
        return [
            LoadImaged(KEYS),
            EnsureChannelFirstd(KEYS),
            ScaleIntensityRanged("image", a_min=-175, a_max=250, b_min=0.0, b_max=1.0, clip=True),
            CropForegroundd(KEYS, source_key="image", allow_smaller=True),
            Orientationd(KEYS, axcodes="RAS", labels=None),
            Spacingd(KEYS, pixdim=args.spacing, mode=("bilinear", "nearest")),
        ]

    train_transforms = Compose(
        [
            *preprocessing(),
            RandCropByPosNegLabeld(KEYS, "label", patch, pos=1, neg=1, num_samples=2, image_key="image"),
            RandRotated(KEYS, range_x=0.3, range_y=0.3, range_z=0.3, prob=0.5, mode=("bilinear", "nearest")),
            RandFlipd(KEYS, prob=0.5, spatial_axis=0),
            RandGaussianNoised("image", prob=0.5, std=0.05),
        ]
    )
    val_transforms = Compose(preprocessing())
    train_loader = DataLoader(CacheDataset(files[:-1], train_transforms, num_workers=2), batch_size=1, shuffle=True)
    val_loader = DataLoader(CacheDataset(files[-1:], val_transforms, num_workers=2), batch_size=1)
    cached = time.perf_counter()

    model = UNet(3, 1, CLASSES, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)
    loss_function = DiceCELoss(to_onehot_y=True, softmax=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=1e-5)
    losses = []
    model.train()
    for epoch in range(args.epochs):
        for batch in train_loader:
            optimizer.zero_grad()
            loss = loss_function(model(batch["image"]), batch["label"])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1}: loss {losses[-1]:.4f}")
    trained = time.perf_counter()

    dice = DiceMetric(include_background=False)
    hausdorff = HausdorffDistanceMetric(include_background=False, percentile=95)
    post_pred, post_label = AsDiscrete(argmax=True, to_onehot=CLASSES), AsDiscrete(to_onehot=CLASSES)
    export = Compose(
        [
            Invertd("pred", transform=val_transforms, orig_keys="image", nearest_interp=False),
            AsDiscreted("pred", argmax=True),
            SaveImaged("pred", output_dir=args.out, output_dtype="uint8", resample=False, separate_folder=False),
        ]
    )
    model.eval()
    with torch.no_grad():
        for batch in val_loader:
            batch["pred"] = sliding_window_inference(batch["image"], patch, 4, model)
            for case in decollate_batch(batch):
                prediction, label = [post_pred(case["pred"])], [post_label(case["label"])]
                dice(prediction, label)
                hausdorff(prediction, label, spacing=[args.spacing])
                export(case)
    scores = {"dice": dice.aggregate().item(), "hausdorff": hausdorff.aggregate().item()}
    validated = time.perf_counter()

    print(scores)
    seconds = {"caching": cached - started, "training": trained - cached, "validation": validated - trained}
    (args.out / "log.json").write_text(json.dumps({"losses": losses, "scores": scores, "seconds": seconds}))


if __name__ == "__main__":
    main()
