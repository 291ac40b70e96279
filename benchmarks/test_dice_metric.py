"""The Dice metric of one validation batch, from the network's logits."""

import functools

import monai.metrics
import torch
from monai.data import decollate_batch
from monai.transforms import Activations, AsDiscrete, Compose

from fastcore.metrics import DiceMetric

TITLE = "Dice metric, from logits"
CASES = {
    "Metric 2x14x96^3 softmax": ((2, 14, 96, 96, 96), "softmax"),
    "Metric 2x3x96^3 sigmoid": ((2, 3, 96, 96, 96), "sigmoid"),
    "Metric 20x3x96^3 sigmoid": ((20, 3, 96, 96, 96), "sigmoid"),
    "Metric 1x2x3^2 softmax": ((1, 2, 3, 3), "softmax"),
    "Metric 3x1x61x67x71 sigmoid": ((3, 1, 61, 67, 71), "sigmoid"),
    "Metric 1x100x48^3 softmax": ((1, 100, 48, 48, 48), "softmax"),
    "Metric 2x14x64^3 softmax, channels last": ((2, 14, 64, 64, 64), "softmax"),
    "Metric 2x3x96^3 sigmoid, one thread": ((2, 3, 96, 96, 96), "sigmoid"),
}
CONTENDERS = ["fastcore", "MONAI", "MONAI tuned", "floor"]


@functools.lru_cache(maxsize=1)
def contenders(case, device):
    shape, kind = CASES[case]
    torch.manual_seed(0)
    logits, classes = torch.randn(shape, device=device), shape[1]
    if "channels last" in case:
        logits = logits.contiguous(memory_format=torch.channels_last_3d)
    if kind == "softmax":
        label = torch.randint(classes, logits[:, :1].shape, device=device).float()
        post_pred, post_label = AsDiscrete(argmax=True, to_onehot=classes), AsDiscrete(to_onehot=classes)
    else:
        label = (torch.rand_like(logits) < 0.3).float()
        post_pred, post_label = Compose([Activations(sigmoid=True), AsDiscrete(threshold=0.5)]), lambda t: t

    def as_written():
        predictions, labels = map(post_pred, decollate_batch(logits)), map(post_label, decollate_batch(label))
        return monai.metrics.DiceMetric()(list(predictions), list(labels))

    def tuned():
        """No transforms and no one-hot tensors; `max` finds the index much faster than `argmax`."""
        discrete = logits.max(1, keepdim=True).indices if kind == "softmax" else logits >= 0
        return monai.metrics.DiceMetric(num_classes=classes)(discrete, label)

    runs = [lambda: DiceMetric(from_logits=kind)(logits, label), as_written, tuned]
    for run in runs[1:]:
        torch.testing.assert_close(torch.as_tensor(run()), runs[0]())
    return dict(zip(CONTENDERS, [*runs, lambda: (logits.sum(), label.sum())], strict=True))


def test_dice_metric(race, entry):
    case, device, contender = entry
    race(contenders(case, device)[contender])
