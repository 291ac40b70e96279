"""Runs every test and benchmark that needs a GPU. It installs nothing, and ends within eight minutes."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 465  # of the 480; the rest is for stopping a stage that overruns
GRACE = 8  # seconds for an interrupted pytest to print what failed
WORKERS = 12  # at most. Compiling kernels is most of the work, and each process takes GPU memory of its own.

STAGES = ("contract", "gpu", "benchmarks")
NEEDED = ("triton", "cupy", "monai", "nibabel", "safetensors", "xxhash", "hypothesis", "pytest", "pytest_benchmark")
# Skip reasons of tests that do not apply to a GPU, or to this MONAI. Any other skip is a failure.
NOT_APPLICABLE = ("looking would sync", "this reads the CPU allocator's", "torch's optimizer does not", "this MONAI ")

_PROBE = """import torch
assert torch.cuda.is_available(), f"torch {torch.__version__} finds no CUDA device"
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")"""


def environment(threads: int | None) -> dict[str, str]:
    """The tests' environment: it forces the cuda backend, and drops Triton's interpreter and pytest options."""
    inherited = {key: value for key, value in os.environ.items() if key not in ("TRITON_INTERPRET", "PYTEST_ADDOPTS")}
    inherited |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    return inherited | {"FASTCORE_BACKEND": "cuda", "PYTHONUNBUFFERED": "1"}


def run(
    arguments: Sequence[str], deadline: float, output: Path | None = None, threads: int | None = None
) -> int | None:
    """Run Python and return its exit status, or None at the deadline. All its child processes are then killed."""
    if time.monotonic() >= deadline:
        return None
    with output.open("w") if output else contextlib.nullcontext() as file:
        command, env = [sys.executable, *arguments], environment(threads)
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may not die
            process.wait(1)


def run_tests(
    arguments: Sequence[str], deadline: float, may_skip: bool = False, threads: int | None = None
) -> tuple[bool, str]:
    """Whether pytest ran some tests and all of them passed; and a line that says so."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        status = run(["-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *arguments], deadline, None, threads)
        if status is None:
            return False, "out of time; run this stage by itself"
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    failed = sum(case.find("failure") is not None or case.find("error") is not None for case in cases)
    reasons = [skip.get("message", "") for case in cases for skip in case.iter("skipped")]
    refused = [reason for reason in reasons if not (may_skip or reason.startswith(NOT_APPLICABLE))]
    passed = len(cases) - failed - len(reasons)
    summary = f"{passed} passed, {failed} failed, {len(reasons) - len(refused)} not applicable"
    if refused:
        summary += f", {len(refused)} skipped ({'; '.join(sorted(set(refused)))})"
    if status:
        summary += f"; pytest's exit status was {status}"
    return status == 0 and passed > 0 and not refused, summary


def contract_files() -> list[str]:
    """The test files that may hold a test marked `gpu`. Collecting the others would need more packages."""
    wanted = re.compile(r"def \w+\([^)]*\bbackend\b|needs a GPU")
    paths = (path for path in sorted(ROOT.glob("tests/**/test_*.py")) if path.parent.name != "gpu")
    return [str(path.relative_to(ROOT)) for path in paths if wanted.search(path.read_text(encoding="utf-8"))]


def run_stage(name: str, deadline: float) -> tuple[bool, str]:
    if name == "contract":
        workers = ["-n", str(min(len(os.sched_getaffinity(0)), WORKERS))] if importlib.util.find_spec("xdist") else []
        return run_tests([*contract_files(), "-m", "gpu", *workers], deadline, threads=1)
    if name == "gpu":  # one at a time, since some measure the GPU's memory and some nearly fill it
        return run_tests(["tests/gpu", "-m", "gpu"], deadline)
    arguments = ["benchmarks", "--device", "cuda", "--headlines", "--results", "benchmarks/results/cuda.json"]
    return run_tests(arguments, deadline, may_skip=True)


def extension(folder: Path, deadline: float) -> str:
    """Build it in place if it is missing. The kernels run without it, but an optimizer's step takes longer."""
    load, log = ["-c", "import torch, fastcore._C"], folder / "build.log"
    if run(load, deadline, log) == 0:
        return "found"
    build = ["setup.py", "build_ext", "--inplace", f"--build-temp={folder}/temp", f"--build-lib={folder}/lib"]
    # At most a third of the time, so that a slow compiler leaves enough for the tests.
    status = run(build, min(deadline, time.monotonic() + SECONDS / 3), log)
    if status == 0 and run(load, deadline, log) == 0:
        return "built in place"
    return f"not built ({'out of time' if status is None else _last_line(log)}), so the checks run without it"


def _last_line(log: Path) -> str:
    return log.read_text().strip().rpartition("\n")[2].removeprefix("AssertionError: ")


def main() -> None:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="stage", help=f"of {', '.join(STAGES)}; by default all")
    stages = parser.parse_args().stages or STAGES
    if unknown := set(stages) - set(STAGES):
        parser.error(f"the stages are {', '.join(STAGES)}; got {', '.join(sorted(unknown))}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("gpu-check was stopped"))  # so that `run` cleans up
    with tempfile.TemporaryDirectory() as folder:
        if run(["-c", _PROBE], deadline, log := Path(folder, "probe.log")) != 0:
            sys.exit(f"gpu-check FAILED: it needs an NVIDIA GPU, and nothing was checked: {_last_line(log)}")
        if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
            sys.exit(f"gpu-check FAILED: {sys.executable} lacks {', '.join(missing)}; this check installs nothing")
        print(f"GPU: {_last_line(log)}", flush=True)
        print(f"C++ extension: {extension(Path(folder), deadline)}", flush=True)
    results = {name: run_stage(name, deadline) for name in stages}
    for name, (passed, summary) in results.items():
        print(f"{name:<12}{'ok' if passed else 'FAILED':<8}{summary}", flush=True)
    if not all(passed for passed, _ in results.values()):
        sys.exit("gpu-check FAILED")
    print("gpu-check passed")


if __name__ == "__main__":
    main()
