"""The `train` command."""

from __future__ import annotations

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from monai.data import set_track_meta
from monai.utils import set_determinism

from fastcore import backend
from fastcore.cli.common.errors import UserError
from fastcore.cli.common.job import Job
from fastcore.cli.common.memory import explaining_failures
from fastcore.cli.common.results import claimed_folder
from fastcore.cli.stored_run.loading import BEST, CHECKPOINT, FIGURE, METRICS
from fastcore.cli.stored_run.plan import describe_sizes
from fastcore.cli.train.cases.fitting import describe_plan
from fastcore.cli.train.cases.folder import read_folder
from fastcore.cli.train.cases.task import Options, Task
from fastcore.cli.train.cases.threads import map_cases
from fastcore.cli.train.loop import Trainer
from fastcore.cli.train.patches.cache import case_threads, choose_cache, remove_temporary_cache
from fastcore.cli.train.patches.epochs import patch_loader
from fastcore.cli.train.report import report
from fastcore.cli.train.resume import check_same_data, check_same_flags, read_resumable
from fastcore.cli.train.settings import check_step, run_config, task_options, with_defaults
from fastcore.cli.train.stopwatch import Stopwatch


def train(args: Namespace, job: Job, held: ExitStack) -> None:
    path = args.out / CHECKPOINT
    with explaining_failures("setting up", "free some, or pass --cache disk"):
        with job.sharing_errors():
            device = job.select_device(args.device)
            saved = read_resumable(path) if args.resume else None
            if saved:
                check_same_flags(saved["config"], path, args, job.world_size)
            args = with_defaults(args, saved and saved["config"])
            backends, options = _backends(device, args.stock), task_options(args, saved)
            if job.is_rank_zero:
                held.enter_context(claimed_folder(args.out))
                if not (args.overwrite or args.resume):
                    _refuse_earlier_run(args.out)
        stopwatch = Stopwatch(device)
        set_track_meta(False)
        task = _task(args, options, job)
        with job.sharing_errors():
            if saved:
                check_same_data(saved, path, task)
            config = run_config(args, task, job, saved and saved["config"])
            check_step(config, device)
        _check_ranks_agree(job, config, len(saved["progress"]["losses"]) if saved else 0)
        _announce(job, task, config, device, backends)

        set_determinism(config["seed"])
        with job.sharing_errors():
            cache = choose_cache(args, task, job)
            advice = f"pass {'' if cache else '--cache disk, or '}a larger --spacing"
            with explaining_failures("preparing the cases", advice):
                loader = patch_loader(task, config, cache, job)
                if cache is None:
                    indices, read = range(len(task.held_out)), task.held_out.__getitem__
                    task = replace(task, held_out=map_cases(read, indices, "reading", case_threads(task), job))
        trainer = Trainer(job, task, config, loader, stopwatch, args.out)
        if saved:
            with job.sharing_errors():
                trainer.restore(saved)
            job.log(f"resuming after step {len(trainer.losses)} of {trainer.steps}")
        stopwatch.lap("setup")
        with explaining_failures("training", "lower --batch-size, --patch-size or --model-size"):
            preview = trainer.run()
        with job.sharing_errors():
            if job.is_rank_zero and preview:
                report(trainer, backends, preview)
            if job.local_rank == 0 and args.cache_dir is None:
                remove_temporary_cache(args.out)


def _refuse_earlier_run(folder: Path) -> None:
    if found := [name for name in (CHECKPOINT, BEST, METRICS, FIGURE) if (folder / name).exists()]:
        ways = "--resume to carry on, or --overwrite" if CHECKPOINT in found else "--overwrite"
        raise UserError(f"{folder} already holds {', '.join(found)}; choose another --out, or pass {ways}")


def _backends(device: torch.device, stock: bool) -> str:
    # A forced backend that cannot run stops here, before any work.
    choices = backend.explain(device)  # which also lists ops that have no GPU kernel
    used = {choices[op].backend for op in ("adam", "dice", "dice_metric", "gather")}
    return "stock" if stock else "+".join(sorted(used))


def _task(args: Namespace, options: Options, job: Job) -> Task:
    if args.data is not None:
        return read_folder(args.data, job, options)
    from fastcore.cli.train.cases.demo import read_demo

    return read_demo(args.out, job, options)


def _check_ranks_agree(job: Job, config: dict[str, Any], step: int) -> None:
    """Each machine has its own command line and maybe its own checkpoint. Ranks that differ in those would hang."""
    each = job.all_gather(config | {"the checkpoint's step": step})
    with job.sharing_errors():
        for key, value in each[job.rank].items():
            if value != each[0].get(key):
                raise UserError(f"{key} is {value} on rank {job.rank}, but {each[0].get(key)} on rank 0")


def _announce(job: Job, task: Task, config: dict[str, Any], device: torch.device, backends: str) -> None:
    cases = f"{len(task.all_training)} to train on, {len(task.all_held_out)} held out ({task.split})"
    where = f"{device}" if job.world_size == 1 else f"{job.world_size} ranks of {device.type}"
    network = f"{config['model_size']} {config['model']} with a {config['activation']}"
    job.log(f"{task.name}: {cases}. {task.credit}".rstrip())
    job.log(f"plan: {describe_plan(task.plan)}, patches of {describe_sizes(config['patch_size'])}")
    job.log(f"{config['epochs']} epochs of a {network}, augment {config['augment']}, on {where}, backend {backends}")
