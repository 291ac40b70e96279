"""Parses the command line, runs the command, and reports errors."""

from __future__ import annotations

import argparse
import importlib.util
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fastcore.cli._errors import Ending, UserError, one_line

if TYPE_CHECKING:
    from fastcore.cli._job import Job


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, as ``python -m fastcore`` does.

    Args:
        argv: the arguments, such as ``["train", "DATA", "--out", "runs/first"]``. By default, ``sys.argv[1:]``.

    Returns:
        The exit status: 0 for success, 1 for an error, or 128 plus the number of the signal that stopped it.
    """
    try:
        return _run(_parser().parse_args(argv))
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def _run(args: argparse.Namespace) -> int:
    # Imported late, so that --help does not wait for torch.
    from fastcore.cli._job import EXPECTED_ERRORS, Job

    job, status = Job(), 0
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _command(args, job)
    except Ending as ending:
        if job.local_rank == 0:
            print(ending, file=sys.stderr, flush=True)
        status = ending.status
    except Exception as error:
        if job.world_size == 1 and not isinstance(error, EXPECTED_ERRORS):
            raise
        # The others may be waiting for this rank. Its exit breaks their connections, and has torchrun end them.
        where = f" on rank {job.rank}: {type(error).__name__}" if job.world_size > 1 else ""
        print(f"error{where}: {one_line(error)}", file=sys.stderr, flush=True)
        return 1
    job.destroy_process_group()
    return status


def _command(args: argparse.Namespace, job: Job) -> None:
    if args.command == "info":
        from fastcore.cli._info import info

        info()
        return
    job.init_process_group(args.device)
    with job.sharing_errors():
        _require("train", "nibabel", "tqdm", "matplotlib")
        if args.data is None:
            _require("demo", "nilearn")
    from fastcore.cli._train import train

    train(args, job)


def _show_warning(message: object, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _require(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise UserError(f'this needs {", ".join(missing)}; in fastcore\'s folder, run: pip install ".[{extra}]"')


def _number(kind: Callable[[str], float], expected: str, valid: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


def _parser() -> argparse.ArgumentParser:
    count = _number(int, "a positive whole number", lambda n: n > 0)
    rate = _number(float, "a positive number", lambda x: 0 < x < math.inf)
    seed = _number(int, "a whole number from 0 to 2^32 - 1", lambda n: 0 <= n < 2**32)

    parser = argparse.ArgumentParser(prog="python -m fastcore", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, the instruction set, threads and each op's backend")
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
    add("--lr", type=rate, default=0.01, help="the initial learning rate (default: %(default)s)")
    add("--patch-size", type=count, nargs="+", metavar="N", help="one size, or one per axis (default: from the data)")
    add("--seed", type=seed, default=0, help="for the weights, the order and the augmentation (default: %(default)s)")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--amp", action="store_true", help="run the model in float16 on a GPU, or bfloat16 on a CPU")
    add("--stock", action="store_true", help="run the same job on MONAI's and torch's own parts, for comparison")
    return parser
