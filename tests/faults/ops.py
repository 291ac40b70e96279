"""One public call for each op of the extension, as a function of plain tensors."""

import importlib

import torch

from fastcore import boxes, losses, optim
from fastcore._ops import registry
from tests.faults.case import FaultCase


def volume(length):
    return torch.randn(2, 3, length), torch.randint(3, (2, 1, length)).float()


def corners(length):
    low = torch.rand(length, 2) * 100
    return torch.cat([low, low + torch.rand(length, 2) * 30 + 1], 1)


def with_gradient(function, first, *rest):
    first = first.detach().requires_grad_()
    value = function(first, *rest)
    return [value.detach(), *torch.autograd.grad(value.sum(), first)]


def dice(logits, labels):
    return with_gradient(losses.DiceCELoss(softmax=True, to_onehot_y=True), logits, labels)


def dice_metric(logits, labels):
    from fastcore.metrics import DiceMetric

    return [DiceMetric(from_logits=True)(logits, labels)]


def stepper(kind, **options):
    def step(gradient):
        param = torch.ones(gradient.shape)
        optimizer = kind([param], lr=0.1, **options)
        for grad in (torch.ones_like(param), gradient):  # the second step finds a state
            param.grad = grad
            optimizer.step()
        return [param]

    return step


def gather(image):
    from monai import transforms as T

    from fastcore.data import CacheDataset, DataLoader

    dataset = CacheDataset([{"x": image}], T.RandFlipd("x", 1.0), progress=False)
    return [next(iter(DataLoader(dataset)))["x"].as_subclass(torch.Tensor)]


OPS = {
    "dice": FaultCase(volume, dice, 20_000),
    "dice_metric": FaultCase(volume, dice_metric, 20_000),
    "adam": FaultCase(lambda n: [torch.randn(n, 2)], stepper(optim.Adam), 20_000),
    "sgd": FaultCase(lambda n: [torch.randn(n, 2)], stepper(optim.SGD, momentum=0.9), 20_000),
    "gather": FaultCase(lambda n: [torch.randn(1, 2, 8, n)], gather, 4000),
    "box_convert": FaultCase(lambda n: [corners(n)], lambda x: with_gradient(boxes.xyxy2xywh, x), 40_000),
    "box_overlap": FaultCase(lambda n: [corners(n), corners(n)], lambda *x: with_gradient(boxes.box_giou, *x), 300),
    "nms": FaultCase(
        lambda n: [corners(n), torch.randn(n), torch.randint(3, (n,)).float()],
        lambda *x: [boxes.batched_nms(*x, 0.3)],
        1000,
    ),
}

# Any other op brings its own case, as FAULT_CASE in tests/ops/test_<op>.py.
for name, entry in registry.OPS.items():
    if name not in OPS and "cpp" in entry.backends:
        OPS[name] = importlib.import_module(f"tests.ops.test_{name}").FAULT_CASE
