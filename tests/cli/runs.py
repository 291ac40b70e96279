"""What the tests of the train command share."""

import json

import torch

from fastcore.cli import main


def arguments(data, out, *flags, epochs=1):
    return ["train", str(data), "--out", str(out), "--device", "cpu", "--epochs", str(epochs), *flags]


def train(data, out, *flags, epochs=1):
    return main(arguments(data, out, *flags, epochs=epochs))


def metrics_of(out):
    return json.loads((out / "metrics.json").read_text())


def checkpoint_of(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)


def edit(data, change):
    listing = json.loads((data / "dataset.json").read_text())
    change(listing)
    (data / "dataset.json").write_text(json.dumps(listing))


def assert_same_run(out, expected):
    torch.testing.assert_close(checkpoint_of(out)["model"], checkpoint_of(expected)["model"], rtol=0, atol=0)
    best, expected_best = (torch.load(folder / "best.pt", weights_only=True)["model"] for folder in (out, expected))
    torch.testing.assert_close(best, expected_best, rtol=0, atol=0)
    for key in ("epoch_losses", "dice", "validations"):
        assert metrics_of(out)[key] == metrics_of(expected)[key]
