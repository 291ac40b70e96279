"""Parses the command line, runs the command, and reports errors."""

from __future__ import annotations

import argparse
import importlib.util
import io
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from fastcore.cli.common.errors import Ending, UserError, one_line
from fastcore.cli.evaluate.flags import add_evaluate_command
from fastcore.cli.predict.flags import add_predict_command
from fastcore.cli.run import add_run_command, run_script
from fastcore.cli.train.flags import add_train_command

if TYPE_CHECKING:
    from fastcore.cli.common.job import Job

_TRAIN_EXTRA = ("nibabel", "SimpleITK", "tifffile", "imagecodecs", "PIL", "tqdm", "matplotlib", "psutil", "filelock")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, as ``python -m fastcore`` does.

    Args:
        argv: the arguments, such as ``["train", "DATA", "--out", "runs/first"]``. By default, ``sys.argv[1:]``.

    Returns:
        The exit status: 0 for success, 1 for an error, or 128 plus the number of the signal that stopped it.
    """
    argv = sys.argv[1:] if argv is None else list(argv)
    if argv[:1] == ["run"]:
        return run_script(argv[1:])
    try:
        return _run(_parser().parse_args(argv))
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def _run(args: argparse.Namespace) -> int:
    # Imported late, so that --help does not wait for torch.
    from fastcore.cli.common.job import EXPECTED_ERRORS, Job

    job, status = Job(), 0
    try:
        with warnings.catch_warnings(), ExitStack() as held:
            warnings.showwarning = _show_warning
            # Few scanners keep to the letter of the standard, and the readers check what matters.
            warnings.filterwarnings("ignore", module=r"pydicom\.")
            warnings.filterwarnings("ignore", "The DICOM readers are highly experimental")
            if isinstance(sys.stdout, io.TextIOWrapper):  # a data set's name may not fit the console's encoding
                held.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)
                sys.stdout.reconfigure(errors="backslashreplace")
            _command(args, job, held)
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


def _command(args: argparse.Namespace, job: Job, held: ExitStack) -> None:
    """What a command puts on `held`, such as the lock on its folder, lasts until it ends."""
    if args.command == "info":
        from fastcore.cli.info import info

        return info()
    from fastcore.cli.common.global_state import restore_on_exit

    restore_on_exit(held)
    if args.command != "evaluate":
        job.init_process_group(args.device)
    with job.sharing_errors():
        _require("train", *_TRAIN_EXTRA)
        if args.command == "train" and args.data is None:
            _require("demo", "nilearn")
    command = importlib.import_module(f"fastcore.cli.{args.command}.command")
    getattr(command, args.command)(args, job, held)


def _show_warning(message: object, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _require(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise UserError(f'this needs {", ".join(missing)}; in fastcore\'s folder, run: pip install ".[{extra}]"')


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fastcore", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, the instruction set, threads and each op's backend")
    add_train_command(commands)
    add_predict_command(commands)
    add_evaluate_command(commands)
    add_run_command(commands)
    return parser
