"""Runs the train command several times on each of two ranks."""

import contextlib
import io
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from fastcore.cli import main
from fastcore.cli.common.errors import UserError
from fastcore.cli.train import loop as _loop
from fastcore.cli.train.cases import reading as _files


def run(plan, store, rank):
    """The exit status, the output, the cases read and each batch's images."""
    read, batches, out, err = [], [], io.StringIO(), io.StringIO()
    real_step, real_read, real_init = _loop.Trainer._step, _files.read_case, dist.init_process_group

    def step(self, batch):
        batches.append(batch["image"].flatten().tolist())
        if rank == 1 and len(self.losses) + 1 == plan.get("signal"):
            signal.raise_signal(signal.SIGTERM)
        if rank == 1 and len(self.losses) + 1 == plan.get("crash"):
            raise MemoryError("no room")
        return real_step(self, batch)

    def init(backend):  # the job's store would still hold the addresses of the run before
        real_init(backend, f"file://{store}", rank=rank, world_size=int(os.environ["WORLD_SIZE"]))

    with contextlib.ExitStack() as patches:
        for patch in (
            mock.patch.object(_loop.Trainer, "_step", step),
            mock.patch.object(_files, "read_case", lambda name, *rest: read.append(name) or real_read(name, *rest)),
            mock.patch.object(dist, "init_process_group", init),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            patches.enter_context(patch)
        if plan.get("full") and rank == 0:
            patches.enter_context(mock.patch.object(_loop, "write_checkpoint", side_effect=UserError("disk full")))
        status = main(plan["arguments"] + (plan.get("on rank 1", []) if rank == 1 else []))
    return {"status": status, "out": out.getvalue(), "err": err.getvalue(), "read": sorted(read), "batches": batches}


if __name__ == "__main__":
    folder, rank, results = Path(sys.argv[1]), int(os.environ["RANK"]), {}
    for number, (name, plan) in enumerate(json.loads((folder / "plans.json").read_text()).items()):
        results[name] = run(plan, folder / f"store{number}", rank)
        (folder / f"{rank}.json").write_text(json.dumps(results))
