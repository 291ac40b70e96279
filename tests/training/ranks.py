"""Runs a module's `check_` functions in two gloo processes on loopback. One launch serves them all."""

import datetime
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import torch.distributed as dist

from tests import forks


def launch(module, folder):
    """For each check, each rank's traceback, or None if it passed."""
    switches = {name: value for name, value in os.environ.items() if name.startswith(("FASTCORE_", "TRITON_"))}
    forks.two_ranks("-m", __name__, module, folder, env=switches)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def checks(namespace):
    return [name for name in namespace if name.startswith("check_")]


def main(module, folder, rank):
    namespace, results = vars(importlib.import_module(module)), {}
    for name in checks(namespace):
        # A group for each check, so that one that fails leaves the others in step.
        store = dist.FileStore(str(folder / f"{name}.store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))
        try:
            results[name] = namespace[name](rank, folder / name)
            dist.barrier()
        except BaseException:
            results[name] = traceback.format_exc()
        dist.destroy_process_group()
    (folder / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"]))
