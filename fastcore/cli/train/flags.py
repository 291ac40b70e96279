"""The flags of the `train` command. This module imports no torch, so that --help is quick."""

from __future__ import annotations

import math
from argparse import BooleanOptionalAction
from pathlib import Path
from typing import Any

from fastcore.cli.common.flag_types import count, number, positive

# A flag that is left out is None at first, so that a resumed run can keep its own value.
DEFAULTS = {
    "batch_size": 4,
    "lr": 0.01,
    "seed": 0,
    "amp": False,
    "stock": False,
    "model": "unet",
    "model_size": "small",
    "activation": "sigmoid",
    "augment": "full",
    "fold": 0,
    "match_by_index": False,
}
EPOCHS, DEMO_EPOCHS, VALIDATIONS = 20, 30, 4  # in a run, by default


def add_train_command(commands: Any) -> None:
    train = commands.add_parser(
        "train",
        help="train a segmentation network",
        description="Train a segmentation network, and write best.pt, checkpoint.pt, metrics.json and training.png.",
        allow_abbrev=False,
    )
    add = train.add_argument
    add(
        "data",
        nargs="?",
        type=Path,
        metavar="DATA",
        help="a folder with dataset.json, or a data list (default: a demo)",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="where to write the results")
    add_exclusive = train.add_mutually_exclusive_group().add_argument
    add_exclusive("--overwrite", action="store_true", help="replace the results of an earlier run in DIR")
    add_exclusive("--resume", action="store_true", help="carry on from the checkpoint in DIR, with its settings")
    add("--match-by-index", action="store_true", default=None, help="take no notice of the labels' affines")
    _add_training_flags(train.add_argument_group("training").add_argument)
    _add_plan_flags(train.add_argument_group("the plan (default: from the data)").add_argument)
    _add_machine_flags(train.add_argument_group("the machine").add_argument)


def _add_training_flags(add_argument: Any) -> None:
    def add(flag: str, text: str, **options: Any) -> None:
        default = DEFAULTS.get(flag[2:].replace("-", "_"))
        add_argument(flag, help=text if default is None else f"{text} (default: {default})", **options)

    index = number(int, "a whole number from 0 to 2^32 - 1", lambda n: 0 <= n < 2**32)
    add("--model", "MONAI's network", choices=("unet", "segresnet", "dynunet"))
    add("--model-size", "its depth and width", choices=("small", "medium", "large"))
    add("--activation", "a sigmoid per region, or a softmax over the classes", choices=("sigmoid", "softmax"))
    add("--epochs", f"passes over the data (default: {EPOCHS}, or {DEMO_EPOCHS} for the demo)", type=count)
    add("--batch-size", "patches per step and process", type=count)
    add("--lr", "the initial learning rate", type=positive)
    add("--augment", "light only scales and shifts intensities", choices=("none", "light", "full"))
    add("--fold", "the fold to hold out", type=index)
    add("--splits", "a file like nnU-Net's splits_final.json (default: the data's own)", type=Path, metavar="FILE")
    add("--val-every", f"epochs between validations (default: {VALIDATIONS} in a run)", type=count, metavar="N")
    add("--seed", "for the weights, the order and the augmentation", type=index)


def _add_plan_flags(add: Any) -> None:
    finite = number(float, "a finite number", math.isfinite)
    add("--spacing", type=positive, nargs="+", metavar="MM", help="one length, or one per axis in the order R, A, S")
    add("--patch-size", type=count, nargs="+", metavar="N", help="one size, or one per axis")
    add("--intensity", choices=("zscore", "window"), help="standardise each scan, or clip all to one window as for CT")
    add("--window", type=finite, nargs=2, metavar=("LOW", "HIGH"), help="for the CT channels, or if there are none all")
    add("--crop-zeros", action=BooleanOptionalAction, help="cut off each scan's border of zeros")
    add("--mirror", nargs="+", choices=("auto", "none", "x", "y", "z"), help="axes to mirror along; x is left-right")


def _add_machine_flags(add: Any) -> None:
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--amp", action="store_true", default=None, help="run the model in float16 on a GPU, or bfloat16 on a CPU")
    add("--cache", choices=("memory", "disk"), help="where to keep the prepared cases (default: memory, if they fit)")
    add("--cache-dir", type=Path, metavar="DIR", help="keep the disk cache here, for later runs too")
    add("--stock", action="store_true", default=None, help="run on MONAI's and torch's own parts, for comparison")
