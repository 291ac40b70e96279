"""``python -m tools.aarch64`` compiles csrc/ for aarch64, runs its loops in qemu, and compares them with reference."""

from __future__ import annotations

import ast
import functools
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def flags() -> list[str]:
    """The compiler flags of a real build. They are parsed from setup.py, which cannot be imported."""
    found: list[str] = []
    for node in ast.parse((ROOT / "setup.py").read_text()).body:
        if isinstance(node, ast.Assign | ast.AugAssign) and ast.unparse(node).startswith("FLAGS "):
            found += ast.literal_eval(node.value) if isinstance(node.value, ast.List) else []
    return [*found, "-fPIC", "-fopenmp", "-DFASTCORE_ISA=baseline", "-DFASTCORE_HAS_AVX=0", f"-I{ROOT / 'csrc'}"]


def headers(folder: Path) -> list[str]:
    """Include flags for this Python and for torch's pybind11. Files that use them are only compiled, never run."""
    import torch

    include = Path(sysconfig.get_path("include"))
    # Debian's pyconfig.h forwards to one in a folder named after the target, so this machine's stands in for that.
    (folder / "aarch64-linux-gnu").symlink_to(include.parent / (sysconfig.get_config_var("MULTIARCH") or ""))
    return [f"-isystem{path}" for path in (include, Path(torch.__file__).parent / "include", folder)]


def build(folder: Path) -> Path:
    loops = [*sorted(ROOT.glob("csrc/simd/*.cpp")), HERE / "runner.cpp"]
    drivers = sorted({*ROOT.glob("csrc/**/*.cpp")} - {*loops})
    command = [COMPILER, *flags(), *headers(folder), "-c"]

    def compiled(source: Path) -> Path:
        out = folder / f"{source.parent.name}-{source.stem}.o"
        if subprocess.call([*command, str(source), "-o", str(out)]):
            raise SystemExit(f"{source.relative_to(ROOT)} does not compile for aarch64")
        return out

    with ThreadPoolExecutor(cpu_count()) as pool:
        objects = list(pool.map(compiled, loops + drivers))
    subprocess.check_call([COMPILER, "-static", *objects[: len(loops)], "-o", folder / "runner"])
    print(f"compiled {len(loops) - 1} files of loops and {len(drivers)} of drivers for aarch64", flush=True)
    return folder / "runner"


def call(command: Sequence[str | Path], op: str, numbers: Sequence[float], tensors: Sequence[Any]) -> None:
    """Run one loop in the emulator. Each tensor's whole storage is sent, and is overwritten with the result."""
    import torch

    memories = [torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy() for tensor in tensors]
    sent = b"".join(len(memory).to_bytes(8, "little") + memory.tobytes() for memory in memories)
    words = [str(int(number) if isinstance(number, bool) else number) for number in numbers]
    returned = memoryview(subprocess.check_output([*command, op, *words], input=sent))
    for memory in memories:
        memory[:], returned = returned[: len(memory)], returned[len(memory) :]


def check(command: Sequence[str | Path]) -> int:
    """Returns how many cases failed."""
    import torch

    from tools.aarch64.cases import CASES

    failed = 0
    for function, cases in CASES.items():
        for case in cases:
            torch.manual_seed(0)
            try:
                function(functools.partial(call, command, function.__name__), *case)
            except (AssertionError, subprocess.CalledProcessError) as error:
                failed += 1
                print(f"FAILED {function.__name__}{case}: {error}")
        print(f"{function.__name__}: ran {len(cases)} cases", flush=True)
    print(f"{failed} cases differ from reference" if failed else "every case equals reference")
    return failed


def main() -> int:
    if missing := [name for name in (COMPILER, EMULATOR) if not shutil.which(name)]:
        raise SystemExit(f"{' and '.join(missing)} not found; on Debian, install g++-aarch64-linux-gnu and qemu-user")
    with tempfile.TemporaryDirectory() as folder:
        return int(check([EMULATOR, build(Path(folder))]) > 0)


if __name__ == "__main__":
    sys.exit(main())
