"""Runs the `predict` command."""

from __future__ import annotations

import argparse
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from fastcore.cli.common.errors import Ending, UserError, one_line
from fastcore.cli.common.job import Job
from fastcore.cli.common.memory import explaining_failures
from fastcore.cli.common.read_ahead import read_ahead
from fastcore.cli.common.results import claimed_folder
from fastcore.cli.predict.cases import Case, find_cases, unfinished
from fastcore.cli.predict.steps import Steps
from fastcore.cli.stored_run.loading import Run, load_run
from fastcore.nn import accelerate


def predict(args: argparse.Namespace, job: Job, held: ExitStack) -> None:
    started = time.perf_counter()
    with job.sharing_errors():
        device = job.select_device(args.device)
        run = load_run(args.run, args.weights, device)
        if not args.stock:
            accelerate(run.network)
        if args.mirror and not run.plan.mirror_axes:
            warnings.warn("--mirror has no effect, since the run was trained without mirroring", stacklevel=1)
        steps = Steps(run, args.mirror, _values_to_clean(args.keep_largest, run), args.amp, args.stock)
        found = find_cases(args.images, run.channels, args.out)
        if job.is_rank_zero:
            held.enter_context(claimed_folder(args.out))
    with job.sharing_errors():
        cases = unfinished(found, run.path, args.overwrite, args.skip_existing)
    skipped = f", skipping {len(found) - len(cases)} that are finished" if len(cases) < len(found) else ""
    job.log(f"predicting {len(cases)} case(s) with {run.path} on {device}{skipped}")

    (failed,) = map(int, job.all_reduce_sum([_predict_cases(cases[job.rank :: job.world_size], steps)]))
    job.log(f"wrote {len(cases) - failed} label map(s) to {args.out} in {time.perf_counter() - started:.1f} s")
    if failed:
        raise Ending(f"error: {failed} of {len(cases)} case(s) failed; --skip-existing retries only those")


def _predict_cases(cases: Sequence[Case], steps: Steps) -> int:
    """While the network works on one case, the next is read and the last is written. Returns how many failed."""
    has_failed: list[bool] = []
    pending: list[tuple[Case, Future[None]]] = []

    @contextmanager
    def reporting(case: Case) -> Iterator[None]:
        """An error that is this case's alone ends the block, and not the command."""
        try:
            with explaining_failures(f"predicting {case.images[0]}", "free some, or crop the scan"):
                yield
        except (UserError, OSError) as error:
            has_failed.append(True)
            print(f"error: {one_line(error)}", file=sys.stderr, flush=True)

    def finish_writing() -> None:
        for case, writing in pending:
            with reporting(case):
                writing.result()
                has_failed.append(False)
                print(f"[{len(has_failed)}/{len(cases)}] {case.result.name}", flush=True)
        pending.clear()

    with closing(read_ahead(steps.read, cases)) as reads, ThreadPoolExecutor(1, "fastcore-write") as writer:
        for case, reading in reads:
            with reporting(case):
                prepared = reading.result()
                inferred = steps.infer(prepared)
                finish_writing()
                pending.append((case, writer.submit(steps.write, case, prepared.header, prepared.placement, inferred)))
                del prepared, inferred  # before the next case's are made
        finish_writing()
    return sum(has_failed)


def _values_to_clean(given: list[int] | None, run: Run) -> list[int]:
    """The label values that --keep-largest stands for."""
    known = [value for value in run.labels.values if value != run.labels.ignored]
    if unknown := [value for value in given or () if value not in known]:
        raise UserError(f"--keep-largest has the value {unknown[0]}, but the run's classes are {known}")
    return [] if given is None else given or known
