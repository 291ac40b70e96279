"""The `train` command."""

from __future__ import annotations

from argparse import Namespace
from contextlib import closing
from typing import Any

import numpy as np
from monai.data import set_track_meta
from monai.networks.nets import UNet
from monai.utils import set_determinism

from fastcore import backend
from fastcore.cli._errors import UserError
from fastcore.cli._folder import read_folder
from fastcore.cli._info import version
from fastcore.cli._job import Job
from fastcore.cli._loop import Stopwatch, Trainer
from fastcore.cli._outputs import Outputs
from fastcore.cli._parts import fastcore_parts, stock_parts
from fastcore.cli._patches import STRIDE, patch_size, plan_patches
from fastcore.cli._plot import plot
from fastcore.cli._resume import check_same_run, read_resumable
from fastcore.cli._task import Task
from fastcore.cli._validation import validate

PHASES = ("setup", "data", "model", "loss", "optimizer", "other", "validation")


def train(args: Namespace, job: Job) -> None:
    with closing(Outputs(args.out)) as outputs:
        with job.sharing_errors():
            device = job.select_device(args.device)
            # A forced backend that cannot run stops here, before any work.
            choices = backend.explain(device)  # which also lists ops that have no GPU kernel
            used = (
                {"stock"} if args.stock else {choices[op].backend for op in ("adam", "dice", "dice_metric", "gather")}
            )
            saved = read_resumable(outputs.checkpoint_path) if args.resume else None
            if job.is_rank_zero:
                outputs.prepare(replace=args.overwrite or args.resume)
        stopwatch, backends = Stopwatch(device), "+".join(sorted(used))
        task = _task(args, job)
        with job.sharing_errors():
            config = _config(args, task, job)
            if args.amp and device.type == "cpu":
                _check_bfloat16(config["patch_size"])
            if saved:
                check_same_run(saved, outputs.checkpoint_path, config, task)
        _check_ranks_agree(job, config, len(saved["progress"]["losses"]) if saved else 0)
        patch, epochs = config["patch_size"], config["epochs"]
        where = f"{device}" if job.world_size == 1 else f"{job.world_size} ranks of {device.type}"
        job.log(f"{task.name}: {len(task.all_training)} to train on, {len(task.all_held_out)} held out. {task.credit}")
        job.log(f"{epochs} epochs of {'x'.join(map(str, patch))} patches on {where}, backend {backends}")

        set_track_meta(False)
        set_determinism(args.seed)
        patches = plan_patches(task, patch, args.batch_size, args.seed, job)
        model = UNet(**config["network"]).to(device)
        parts = (stock_parts if args.stock else fastcore_parts)(patches, model, args.lr, epochs)
        trainer = Trainer(job, task, config, model, parts, stopwatch)
        if saved:
            with job.sharing_errors():
                trainer.restore(saved, outputs)
            job.log(f"resuming after step {len(trainer.losses)} of {epochs * len(parts.loader)}")
        stopwatch.lap("setup")
        trainer.run(outputs)
        scores, preview = validate(job, task, model, patch, parts.metric)
        stopwatch.lap("validation")
        with job.sharing_errors():
            if job.is_rank_zero:
                _report(outputs, task, trainer, backends, scores, preview)


def _task(args: Namespace, job: Job) -> Task:
    if args.data is not None:
        return read_folder(args.data, job)
    from fastcore.cli._demo import read_demo

    with job.sharing_errors():
        task = read_demo()
    return task


def _config(args: Namespace, task: Task, job: Job) -> dict[str, Any]:
    patch, regions = patch_size(task, args.patch_size), task.labels.regions
    network = {
        "spatial_dims": len(patch),
        "in_channels": task.all_training[0].shape[0],
        "out_channels": len(regions),
        "channels": (16, 32, 64),
        "strides": (2, 2),
        "num_res_units": 1,
        "norm": "batch",
    }
    classes = {values[0] if len(values) == 1 else "+".join(map(str, values)): name for values, name in regions.items()}
    config = {"network": network, "classes": classes, "patch_size": patch, "epochs": args.epochs or task.epochs}
    flags = {name: getattr(args, name) for name in ("batch_size", "lr", "seed", "amp", "stock")}
    return config | flags | {"ranks": job.world_size}


def _check_bfloat16(patch: tuple[int, ...]) -> None:
    # Seen with torch 2.13 and AVX512-BF16: at a depth of 2, conv3d's weight gradient reads uninitialised memory.
    if len(patch) == 3 and patch[0] == 2 * STRIDE:
        raise UserError(
            f"with --amp on a CPU, torch gets gradients wrong for 3D patches whose first size is {patch[0]}; "
            f"pass --patch-size {3 * STRIDE} {patch[1]} {patch[2]}, or drop --amp"
        )


def _check_ranks_agree(job: Job, config: dict[str, Any], step: int) -> None:
    """Each machine has its own command line and maybe its own checkpoint. Ranks that differ in those would hang."""
    each = job.all_gather(config | {"the checkpoint's step": step})
    with job.sharing_errors():
        for key, value in each[job.rank].items():
            if value != each[0][key]:
                raise UserError(f"{key} is {value} on rank {job.rank}, but {each[0][key]} on rank 0")


def _report(
    outputs: Outputs, task: Task, trainer: Trainer, backends: str, scores: list[float | None], preview: list[np.ndarray]
) -> None:
    present = [score for score in scores if score is not None]
    mean_dice = float(np.mean(present)) if present else None
    seconds = {phase: round(trainer.stopwatch.seconds[phase], 4) for phase in PHASES}
    outside, steps = sum(seconds[phase] for phase in ("data", "loss", "optimizer")), len(trainer.losses)
    spans = {"whole": outside + seconds["model"], "outside_model": outside}
    per_step = {name: round(1000 * span / steps, 4) for name, span in spans.items()}
    dice = [
        {"label": values[0] if len(values) == 1 else list(values), "name": name, "dice": score}
        for (values, name), score in zip(task.labels.regions.items(), scores, strict=True)
    ]
    outputs.metrics(
        {
            "mean_dice": mean_dice,
            "dice": dice,
            "backend": backends,
            "device": str(trainer.device),
            "seconds": seconds,
            "steps": steps,
            "step_ms": per_step,
            "data": {"name": task.name, "credit": task.credit, "held_out": [case.name for case in task.all_held_out]},
            "config": trainer.config,
            "versions": {name: version(name) for name in ("fastcore-train", "torch", "monai")},
            "epoch_losses": np.reshape(trainer.losses, (trainer.config["epochs"], -1)).mean(1).tolist(),
        }
    )
    score = "undefined (no held-out case has a label)" if mean_dice is None else f"{mean_dice:.3f}"
    outputs.figure(plot(task, trainer.losses, preview[0], preview[1], f"{task.name}: held-out mean Dice {score}"))
    print(f"held-out mean Dice {score}, backend {backends}")
    print("seconds in", ", ".join(f"{phase} {seconds[phase]:.2f}" for phase in PHASES))
    print(f"a step takes {per_step['whole']:.2f} ms, of which {per_step['outside_model']:.2f} ms is outside the model")
    print(f"results are in {outputs.folder}")
