"""Runs the extension's tests under AddressSanitizer and UBSan: ``python -m tools.sanitize [pytest arguments]``.

It builds in a copy of the tree, so the installed extension stays as it is. It needs Linux and GCC.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = ["csrc", "docs", "fastcore", "kernels", "tests", "tools"]
PARTS += ["LICENSE", "README.md", "pyproject.toml", "setup.py"]

# -O1: at -O3 the instrumented loops take several times as long to compile.
FLAGS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1"
# Python frees little at exit, and an allocation that is too large must raise, as it does without the sanitizer.
OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1", "UBSAN_OPTIONS": "print_stacktrace=1"}

TESTS = ["tests/faults", "tests/boxes", "tests/losses", "tests/optim", "tests/test_metrics.py", "tests/test_backend.py"]
TESTS += ["tests/ops", "tests/data/test_augment.py", "tests/data/test_fusing.py", "tests/data/test_cache.py"]
TESTS += ["tests/lazy", "tests/metrics", "tests/nn", "tests/inferers", "tests/transforms"]
# The first four run little of the extension, and take most of the time. After a fork, GCC's ASan can wait for ever
# on an allocator lock that another thread held.
SELECTION = ["-m", "not slow", "-k", "not (cuda or reference or compile or sync_batch or fork or worker)"]

# A label that claims one element more than its buffer has. No check can see that, so only the sanitizer stops it.
OVERRUN = """
import ctypes, torch
from fastcore.losses import DiceBceMultilabelLoss
buffer = torch.zeros(1000)
label = torch.frombuffer((ctypes.c_float * 1001).from_address(buffer.data_ptr()), dtype=torch.float32)
DiceBceMultilabelLoss()(torch.zeros(1, 1, 1001), label.view(1, 1, -1))
"""


def runtimes() -> list[str]:
    """The libraries that Python must preload. ASan wraps C++'s `throw`, so libstdc++ is one of them."""
    compiler = shlex.split(os.environ.get("CXX", "g++"))
    if sys.platform != "linux" or not shutil.which(compiler[0]):
        raise SystemExit(f"the sanitized build needs Linux and {compiler[0]}")
    paths = []
    for name in ("libasan.so", "libstdc++.so"):
        paths.append(subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip())
        if not os.path.isabs(paths[-1]):
            raise SystemExit(f"{compiler[0]} has no {name}; install GCC's sanitizer libraries")
    return paths


def build(tree: Path) -> None:
    """Copy the sources, and put a sanitized extension among them. pip fetches what the build needs."""
    for part in PARTS:
        if (ROOT / part).is_dir():
            ignored = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(ROOT / part, tree / part, symlinks=True, ignore=ignored)
        elif (ROOT / part).exists():
            shutil.copy2(ROOT / part, tree)
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir=dist", "."]
    if subprocess.call(command, cwd=tree, env=os.environ | {"FASTCORE_CXXFLAGS": FLAGS, "FASTCORE_NO_EXTENSION": ""}):
        raise SystemExit("the sanitized build failed")
    with zipfile.ZipFile(next(tree.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tree, [name for name in wheel.namelist() if name.endswith(".so")])


def check_sanitizer_works(tree: Path, environment: dict[str, str]) -> None:
    """Fail unless a fault inside the extension is caught, and in the file that was just built."""
    environment = environment | {"ASAN_OPTIONS": f"{OPTIONS['ASAN_OPTIONS']}:symbolize=0"}  # then frames name the file
    done = subprocess.run([sys.executable, "-c", OVERRUN], cwd=tree, env=environment, capture_output=True, text=True)
    (built,) = tree.glob("fastcore/_C.*so")
    top = next((line for line in done.stderr.splitlines() if line.lstrip().startswith("#0")), "")
    if "heap-buffer-overflow" not in done.stderr or str(built) not in top:
        raise SystemExit(f"a deliberate overrun was not caught in {built}:\n{done.stderr}")
    if b"__ubsan_handle" not in built.read_bytes():
        raise SystemExit(f"{built} has no UBSan checks")
    print(f"AddressSanitizer caught a deliberate overrun in {built}", flush=True)


def test(tree: Path, preloaded: list[str], arguments: list[str]) -> int:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FASTCORE_")}
    environment |= OPTIONS | {"LD_PRELOAD": " ".join(preloaded), "PYTHONPATH": str(tree)}
    check_sanitizer_works(tree, environment)
    paths = [] if any(argument.startswith("tests") for argument in arguments) else TESTS
    # A report goes to the process's own stderr, and would be lost if pytest captured that.
    command = [sys.executable, "-m", "pytest", "--capture=sys", *SELECTION, *paths, *arguments]
    return subprocess.call(command, cwd=tree, env=environment)


def main(arguments: list[str]) -> int:
    preloaded = runtimes()
    with tempfile.TemporaryDirectory() as temporary:
        tree = Path(temporary).resolve()
        build(tree)
        return test(tree, preloaded, arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
