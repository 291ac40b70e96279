"""Other processes, for tests that need one but not a new interpreter. Importing torch and MONAI takes seconds.

Each is forked from a server that has imported those two, and nothing of fastcore. So it shows nothing about imports
that come before theirs, Python's start-up options, or Python's exit. For those, use `tests.support.run`.
"""

import contextlib
import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import LOOPBACK, ROOT, environment

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["torch", "monai", "torch._dynamo"])  # any optimizer imports the last


def python(*arguments, env=None, check=True):
    """As `python *arguments`, which start with a script, with `-m` or with `-c`."""
    return _side_by_side(arguments, [env], check)[0]


def two_ranks(*arguments, env=None, check=True):
    """The same on two ranks, with the store and the variables that torchrun gives them. Returns a result for each."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared = LOOPBACK | meeting | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"} | (env or {})
    return _side_by_side(arguments, [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"], check)


def _side_by_side(arguments, variables, check):
    arguments, started, results = list(map(str, arguments)), [], []
    with contextlib.ExitStack() as stack:
        for extra in variables:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            process = SERVER.Process(target=_main, args=(arguments, environment(extra), folder))
            process.start()
            stack.callback(process.kill)
            started.append((process, folder))
        for process, folder in started:
            process.join(900)
            out, err = ((folder / name).read_text() for name in ("stdout", "stderr"))
            assert process.exitcode == 0 or (not check and process.exitcode is not None), out + err
            results.append(subprocess.CompletedProcess(arguments, process.exitcode, out, err))
    return results


def _main(arguments, variables, folder):
    gc.freeze()  # or each full collection would copy the server's memory
    multiprocessing.set_start_method(None, force=True)  # its own workers start as any program's do
    for name in ("stdout", "stderr"):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), getattr(sys, name).fileno())
    os.chdir(ROOT)
    os.environ.clear()
    os.environ.update(variables)
    if "OMP_NUM_THREADS" in variables:  # torch has read it already
        torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    match arguments:
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")
