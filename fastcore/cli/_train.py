"""The `train` command."""

from __future__ import annotations

import math
import time
from argparse import Namespace
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from monai.data import set_track_meta
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet
from monai.utils import set_determinism
from tqdm import tqdm

from fastcore import backend
from fastcore.cli._decathlon import read_decathlon
from fastcore.cli._errors import UserError
from fastcore.cli._info import version
from fastcore.cli._outputs import Outputs
from fastcore.cli._patches import patch_loader, patch_size
from fastcore.cli._plot import plot
from fastcore.cli._task import Case, Task
from fastcore.losses import DiceBceMultilabelLoss
from fastcore.optim import Adam
from fastcore.optim.lr_scheduler import CosineAnnealingLR


class Stopwatch:
    """Charges the time since the last lap to a phase."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = defaultdict(float)
        self.last = time.perf_counter()

    def lap(self, phase: str) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        now = time.perf_counter()
        self.seconds[phase] += now - self.last
        self.last = now


def train(args: Namespace) -> None:
    device = _device(args.device)
    choices = backend.explain(device)  # a forced backend that cannot run stops here, before any work
    outputs = Outputs(args.out, args.overwrite)
    watch = Stopwatch(device)
    if args.data is None:
        from fastcore.cli._demo import read_demo

        task = read_demo()
    else:
        task = read_decathlon(args.data)
    patch, epochs = patch_size(task, args.patch_size), args.epochs or task.epochs
    backends = "+".join(sorted({choice.backend for choice in choices.values()}))
    print(f"{task.name}: {len(task.training)} to train on, {len(task.held_out)} held out. {task.credit}")
    print(f"{epochs} epochs of {'x'.join(map(str, patch))} patches on {device}, backend {backends}", flush=True)

    set_track_meta(False)
    set_determinism(args.seed)
    loader = patch_loader(task, patch, args.batch_size, args.seed)
    network: dict[str, Any] = {
        "spatial_dims": len(patch),
        "in_channels": len(task.training[0].image),
        "out_channels": len(task.classes),
        "channels": (16, 32, 64),
        "strides": (2, 2),
        "num_res_units": 1,
        "norm": "batch",
    }
    model = UNet(**network).to(device)
    criterion = DiceBceMultilabelLoss()
    optimizer = Adam(model.parameters(), lr=args.lr)
    scheduler = CosineAnnealingLR(optimizer, T_max=epochs * len(loader), fused=True)
    numbers = torch.arange(1, len(task.classes) + 1, device=device).view(-1, *[1] * len(patch))
    config = {"network": network, "classes": task.classes, "patch_size": patch, "epochs": epochs}
    config |= {"batch_size": args.batch_size, "lr": args.lr, "seed": args.seed}
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    watch.lap("setup")

    losses: list[float] = []
    with tqdm(total=epochs * len(loader), desc="training", unit="step", disable=None) as bar:
        for epoch in range(1, epochs + 1):
            for batch in loader:
                images, masks = batch["image"].to(device), batch["label"].to(device) == numbers
                watch.lap("data")
                logits = model(images)
                watch.lap("model")
                # The graph is cut at the logits, so that the loss's backward pass is timed apart from the model's.
                cut = logits.detach().requires_grad_()
                loss = criterion(cut, masks)
                loss.backward()
                watch.lap("loss")
                logits.backward(cut.grad)
                watch.lap("model")
                optimizer.step()
                optimizer.zero_grad()
                watch.lap("optimizer")
                losses.append(loss.item())
                if not math.isfinite(losses[-1]):
                    raise UserError(f"the loss became {losses[-1]} at step {len(losses)}; try a lower --lr")
                bar.set_postfix(epoch=epoch, loss=f"{losses[-1]:.3f}", refresh=False)
                bar.update()
                watch.lap("other")
            if bar.disable:
                print(f"epoch {epoch}/{epochs}: loss {np.mean(losses[-len(loader) :]):.4f}", flush=True)
            outputs.checkpoint({name: part.state_dict() for name, part in parts.items()}, epoch, config)
            watch.lap("other")

    predictions = [_predict(model, case, patch, device) for case in task.held_out]
    scores = _dice(task, predictions)
    present = [score for score in scores.values() if score is not None]
    mean_dice = float(np.mean(present)) if present else None
    watch.lap("validation")
    seconds = {phase: round(spent, 4) for phase, spent in watch.seconds.items()}
    outputs.metrics(
        {
            "mean_dice": mean_dice,
            "dice": [{"label": value, "name": task.classes[value], "dice": score} for value, score in scores.items()],
            "backend": backends,
            "device": str(device),
            "seconds": seconds,
            "data": {"name": task.name, "credit": task.credit, "held_out": [case.name for case in task.held_out]},
            "config": config,
            "versions": {name: version(name) for name in ("fastcore-train", "torch", "monai")},
            "epoch_losses": np.reshape(losses, (epochs, -1)).mean(1).tolist(),
        }
    )
    score = "undefined (no held-out case has a label)" if mean_dice is None else f"{mean_dice:.3f}"
    outputs.figure(plot(task, losses, predictions[0], f"{task.name}: held-out mean Dice {score}"))
    spent = ", ".join(f"{phase} {seconds[phase]:.1f}" for phase in ("data", "model", "loss", "optimizer"))
    print(f"held-out mean Dice {score}, backend {backends}\nseconds in {spent}\nresults are in {args.out}")


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in present:
        raise UserError(f"--device is {name!r}, but this machine has only {', '.join(present)}")
    return torch.device(name)


@torch.no_grad()
def _predict(model: torch.nn.Module, case: Case, patch: tuple[int, ...], device: torch.device) -> np.ndarray:
    """The case's label map as the model sees it: the likeliest class, where one is more likely than not."""
    model.eval()
    image = torch.from_numpy(case.image)[None]
    logits: Any = sliding_window_inference(image, patch, 4, model, mode="gaussian", sw_device=device)
    if not logits.isfinite().all():
        raise UserError(f"the trained model's output for {case.name} is not finite; try a lower --lr")
    best, channel = logits[0].max(0)
    return torch.where(best > 0, channel + 1, 0).numpy().astype(case.label.dtype)


def _dice(task: Task, predictions: list[np.ndarray]) -> dict[int, float | None]:
    """Each class's Dice, averaged over the held-out cases that contain it."""
    scores: dict[int, float | None] = {}
    for number, value in enumerate(task.classes, 1):
        pairs = ((p == number, case.label[0] == number) for p, case in zip(predictions, task.held_out, strict=True))
        each = [2 * (found & truth).sum() / (found.sum() + truth.sum()) for found, truth in pairs if truth.any()]
        scores[value] = float(np.mean(each)) if each else None
    return scores
