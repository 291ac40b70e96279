"""Box conversion, IoU and NMS. The stock conversion is the slicing formula found in YOLO code."""

import functools
import importlib.util

import numpy as np
import torch
from monai.data import box_utils

import fastcore.boxes

TITLE = "Boxes"


def corners(count, axes, seed=0):
    """Crowded enough for NMS to drop a good part of them."""
    generator = torch.Generator().manual_seed(seed)
    low, sides = torch.rand(2, count, axes, generator=generator)
    low *= 16 * count ** (1 / axes)
    return torch.cat([low, low + 20 + 60 * sides], 1)


def slicing(x):
    y = x.clone() if isinstance(x, torch.Tensor) else np.copy(x)
    y[:, 0] = (x[:, 0] + x[:, 2]) / 2
    y[:, 1] = (x[:, 1] + x[:, 3]) / 2
    y[:, 2] = x[:, 2] - x[:, 0]
    y[:, 3] = x[:, 3] - x[:, 1]
    return y


def copying(boxes):
    if isinstance(boxes, np.ndarray) and len(boxes) < 10**4:
        return functools.partial(np.copyto, boxes.copy(), boxes)
    boxes = torch.as_tensor(boxes)
    return functools.partial(boxes.clone().copy_, boxes)


def rust():
    return importlib.import_module("powerboxes")


def convert(device, count, container):
    boxes = corners(count, 2).to(device)
    boxes = boxes.numpy() if container == "NumPy" else boxes.T.contiguous().T if container == "columns" else boxes
    runs = {
        "fastcore": functools.partial(fastcore.boxes.xyxy2xywh, boxes),
        "slicing": functools.partial(slicing, boxes),
        "MONAI": functools.partial(box_utils.convert_box_mode, boxes, "xyxy", "ccwh"),
        "floor": copying(boxes),
    }
    if "powerboxes" in peers(device, 2):
        function = rust().box_convert
        runs["powerboxes"] = (
            functools.partial(function, boxes, "xyxy", "cxcywh")
            if container == "NumPy"
            else lambda: torch.from_numpy(function(boxes.numpy(), "xyxy", "cxcywh"))
        )
    return runs


def iou(device, count, axes):
    first, second = (corners(count, axes, seed).to(device) for seed in range(2))
    runs = {
        "fastcore": lambda: fastcore.boxes.box_iou(first, second),
        "MONAI": lambda: box_utils.box_iou(first, second),
        "floor": functools.partial(first.new_zeros(count, count).fill_, 1),
    }
    if "powerboxes" in peers(device, axes):
        runs["powerboxes"] = functools.partial(rust().iou_distance, first.numpy(), second.numpy())
        runs["powerboxes parallel"] = functools.partial(rust().parallel_iou_distance, first.numpy(), second.numpy())
    return runs


def nms(device, count, axes):
    boxes, scores = corners(count, axes).to(device), (torch.randperm(count).to(device) + 1) / count
    runs = {
        "fastcore": lambda: fastcore.boxes.non_max_suppression(boxes, scores, 0.3),
        "MONAI": lambda: box_utils.non_max_suppression(boxes, scores, 0.3),
        "floor": copying(boxes),
    }
    if "powerboxes" in peers(device, axes):
        given = boxes.numpy(), scores.double().numpy(), 0.3, 0.0
        runs["powerboxes"] = functools.partial(rust().nms, *given)
        runs["powerboxes R-tree"] = functools.partial(rust().rtree_nms, *given)
    return runs


CASES = {
    "Convert 1, tensor": (convert, 1, "tensor"),
    "Convert 100, tensor": (convert, 100, "tensor"),
    "Convert 100, NumPy": (convert, 100, "NumPy"),
    "Convert 1M, tensor": (convert, 10**6, "tensor"),
    "Convert 1M, NumPy": (convert, 10**6, "NumPy"),
    "Convert 10M, tensor": (convert, 10**7, "tensor"),
    "Convert 1M, stored by column": (convert, 10**6, "columns"),
    "Convert 1M, one thread": (convert, 10**6, "tensor"),
    "IoU 7^2, 2D": (iou, 7, 2),
    "IoU 2000^2, 2D": (iou, 2000, 2),
    "IoU 2000^2, 3D": (iou, 2000, 3),
    "IoU 6325^2, 2D": (iou, 6325, 2),
    "NMS 7, 2D": (nms, 7, 2),
    "NMS 2000, 2D": (nms, 2000, 2),
    "NMS 2000, 3D": (nms, 2000, 3),
    "NMS 20000, 2D": (nms, 20000, 2),
}
VARIANTS = {convert: [], iou: ["powerboxes parallel"], nms: ["powerboxes R-tree"]}


def peers(device, axes):
    return ["powerboxes"] if device == "cpu" and axes == 2 and importlib.util.find_spec("powerboxes") else []


def CONTENDERS(case, device):
    op, _, kind = CASES[case]
    if kind == "NumPy" and device != "cpu":
        return []
    others = peers(device, 2 if op is convert else kind)
    return ["fastcore", *["slicing"] * (op is convert), "MONAI", *(others and others + VARIANTS[op]), "floor"]


@functools.lru_cache(maxsize=1)
def contenders(case, device):
    op, *arguments = CASES[case]
    runs = op(device, *arguments)
    expected = torch.as_tensor(runs["fastcore"]())
    for name in runs.keys() - {"floor"}:
        result = torch.as_tensor(runs[name]()).to(expected)
        # powerboxes gives the distance, and is not charged for turning that into the IoU.
        torch.testing.assert_close(1 - result if op is iou and "powerboxes" in name else result, expected)
    return runs


def test_boxes(race, entry):
    case, device, contender = entry
    race(contenders(case, device)[contender])
