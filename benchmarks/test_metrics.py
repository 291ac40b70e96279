"""The surface metrics and IoU of one CT, and of a batch of 2D slices. The background is not scored."""

import functools
import importlib.util
import warnings

import monai.metrics
import torch

import fastcore.metrics
from benchmarks import scans

TITLE = "Surface distances and IoU"
METRICS = {
    "Hausdorff 95%": ("HausdorffDistanceMetric", {"percentile": 95}),
    "Mean surface distance": ("SurfaceDistanceMetric", {"symmetric": True}),
    "Surface Dice": ("SurfaceDiceMetric", {"class_thresholds": [2.0] * (scans.CT_CLASSES - 1)}),
    "Mean IoU": ("MeanIoU", {"include_background": False}),
}
INPUTS = ("14x244x193x167 one-hot", "244x193x167 label maps")
SLICES = "16x14x244x193 one-hot"
CASES = {f"{metric}, {given}": (metric, given) for metric in METRICS for given in INPUTS}
CASES[f"Hausdorff 95%, {SLICES}"] = ("Hausdorff 95%", SLICES)
MIKAN_NAMES = {"Hausdorff 95%": "hd95", "Mean surface distance": "assd", "Mean IoU": "iou"}


def CONTENDERS(case, device):
    metric, given = CASES[case]
    has_peer = device == "cpu" and metric in MIKAN_NAMES and given != SLICES and importlib.util.find_spec("mikan")
    return ["fastcore", "MONAI", *["mikan-rs"] * bool(has_peer), "floor"]


def one_hot(labels, dtype=torch.float32):
    return labels.new_zeros(len(labels), scans.CT_CLASSES, *labels.shape[2:], dtype=dtype).scatter_(1, labels.long(), 1)


@functools.lru_cache(maxsize=1)
def contenders(case, device):
    metric, given = CASES[case]
    name, options = METRICS[metric]
    maps, spacing = [make()[None].to(device) for make in (scans.ct_prediction, scans.ct_labels)], scans.CT_SPACING
    if given == SLICES:
        chosen = torch.linspace(0, maps[0].shape[-1] - 1, 16).long()
        maps, spacing = [labels[0].movedim(-1, 0)[chosen].contiguous() for labels in maps], spacing[:2]
    is_one_hot = given.endswith("one-hot")
    tensors = [one_hot(labels) for labels in maps] if is_one_hot else maps
    call = {} if name == "MeanIoU" else {"spacing": spacing}

    def score(library, *inputs, **extra):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # most slices lack most organs
            return getattr(library.metrics, name)(**options, **extra)(*inputs, **call)

    def mikan():
        """It takes only label maps, so it is given those in either case, with the spacing in ITK's order."""
        prediction, labels = (tensor[0, 0].numpy() for tensor in maps)
        evaluator = importlib.import_module("mikan").ArrayEvaluator(labels, prediction, spacing[::-1])
        return evaluator.labels(list(range(1, scans.CT_CLASSES))).metrics(MIKAN_NAMES[metric])

    runs = {
        "fastcore": lambda: score(fastcore, *tensors, num_classes=None if is_one_hot else scans.CT_CLASSES),
        # MONAI needs masks, and is given the cheapest.
        "MONAI": lambda: score(monai, *(tensor if is_one_hot else one_hot(tensor, torch.bool) for tensor in tensors)),
        "mikan-rs": mikan,
        "floor": lambda: [tensor[:, 1:].sum() if is_one_hot else tensor.max() for tensor in tensors],
    }
    scores = runs["fastcore"]()
    torch.testing.assert_close(runs["MONAI"](), scores, equal_nan=True)
    if "mikan-rs" in CONTENDERS(case, device):
        # Its definitions differ a little from MONAI's, which shows in some classes.
        assert (torch.tensor(mikan()) - scores[0]).abs().median() < 0.05
    return runs


def test_metrics(race, entry):
    case, device, contender = entry
    race(contenders(case, device)[contender])
