"""The flags of the `train` command. This module imports no torch, so that --help is quick."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fastcore.cli._flags import count, number, positive


def add_train_command(commands: Any) -> None:
    seed = number(int, "a whole number from 0 to 2^32 - 1", lambda n: 0 <= n < 2**32)
    train = commands.add_parser(
        "train",
        help="train a small UNet",
        description="Train a small UNet, and write metrics.json, checkpoint.pt and training.png.",
        allow_abbrev=False,
    )
    add = train.add_argument
    add("data", nargs="?", type=Path, metavar="DATA", help="a Decathlon or nnU-Net v2 folder (default: a demo)")
    add("--out", type=Path, required=True, metavar="DIR", help="where to write the results")
    add_exclusive = train.add_mutually_exclusive_group().add_argument
    add_exclusive("--overwrite", action="store_true", help="replace the results of an earlier run in DIR")
    add_exclusive(
        "--resume", action="store_true", help="carry on from the checkpoint in DIR, with the same data and flags"
    )
    add("--epochs", type=count, help="passes over the data (default: 20, or 30 for the demo)")
    add("--batch-size", type=count, default=4, help="patches per step and process (default: %(default)s)")
    add("--lr", type=positive, default=0.01, help="the initial learning rate (default: %(default)s)")
    add("--patch-size", type=count, nargs="+", metavar="N", help="one size, or one per axis (default: from the data)")
    add("--seed", type=seed, default=0, help="for the weights, the order and the augmentation (default: %(default)s)")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--amp", action="store_true", help="run the model in float16 on a GPU, or bfloat16 on a CPU")
    add("--stock", action="store_true", help="run the same job on MONAI's and torch's own parts, for comparison")
