"""After its first call, no op but NMS makes the host wait for the GPU."""

import numpy as np
import pytest
import torch
from monai import transforms as T
from torch.testing import assert_close

from fastcore import backend as backends
from fastcore import boxes, losses, optim
from fastcore._ops.gather import gather_labels, spec, statistics
from fastcore._ops.select import select
from fastcore.data import CacheDataset, DataLoader
from fastcore.metrics import DiceMetric
from fastcore.optim.lr_scheduler import CosineAnnealingLR
from tests.boxes.samples import corners
from tests.losses.contract import sample
from tests.ops import plans

CLASSES = {"to_onehot_y": True, "softmax": True}


def loss(criterion, labels):
    def prepare(device):
        logits, label = sample((2, 3, 9, 11), labels, device)
        logits.requires_grad_()
        return lambda: (value := criterion(logits, label), torch.autograd.grad(value, logits))

    return prepare


def step(kind, scaled=False, **options):
    def prepare(device):
        param = torch.randn(1500).to(device).requires_grad_()
        optimizer = kind([param], lr=0.1, max_grad_norm=1.0, **options)
        scheduler = CosineAnnealingLR(optimizer, 5, fused=True)
        scaler = torch.amp.GradScaler(torch.device(device).type, enabled=scaled)

        def run():
            optimizer.zero_grad()
            scaler.scale(param.square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            return param, optimizer.grad_norm

        return run

    return prepare


def metric(device):
    logits, label = sample((2, 3, 9, 11), "indices", device)
    return lambda: DiceMetric(from_logits=True)(logits, label)


def box_ops(device):
    first, second = (corners(9, extent=20).to(device).requires_grad_() for _ in range(2))

    def run():
        fractions = boxes.xyxy2xywhn(first, 40, 30, clip=True)
        results = fractions, boxes.box_area(fractions + first), boxes.box_iou(first, second)
        results += boxes.box_pair_giou(first, second), boxes.convert_box_mode(second, "xyxy", "ccwh")
        return results, torch.autograd.grad(sum(result.mean() for result in results), (first, second))

    return run


def augmentation(device):
    keys = ("image", "label")
    items = [{"image": torch.rand(1, 12, 13, 14), "label": (torch.rand(1, 12, 13, 14) > 0.7).float()} for _ in range(4)]
    steps = [T.RandCropByPosNegLabeld(keys, "label", (8, 8, 8), num_samples=2), T.RandFlipd(keys, 0.5)]
    steps += [T.RandShiftIntensityd("image", 0.1, prob=1)]
    loader = DataLoader(CacheDataset(items, steps, device=device, progress=False), batch_size=2)
    assert all(each.fused for each in loader.explain())
    return lambda: [[batch[key].as_tensor() for key in keys] for batch in loader]


def gathers(device):
    rng, backend = np.random.default_rng(0), select("gather", torch.empty(0, device=device).device)
    padded, filtered, warped = (plans.window(rng, torch.float32, device) for _ in range(3))
    batch = [plans.pad(rng, padded), plans.separable(rng, filtered), plans.warp(rng, warped, spec.NEAREST)]
    for plan in batch:
        plan.program = tuple(plans.instruction(rng, plan, opcode) for opcode in (spec.CLAMP, *plans.POSITIONAL))

    def run():
        gather_labels(backend, padded, labels := padded.source.new_empty((1, *padded.size)))
        return [plans.result(backend, plan) for plan in batch], statistics(backend, [padded, warped], True), labels

    return run


def upload(device):
    loader = DataLoader(list(torch.rand(6, 1, 9, 9)), batch_size=2, device=device)
    return lambda: list(loader)


CASES = {
    "dice and bce": loss(losses.DiceBceMultilabelLoss(), "masks"),
    "dice and ce": loss(losses.DiceCELoss(**CLASSES), "indices"),
    "dice and focal": loss(losses.DiceFocalLoss(sigmoid=True), "masks"),
    "tversky": loss(losses.TverskyLoss(**CLASSES), "indices"),
    "metric": metric,
    "adam": step(optim.AdamW),
    "adam under GradScaler": step(optim.AdamW, scaled=True, fused=True),
    "sgd": step(optim.SGD, momentum=0.9),
    "boxes": box_ops,
    "augmentation": augmentation,
    "gathers": gathers,
    "upload": upload,
}


@pytest.mark.parametrize("name", CASES)
def test_the_second_call_does_not_sync(gpu_or_cpu, name):
    def warm(device):
        torch.manual_seed(0)
        run = CASES[name](device)
        run()
        return run

    run = warm(gpu_or_cpu.device)
    with gpu_or_cpu.no_sync():
        actual = run()
    with backends.use("reference"):
        assert_close(actual, warm("cpu")(), check_device=False)


def test_the_check_notices_the_sync_of_nms(gpu_or_cpu):
    given, scores = corners(9).to(gpu_or_cpu.device), torch.rand(9, device=gpu_or_cpu.device)
    with gpu_or_cpu.no_sync(), pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        boxes.non_max_suppression(given, scores, 0.5)


def test_the_first_use_check_passes_while_syncs_are_errors(gpu, monkeypatch):
    given = corners(9).to(gpu.device)
    monkeypatch.setattr("fastcore._ops.select._load_errors", {})
    with gpu.no_sync():
        converted = boxes.xyxy2xywh(given)
        assert torch.cuda.get_sync_debug_mode() == 2
    assert_close(converted[:, 2:], given[:, 2:] - given[:, :2])
