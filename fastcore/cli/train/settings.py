"""Turns the flags and the task into the `config` that a run stores."""

from __future__ import annotations

import math
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fastcore.cli.common.errors import UserError
from fastcore.cli.common.job import Job
from fastcore.cli.common.memory import available_bytes, describe_bytes
from fastcore.cli.stored_run.networks import network_arguments, network_stride
from fastcore.cli.stored_run.plan import Plan, describe_sizes
from fastcore.cli.train.cases.fitting import patch_size
from fastcore.cli.train.cases.task import Options, Task
from fastcore.cli.train.flags import DEFAULTS, DEMO_EPOCHS, EPOCHS, VALIDATIONS

PLAN_FLAGS = ("spacing", "intensity", "window", "crop_zeros", "mirror")
# Those that are stored in the config under their own name, and that a resumed run keeps. Only --epochs may grow.
STORED_FLAGS = ("epochs", *DEFAULTS, "patch_size", "val_every", *PLAN_FLAGS)


def with_defaults(args: Namespace, saved: dict[str, Any] | None) -> Namespace:
    """The flags, with those that were left out taken from a resumed run's config, or else from the defaults."""
    defaults = DEFAULTS | {"epochs": EPOCHS if args.data else DEMO_EPOCHS}
    known = defaults if saved is None else {key: saved.get(key) for key in STORED_FLAGS}
    return Namespace(**vars(args) | {key: value for key, value in known.items() if getattr(args, key) is None})


def task_options(args: Namespace, checkpoint: dict[str, Any] | None) -> Options:
    options = Options(**{key: getattr(args, key) for key in ("fold", "splits", "match_by_index", "stock", *PLAN_FLAGS)})
    if args.augment != "full":
        if set(args.mirror or ()) - {"none", "auto"}:
            raise UserError(f"--mirror is part of --augment full, but this run has --augment {args.augment}; drop one")
        options = replace(options, mirror=["none"])
    if checkpoint is None:
        return options
    data = checkpoint["progress"]["data"]
    names, count = [Path(name).name for name, _, _ in data["cases"]], data["held_out"]
    return replace(options, plan=Plan(**checkpoint["config"]["plan"]), names=[names[:-count], names[-count:]])


def run_config(args: Namespace, task: Task, job: Job, saved: dict[str, Any] | None) -> dict[str, Any]:
    """`saved` is a resumed run's config."""
    labels, is_softmax = task.labels, args.activation == "softmax"
    if is_softmax and not labels.exclusive:
        raise UserError("--activation softmax needs one value per label, but these labels are regions; drop the flag")
    patch = patch_size(task, args.patch_size, args.model_size)
    channels = task.all_training[0].shape[0], len(labels.regions) + is_softmax
    names = {key[0] if len(key) == 1 else "+".join(map(str, key)): name for key, name in labels.regions.items()}
    config = {key: getattr(args, key) for key in STORED_FLAGS} | {
        "patch_size": patch,
        "val_every": args.val_every or math.ceil(args.epochs / VALIDATIONS),
        "network": network_arguments(args.model, args.model_size, len(patch), *channels),
        "classes": {0: "background"} | names if is_softmax else names,
        "labels": labels.to_config(),
        "plan": task.plan.to_config(),
        "ranks": job.world_size,
        "demo": args.data is None,
    }
    return config | {"network": saved["network"]} if saved else config


def check_step(config: dict[str, Any], device: torch.device) -> None:
    """Refuse a step that cannot work, before the cache is filled."""
    if device.type != "cpu":
        return
    patch, network, stride = config["patch_size"], config["network"], network_stride(config["model_size"])
    # Seen with torch 2.13 and AVX512-BF16: at a depth of 2, conv3d's weight gradient reads uninitialised memory.
    if config["amp"] and len(patch) == 3 and patch[0] == 2 * stride:
        raise UserError(
            f"with --amp on a CPU, torch gets gradients wrong for 3D patches whose first size is {patch[0]}; "
            f"pass --patch-size {3 * stride} {patch[1]} {patch[2]}, or drop --amp"
        )
    # Linux may kill a process that takes too much, and then no message could be given. This counts the images, the
    # logits, their gradient and the first activations, so it is a lower bound.
    floats = network["in_channels"] + 2 * network["out_channels"] + 8
    needed = (2 if config["amp"] else 4) * floats * config["batch_size"] * math.prod(patch)
    if needed > (free := available_bytes()):
        raise UserError(
            f"a step with {config['batch_size']} patches of {describe_sizes(patch)} needs over "
            f"{describe_bytes(needed)} of memory, but {describe_bytes(free)} is free; "
            "lower --batch-size or --patch-size"
        )
