"""The training loop, with its checkpoints."""

from __future__ import annotations

import itertools
import math
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from fastcore.cli.common.errors import Ending, UserError
from fastcore.cli.common.job import Job
from fastcore.cli.stored_run.loading import BEST, CHECKPOINT, FIGURE, FORMAT_VERSION, METRICS
from fastcore.cli.stored_run.networks import build_network
from fastcore.cli.train.cases.task import Task
from fastcore.cli.train.parts import Parts
from fastcore.cli.train.resume import PROGRESS_VERSION, data_fingerprint
from fastcore.cli.train.stopwatch import Stopwatch
from fastcore.cli.train.validation import Preview, mean_dice, validate
from fastcore.nn import accelerate
from fastcore.training import create_checkpoint, load_checkpoint, write_checkpoint

CHECKPOINT_SECONDS = 60.0  # between checkpoints within an epoch, which limits the work that a kill loses
UNREAD_LOSSES = 16  # on a GPU, the most steps between readings of the loss, each of which waits for it
IGNORED_LOGIT = -100.0  # given to ignored voxels: with a target of 0, it adds nothing to Dice or cross-entropy


class Trainer:
    """Trains and validates a model. It writes a checkpoint after each epoch, each minute, and on a signal to stop."""

    def __init__(
        self, job: Job, task: Task, config: dict[str, Any], loader: Any, stopwatch: Stopwatch, folder: Path
    ) -> None:
        self.job, self.task, self.config, self.loader, self.stopwatch = job, task, config, loader, stopwatch
        self.folder, self.device, self.steps = folder, stopwatch.device, config["epochs"] * len(loader)
        self.model = model = build_network(config).to(self.device)
        if not config["stock"]:
            accelerate(model)
        self.parts = Parts(model, config, task.labels, self.steps)
        self._outdated = [METRICS, FIGURE, BEST]  # an earlier run's files, which stay until the first checkpoint
        self.losses: list[float] = []  # each step's, averaged over the ranks
        self.validations: list[dict[str, Any]] = []  # each one's epoch, step, mean_dice, and dice per region
        self._earlier_end = 0  # the last step of a resumed run, before --epochs was raised
        gpu = self.device.type == "cuda"
        # bfloat16 has float32's range, so only float16 needs its loss scaled.
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=config["amp"] and gpu)
        self._precision = torch.float16 if gpu else torch.bfloat16
        self._masks, self._data = task.labels.masks(self.device), data_fingerprint(task)
        self._network = self._wrap_in_ddp() if job.world_size > 1 else model

    @property
    def best(self) -> dict[str, Any]:
        """The validation with the highest score. Of equals, the latest."""
        return max(reversed(self.validations), key=lambda each: each["mean_dice"] or 0)

    def _wrap_in_ddp(self) -> nn.Module:
        replica = nn.parallel.DistributedDataParallel(self.model, [self.device] if self.device.type == "cuda" else None)
        # DDP rebuilds its gradient buckets after its first step, which changes rounding on three ranks or more. A
        # dummy step triggers that now. Otherwise a resumed run would differ from an uninterrupted one.
        shape = (1, self.config["network"]["in_channels"], *self.config["patch_size"])
        replica.eval()(torch.zeros(shape, device=self.device)).sum().backward()
        replica.zero_grad()
        return replica.train()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        parts = self.parts
        self._earlier_end = parts.scheduler.T_max = checkpoint["config"]["epochs"] * len(self.loader)
        try:
            load_checkpoint(checkpoint, self.model, parts.optimizer, parts.scheduler, self._scaler, loader=self.loader)
        except ValueError as error:
            raise UserError(f"cannot resume from {self.folder / CHECKPOINT}: {error}") from None
        self._outdated.remove(BEST)
        self.losses = checkpoint["progress"]["losses"].tolist()
        self.validations = checkpoint["progress"]["validations"]
        self.stopwatch.seconds.update(checkpoint["progress"]["seconds"])
        if self.steps > self._earlier_end:  # go on at the rate that the longer schedule has at this step
            parts.scheduler.T_max = self.steps
            if self.config["stock"]:  # torch's derives each rate from the one before
                factor = (1 + math.cos(math.pi * parts.scheduler.last_epoch / self.steps)) / 2
                parts.optimizer.param_groups[0]["lr"] = factor * self.config["lr"]

    def run(self) -> Preview | None:
        """Train to the last step. Returns what the last validation shows of this rank's first held-out case."""
        job, epochs, per_epoch = self.job, self.config["epochs"], len(self.loader)
        bar = tqdm(None, "training", self.steps, initial=len(self.losses), unit="step", disable=not job.shows_progress)
        with bar, job.deferring_signals():
            while len(self.losses) < self.steps:
                # A run that stopped just after an epoch resumes with that epoch's validation.
                done = len(self.losses)
                if done and (done % (per_epoch * self.config["val_every"]) == 0 or done == self._earlier_end):
                    self._validate(bar)
                epoch = done // per_epoch + 1
                self._epoch(epoch, bar)
                if bar.disable:
                    job.log(f"epoch {epoch}/{epochs}: loss {np.mean(self.losses[-per_epoch:]):.4f}")
                self._save()
            return self._validate(bar)

    def _validate(self, bar: tqdm) -> Preview | None:
        """Score the weights of the last checkpoint, and keep them as best.pt if none were better."""
        job, config, step = self.job, self.config, len(self.losses)
        # DDP copies rank 0's batch norm statistics only before a step, and it is rank 0's that are saved.
        for buffer in self.model.buffers() if job.world_size > 1 else ():
            torch.distributed.broadcast(buffer, 0)
        arguments = (config["patch_size"], self.parts.metric, config["activation"] == "softmax", config["stock"])
        scores, preview = validate(job, self.task, self.model, *arguments)
        self.model.train()
        self.stopwatch.lap("validation")
        self._stop_if_asked()
        result = {"epoch": step // len(self.loader), "step": step, "mean_dice": mean_dice(scores), "dice": scores}
        self.validations = [each for each in self.validations if each["step"] < step] + [result]
        if job.is_rank_zero and step < self.steps and result["mean_dice"] is not None:
            bar.write(f"after epoch {result['epoch']}: held-out mean Dice {result['mean_dice']:.3f}")
        if self.best is result:
            self._write(BEST, {"model": self.model.state_dict(), **result})
        self.stopwatch.lap("other")
        return preview

    def _epoch(self, epoch: int, bar: tqdm) -> None:
        job, due = self.job, time.monotonic() + CHECKPOINT_SECONDS
        unread: list[torch.Tensor] = []
        most_unread = UNREAD_LOSSES if self.device.type == "cuda" else 1
        with closing(iter(self.loader)) as batches:
            for batch in batches:
                unread.append(self._step(batch))
                (saving,) = job.all_reduce_sum([job.stop_signal or time.monotonic() >= due])
                is_last = (len(self.losses) + len(unread)) % len(self.loader) == 0
                if saving or is_last or len(unread) == most_unread:
                    self._record(unread)
                    unread.clear()
                    bar.set_postfix(epoch=epoch, loss=f"{self.losses[-1]:.3f}", refresh=False)
                bar.update()
                if saving and not is_last:  # the last step is saved with its epoch
                    self._save()
                    due = time.monotonic() + CHECKPOINT_SECONDS
                self.stopwatch.lap("other")

    def _record(self, losses: list[torch.Tensor]) -> None:
        for loss in self.job.all_reduce_sum([each / self.job.world_size for each in torch.stack(losses).tolist()]):
            if not math.isfinite(loss):
                raise Ending(f"error: the loss became {loss} at step {len(self.losses) + 1}; try a lower --lr")
            self.losses.append(loss)

    def _step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        parts, scaler, lap = self.parts, self._scaler, self.stopwatch.lap
        images = batch["image"].to(self.device, non_blocking=True)
        target, ignored = self._target(batch["label"].to(self.device, non_blocking=True))
        lap("data")
        with torch.autocast(self.device.type, self._precision, enabled=self.config["amp"]):
            logits = self._network(images)
        lap("model")
        # The graph is cut at the logits, so that the loss's backward pass is timed apart from the model's.
        cut = logits.detach().requires_grad_()
        loss = parts.loss(cut if ignored is None else self._as_background(cut, ignored), target)
        scaler.scale(loss).backward()
        lap("loss")
        logits.backward(cut.grad)
        lap("model")
        # No schedule counts a step that the scaler skips. torch's must be told, and reading the scale waits for a GPU.
        scale = scaler.get_scale() if self.config["stock"] else None
        scaler.step(parts.optimizer)
        scaler.update()
        if scale is None or scaler.get_scale() >= scale:
            parts.scheduler.step()
        parts.optimizer.zero_grad()
        lap("optimizer")
        return loss.detach()

    def _target(self, label: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """What the loss compares the logits with, and the mask of any ignored voxels, where that is the background."""
        labels = self.task.labels
        if self.config["activation"] == "sigmoid":
            return self._masks(label)
        if labels.ignored is None:
            return label, None
        ignored = label == len(labels.values)
        return label.masked_fill(ignored, 0), ignored

    def _as_background(self, logits: torch.Tensor, ignored: torch.Tensor) -> torch.Tensor:
        """The logits, made certain of the background in the ignored voxels."""
        certain = logits.new_full((logits.shape[1], *[1] * (logits.dim() - 2)), IGNORED_LOGIT)
        if self.config["activation"] == "softmax":
            certain[0] = 0
        return torch.where(ignored, certain, logits)

    def _save(self) -> None:
        """Write a checkpoint, and then end the run if any rank was asked to stop."""
        job, parts, done = self.job, self.parts, len(self.losses)
        epoch, scaler = done // len(self.loader), self._scaler if self._scaler.is_enabled() else None
        # The loss comes before the update, so it cannot show that the last update made the weights non-finite.
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        if job.all_reduce_sum([not torch.stack([tensor.isfinite().all() for tensor in tensors]).all()])[0]:
            raise Ending(f"error: the weights are not finite after step {done}; try a lower --lr")
        states = create_checkpoint(self.model, parts.optimizer, epoch, parts.scheduler, scaler, loader=self.loader)
        progress = {
            "version": PROGRESS_VERSION,
            "losses": torch.tensor(self.losses, dtype=torch.float64),
            "seconds": dict(self.stopwatch.seconds),
            "validations": self.validations,
            "data": self._data,
        }
        self._write(CHECKPOINT, states | {"progress": progress})
        self.stopwatch.lap("other")
        self._stop_if_asked()

    def _write(self, name: str, contents: dict[str, Any]) -> None:
        """Every rank calls this, and rank 0 writes."""
        with self.job.sharing_errors():
            path = self.folder / name
            try:
                write_checkpoint({"format_version": FORMAT_VERSION, "config": self.config, **contents}, path)
            except OSError as error:
                raise UserError(f"cannot write {path}: {error.strerror}") from None
            while self.job.is_rank_zero and self._outdated:
                (self.folder / self._outdated.pop()).unlink(missing_ok=True)

    def _stop_if_asked(self) -> None:
        if number := max(self.job.all_gather(int(self.job.stop_signal))):
            advice = "to carry on, repeat the command with --resume"
            raise Ending(f"interrupted after step {len(self.losses)} of {self.steps}; {advice}", 128 + number)
