"""Runs every test and benchmark that needs a GPU. It installs nothing, and ends within eight minutes."""

from __future__ import annotations

import argparse
import collections
import contextlib
import importlib.util
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tools import cuda_standin

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 465  # of the 480; the rest is for stopping a stage that overruns
GRACE = 8  # seconds for an interrupted pytest to print what failed
WORKERS = 12  # at most. Compiling kernels is most of the work, and each process takes GPU memory of its own.

# The most informative come first. Each may take this part of the time, and any that those before it left over.
STAGES = {"ops": 3, "training": 3, "benchmarks": 6, "memory": 2, "contract": 5}
MEMORY_FILES = ["tests/gpu/test_budget.py", "tests/gpu/test_large.py"]  # they measure the GPU's memory, or fill it
OPS_FILE = "tests/gpu/test_ops.py"

NEEDED = ("triton", "cupy", "monai", "nibabel", "safetensors", "xxhash", "isal", "cc3d", "pytest")
# Skip reasons of tests that do not apply to this machine, or to this MONAI. Any other skip is a failure.
NOT_APPLICABLE = (
    "looking would sync",
    "torch asserts on the device",
    "this reads the CPU allocator's",
    "torch's optimizer does not",
    "this MONAI ",
)
NOT_APPLICABLE_HERE = ("needs two GPUs", "needs the stand-in's counters")

_PROBE = """import torch
assert torch.cuda.is_available(), f"torch {torch.__version__} finds no CUDA device"
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")"""


class Verdict(NamedTuple):
    passed: bool
    summary: str


def environment(processes: int) -> dict[str, str]:
    """The tests' environment: it drops Triton's interpreter, a forced backend and pytest options."""
    dropped = ("TRITON_INTERPRET", "FASTCORE_BACKEND", "PYTEST_ADDOPTS")
    inherited = {key: value for key, value in os.environ.items() if key not in dropped}
    return inherited | {"PYTHONUNBUFFERED": "1"} | ({"OMP_NUM_THREADS": "1"} if processes > 1 else {})


def run(
    commands: Sequence[Sequence[str]], logs: Sequence[Path], deadline: float, variables: dict[str, str] | None = None
) -> list[int | None]:
    """Run Pythons side by side. Each gives its exit status, or None at the deadline. No child of theirs is left."""
    if time.monotonic() >= deadline:
        return [None] * len(commands)
    processes: list[subprocess.Popen[bytes]] = []
    try:
        for arguments, log in zip(commands, logs, strict=True):
            with log.open("w") as file:
                command, env = [sys.executable, *arguments], environment(len(commands)) | (variables or {})
                processes.append(
                    subprocess.Popen(command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True)
                )
        statuses = _wait(processes, deadline)
        for process in processes:
            process.send_signal(signal.SIGINT)  # which does nothing to one that has ended
        _wait(processes, time.monotonic() + GRACE)
        return statuses
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        _wait(processes, time.monotonic() + 1)  # a process that is stuck in the driver may not die


def _wait(processes: Sequence[subprocess.Popen[bytes]], deadline: float) -> list[int | None]:
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(None if deadline == math.inf else deadline - time.monotonic())
    return [process.poll() for process in processes]


def run_tests(
    shares: Sequence[Sequence[str]], folder: Path, deadline: float, variables: dict[str, str] | None = None
) -> Verdict:
    """Run one pytest for each list of arguments. It passes if some tests ran, and all that apply passed."""
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in [*folder.glob("process-*.log"), *folder.glob("process-*.jsonl")]:
        earlier.unlink()
    logs = [folder / f"process-{index}.log" for index in range(len(shares))]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "tools.gpu_check_plugin", "--continue-on-collection-errors"]
    commands = [
        [*pytest, f"--outcomes={log.with_suffix('.jsonl')}", *share] for share, log in zip(shares, logs, strict=True)
    ]
    statuses = run(commands, logs, deadline, variables)
    files = sorted(folder.glob("process-*.jsonl"))
    lines = [line for path in files for line in path.read_text(encoding="utf-8").split("\n")[:-1]]
    return verdict(list({entry["test"]: entry for entry in map(json.loads, lines)}.values()), statuses)


def verdict(tests: list[dict[str, str]], statuses: list[int | None]) -> Verdict:
    excused = NOT_APPLICABLE + (() if cuda_standin.active() else NOT_APPLICABLE_HERE)
    counts = collections.Counter(test["outcome"] for test in tests)
    refused = [
        test["detail"] for test in tests if test["outcome"] == "skipped" and not test["detail"].startswith(excused)
    ]
    unfinished = counts["running"] + counts["waiting"]
    errors = sorted({status for status in statuses if status not in (None, 0, 5)})  # 5: a share without a test
    summary = f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped'] - len(refused)} not applicable"
    if refused:
        summary += f", {len(refused)} skipped ({'; '.join(sorted(set(refused)))})"
    if unfinished:
        summary += f", {unfinished} not run to the end"
    if None in statuses:
        summary += "; out of time, so run this stage by itself"
    elif errors and not counts["failed"]:
        summary += f"; pytest's exit status was {errors[0]}"
    summary += "".join(f"\n    {t['outcome']}: {t['test']}" for t in tests if t["outcome"] in ("failed", "running"))
    is_clean = not (counts["failed"] or refused or unfinished or errors or None in statuses)
    return Verdict(is_clean and counts["passed"] > 0, summary)


