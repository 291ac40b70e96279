"""Sliding-window inference outside the model: the predictor hands back a tensor that it already has."""

import functools
import math

import monai.inferers
import pytest
import torch

from benchmarks import scans
from benchmarks.measure import STATUS, process_peak_bytes
from fastcore.inferers import sliding_window_inference, sliding_window_labels

TITLE = "Sliding windows, outside the model"
SW_BATCH_SIZE = 4
# The image's size, the classes, the window's size, the overlap and the mode.
CASES = {
    "Windows of 96^3, 14 classes": (scans.CT_SHAPE, scans.CT_CLASSES, 96, 0.5, "gaussian"),
    "Windows of 96^3, 14 classes, to labels": (scans.CT_SHAPE, scans.CT_CLASSES, 96, 0.5, "gaussian"),
    "Windows of 96^3, 2 classes, overlap 0.25": (scans.CT_SHAPE, 2, 96, 0.25, "constant"),
    "Windows of 256^2, 3 classes": ((2000, 3000), 3, 256, 0.5, "gaussian"),
}
CONTENDERS = ["fastcore", "MONAI", "MONAI buffered"]
WHOLE_BODY = ((192, 192, 570), 117, 64)


@functools.lru_cache(maxsize=1)
def contenders(case, device):
    size, classes, roi_size, overlap, mode = CASES[case]
    image = torch.randn(1, 1, *size, device=device)
    to_labels = case.endswith("to labels")

    def ours(predictor):
        run = sliding_window_labels if to_labels else sliding_window_inference
        return run(image, roi_size, SW_BATCH_SIZE, predictor, overlap, mode)

    def stock(predictor, **options):
        run = monai.inferers.sliding_window_inference
        logits = run(image, roi_size, SW_BATCH_SIZE, predictor, overlap, mode, **options)
        if not to_labels:
            return logits
        # On a CPU, `max` finds the index much faster than `argmax`.
        return (logits.max(1, keepdim=True).indices if options else logits.argmax(1, keepdim=True)).byte()

    runs = [ours, stock, functools.partial(stock, buffer_steps=1, buffer_dim=0)]
    scales = torch.linspace(-1, 1, classes, device=device).view(-1, *[1] * len(size))
    found = ours(scales.mul)
    for run in runs[1:]:
        for each, expected in zip(found[0], run(scales.mul)[0], strict=True):
            torch.testing.assert_close(each, expected)
    # Zeros, since MONAI weighs a prediction in place, and any other value would shrink until it is subnormal and slow.
    zeros = torch.zeros(SW_BATCH_SIZE, classes, *[roi_size] * len(size), device=device)
    return {
        name: functools.partial(run, lambda windows: zeros[: len(windows)])
        for name, run in zip(CONTENDERS, runs, strict=True)
    }


def test_sliding_windows(race, entry):
    case, device, contender = entry
    race(contenders(case, device)[contender])


def label_a_whole_body(size, classes, roi_size):
    network = torch.nn.Conv3d(1, classes, 1)
    return sliding_window_labels(torch.randn(1, 1, *size), roi_size, SW_BATCH_SIZE, network, mode="gaussian")


@pytest.mark.skipif(not STATUS.exists(), reason="needs Linux's count of resident memory")
def test_memory_for_many_classes(report):
    """MONAI is not run: its figure is the size of its logits alone."""
    size, classes, _ = WHOLE_BODY
    peak = process_peak_bytes(label_a_whole_body, *WHOLE_BODY)
    title = "GB to label 192x192x570 in 117 classes: fastcore's whole process, and MONAI's logits alone"
    report(title, "fastcore", peak / 1e9)
    report(title, "MONAI", 4 * classes * math.prod(size) / 1e9)
    assert peak < 3e9
