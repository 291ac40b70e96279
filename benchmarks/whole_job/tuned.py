"""stock.py, tuned by hand with what MONAI and torch offer. It draws the same batches and gets the same results.

Left out, since they change the results: bfloat16, lazy resampling, worker processes, and inverting the argmax in place
of the logits. Left out, since it takes longer than it saves in 40 steps: torch.compile.
"""

import os

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # torch's switch for huge pages: each large tensor is fresh memory

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from monai.data import CacheDataset, MetaTensor, ThreadDataLoader, set_track_meta
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric, HausdorffDistanceMetric
from monai.networks import one_hot
from monai.networks.nets import UNet
from monai.transforms import (
    Compose,
    CropForegroundd,
    EnsureTyped,
    FgBgToIndicesd,
    Invertd,
    LoadImaged,
    Orientationd,
    RandCropByPosNegLabeld,
    RandFlipd,
    RandGaussianNoised,
    RandRotated,
    SaveImage,
    ScaleIntensityRanged,
    Spacingd,
)
from monai.utils import set_determinism

CLASSES = 14
KEYS = ["image", "label"]


def argmax(logits):
    """Over the first axis, on which `max` is several times as fast as `argmax`."""
    return logits.as_tensor().max(0, keepdim=True).indices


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

    def preprocessing(image_dtype):
        return [
            LoadImaged(KEYS, ensure_channel_first=True),
            ScaleIntensityRanged("image", a_min=-175, a_max=250, b_min=0.0, b_max=1.0, clip=True),
            CropForegroundd(KEYS, source_key="image", allow_smaller=True),
            Orientationd(KEYS, axcodes="RAS", labels=None),
            # The label stays in float64, since rounding would pick other voxels where two are equally near.
            Spacingd(KEYS, pixdim=args.spacing, mode=("bilinear", "nearest"), dtype=(image_dtype, np.float64)),
        ]

    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    train_transforms = Compose(
        [
            *preprocessing(np.float64),  # float32 changes which voxels are above 0, and so which crops are drawn
            EnsureTyped(KEYS, track_meta=False),
            FgBgToIndicesd("label", image_key="image"),
            RandCropByPosNegLabeld(KEYS, "label", patch, pos=1, neg=1, num_samples=2, **indices),
            RandRotated(KEYS, range_x=0.3, range_y=0.3, range_z=0.3, prob=0.5, mode=("bilinear", "nearest")),
            RandFlipd(KEYS, prob=0.5, spatial_axis=0),
            RandGaussianNoised("image", prob=0.5, std=0.05),
        ]
    )
    val_transforms = Compose(preprocessing(np.float32))
    train_set = CacheDataset(files[:-1], train_transforms, num_workers=2, copy_cache=False)
    train_loader = ThreadDataLoader(train_set, batch_size=1, shuffle=True)
    val_cases = [val_transforms(case) for case in files[-1:]]
    cached = time.perf_counter()

    model = UNet(3, 1, CLASSES, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)
    model.to(memory_format=torch.channels_last_3d)
    loss_function = DiceCELoss(to_onehot_y=True, softmax=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=1e-5, fused=True)
    losses = []
    model.train()
    set_track_meta(False)
    for epoch in range(args.epochs):
        for batch in train_loader:
            optimizer.zero_grad()
            loss = loss_function(model(batch["image"]), batch["label"])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch + 1}: loss {losses[-1]:.4f}")
    set_track_meta(True)
    del train_set, train_loader, batch, loss
    trained = time.perf_counter()

    dice = DiceMetric(include_background=False, num_classes=CLASSES)
    hausdorff = HausdorffDistanceMetric(include_background=False, percentile=95)
    invert = Invertd("pred", transform=val_transforms, orig_keys="image", nearest_interp=False)
    save = SaveImage(output_dir=args.out, output_dtype="uint8", resample=False, separate_folder=False)
    model.eval()
    with torch.inference_mode():
        for case in val_cases:
            logits = sliding_window_inference(case["image"].as_tensor()[None], patch, 4, model)[0]
            case["pred"] = MetaTensor(logits, meta=case["image"].meta)
            prediction, label = argmax(case["pred"])[None], case["label"].as_tensor()[None]
            dice(prediction, label)
            hausdorff(*(one_hot(each, CLASSES, torch.bool) for each in (prediction, label)), spacing=[args.spacing])
            inverted = invert(case)["pred"]
            save(MetaTensor(argmax(inverted), meta=inverted.meta))
    scores = {"dice": dice.aggregate().item(), "hausdorff": hausdorff.aggregate().item()}
    validated = time.perf_counter()

    print(scores)
    seconds = {"caching": cached - started, "training": trained - cached, "validation": validated - trained}
    (args.out / "log.json").write_text(json.dumps({"losses": losses, "scores": scores, "seconds": seconds}))


if __name__ == "__main__":
    main()
