"""The parts that can be replaced, and the choice among them."""

from __future__ import annotations

from dataclasses import dataclass

PARTS = {
    "models": "the convolutions, norms and activations of any network",
    "memory": "how torch allocates large CPU tensors",
    "losses": "MONAI's Dice, Dice plus cross-entropy, Dice plus focal, and Tversky losses, and nnU-Net's",
    "optimizers": "the steps of Adam, AdamW and SGD",
    "transforms": "the transforms in a Compose, also under a cache or a loader, batchgeneratorsv2's and TorchIO's",
    "caches": "how a CacheDataset holds its items",
    "loaders": "how a DataLoader makes a batch of a MONAI data set, and nnU-Net's training batches",
    "preprocessing": "nnU-Net's cropping and resampling",
    "workers": "nnU-Net's worker processes for preprocessing and export, which otherwise become threads",
    "inferers": "sliding-window inference",
    "postprocessing": "Activations, AsDiscrete, Invertd, connected components, decollating, saving, nnU-Net's export",
    "metrics": "Dice, IoU and the surface metrics, also in MONAI's handlers",
    "boxes": "MONAI's box overlaps, conversions and non-maximum suppression",
}

DEFAULT_CHECKED_CALLS = 3


@dataclass(frozen=True)
class Options:
    disabled: frozenset[str]
    checked_calls: int  # how many first calls of each replacement also run the stock code

    def flags(self) -> list[str]:
        """The same options, for `python -m fastcore run`."""
        checking = ["--check-calls", str(self.checked_calls)] if self.checked_calls else []
        return [*(f"--no-{part}" for part in sorted(self.disabled)), *checking]