def stage_files(stage: str) -> list[str]:
    """The files that may hold the stage's tests. Collecting the others would need more packages."""

    def matching(pattern: str, text: str = "") -> list[str]:
        paths = (path for path in sorted(ROOT.glob(pattern)) if re.search(text, path.read_text(encoding="utf-8")))
        return [path.relative_to(ROOT).as_posix() for path in paths]

    if stage == "benchmarks":
        on_cpu = matching("benchmarks/test_*.py", r'DEVICES = \["cpu"\]')
        return [file for file in matching("benchmarks/test_*.py") if file not in on_cpu]
    if stage == "contract":
        found = matching("tests/**/test_*.py", r"def \w+\([^)]*\bbackend\b|needs a GPU")
        return [file for file in found if not file.startswith("tests/gpu/")]
    rest = [
        file
        for file in matching("tests/gpu/test_*.py", r"def \w+\([^)]*gpu(_or_cpu)?[,)]")
        if file not in (OPS_FILE, *MEMORY_FILES)
    ]
    return {"ops": [OPS_FILE], "memory": MEMORY_FILES, "training": rest}[stage]


def run_stage(stage: str, out: Path, deadline: float, workers: int, selection: Sequence[str] = ()) -> Verdict:
    needed = "pytest_benchmark" if stage == "benchmarks" else "hypothesis"
    if not importlib.util.find_spec(needed):
        return Verdict(False, f"{sys.executable} lacks {needed}")
    files = stage_files(stage)
    if stage != "benchmarks":
        count = 1 if stage == "memory" else workers
        shares = [[*files, "-m", "gpu", f"--share={index}/{count}", *selection] for index in range(count)]
        return run_tests(shares, out / stage, deadline)
    options, forced = ["--device", "cuda", "--headlines", "--benchmark-quiet", *selection], {"FASTCORE_BACKEND": "cuda"}
    (results := out / "benchmarks.json").unlink(missing_ok=True)
    if cuda_standin.active():
        options += ["--once", "--tiny"]
    else:
        # Triton and Inductor keep what they compile. So the files first run side by side, and their times are dropped.
        shares = [[*files[index::workers], *options, "--once"] for index in range(min(workers, len(files)))]
        run_tests(shares, out / "benchmarks-compiling", (time.monotonic() + deadline) / 2, forced)
        options += ["--results", str(results)]
    return run_tests([[*files, *options]], out / stage, deadline, forced)


def extension(log: Path, deadline: float) -> str | None:
    """Build it in place if it is missing. If that fails, say why."""
    load = ["-c", "import torch, fastcore._C"]
    if run([load], [log], deadline) == [0]:
        return None
    with tempfile.TemporaryDirectory() as folder:
        build = ["setup.py", "build_ext", "--inplace", f"--build-temp={folder}/temp", f"--build-lib={folder}/lib"]
        (status,) = run([build], [log], deadline)
    if status == 0 and run([load], [log], deadline) == [0]:
        return None
    return "out of time" if status is None else _last_line(log)


def _last_line(log: Path) -> str:
    return log.read_text().strip().rpartition("\n")[2].removeprefix("AssertionError: ")


def parse_arguments(name: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="stage", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "runs" / name, help=f"for the results (default: runs/{name})"
    )
    limit = math.inf if cuda_standin.active() else SECONDS
    parser.add_argument("--seconds", type=float, default=limit, help="the time limit (default: %(default)s)")
    cores = min(len(os.sched_getaffinity(0)), WORKERS)
    parser.add_argument("--workers", type=int, default=cores, help="processes at a time (default: %(default)s)")
    parser.add_argument("-k", metavar="EXPRESSION", help="only the tests that match, as in pytest")
    given = parser.parse_intermixed_args()
    if unknown := set(given.stages) - set(STAGES):
        parser.error(f"the stages are {', '.join(STAGES)}; got {', '.join(sorted(unknown))}")
    if not (given.workers > 0 and given.seconds > 0):
        parser.error(f"--workers and --seconds must be positive; got {given.workers} and {given.seconds}")
    try:
        given.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written: {error}")
    return given


def main() -> None:
    name = "gpu-rehearse" if cuda_standin.active() else "gpu-check"
    given = parse_arguments(name)
    out, stages, deadline = given.out.resolve(), given.stages or list(STAGES), time.monotonic() + given.seconds
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(f"{name} was stopped"))  # so that `run` cleans up
    if run([["-c", _PROBE]], [log := out / "probe.log"], deadline) != [0]:
        sys.exit(f"{name} FAILED: it needs an NVIDIA GPU, and nothing was checked: {_last_line(log)}")
    if missing := [package for package in NEEDED if not importlib.util.find_spec(package)]:
        sys.exit(f"{name} FAILED: {sys.executable} lacks {', '.join(missing)}; this check installs nothing")

    with (out / "summary.txt").open("w", encoding="utf-8") as summary:

        def say(line: str) -> None:
            for file in (sys.stdout, summary):
                print(line, file=file, flush=True)

        say(f"{'REHEARSAL, not a GPU result' if cuda_standin.active() else 'GPU'}: {_last_line(log)}")
        # At most a third of the time, so that a slow compiler leaves enough for the tests.
        problem = extension(out / "extension.log", min(deadline, time.monotonic() + given.seconds / 3))
        say(f"C++ extension: {f'not built ({problem})' if problem else 'loaded'}")
        failed = []
        for index, stage in enumerate(stages):
            start, part = time.monotonic(), STAGES[stage] / sum(STAGES[later] for later in stages[index:])
            end = start + part * (deadline - start)
            passed, text = run_stage(stage, out, end, given.workers, ["-k", given.k] if given.k else [])
            note = (
                "WITHOUT the C++ extension, which slows fastcore's rows: " if problem and stage == "benchmarks" else ""
            )
            say(f"{stage:<12}{'ok' if passed else 'FAILED':<8}{time.monotonic() - start:4.0f} s  {note}{text}")
            failed += [stage] * (not passed)
        say(f"{name} {'FAILED' if failed else 'passed'}; the results are in {out}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
