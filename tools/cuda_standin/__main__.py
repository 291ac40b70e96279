"""Runs a command, and every Python that it starts, on the stand-in CUDA runtime."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from tools.cuda_standin import FOLDER_VARIABLE, KERNELS_VARIABLE, LIBRARY
from tools.cuda_standin.build import shared_library

HERE = Path(__file__).resolve().parent
KERNELS = {
    "run": "compile each kernel for the GPU and launch it, then work out its results on the CPU",
    "interpret": "the same without compiling, which is quicker",
    "skip": "compile and launch, but leave the results unwritten, so that a call takes only its time on the host",
}


def header_folders() -> list[Path]:
    """CUDA 13's headers come with torch. They lack the folder crt/, which Triton has."""
    packages = [importlib.util.find_spec(name) for name in ("nvidia", "triton")]
    roots = [Path(root) for package in packages if package for root in package.submodule_search_locations or ()]
    folders = [root / part for root in roots for part in ("cu13/include", "backends/nvidia/include")]
    found = [folder for folder in folders if (folder / "cuda_runtime_api.h").exists()]
    if len(found) < 2:
        sys.exit(
            f"the stand-in needs Triton and torch's CUDA 13 build in {sys.prefix}; `make gpu-rehearse` sets them up"
        )
    return found


def environment(kernels: str, devices: int) -> dict[str, str]:
    sources = [HERE / "runtime.cpp", HERE / "driver.cpp"]
    options = [f"-Wl,-soname={LIBRARY}", *(f"-isystem{folder}" for folder in header_folders())]
    folder = shared_library(LIBRARY, sources, options, headers=[HERE / "state.h"]).parent

    def before(variable: str, *paths: Path) -> dict[str, str]:
        return {variable: os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))}

    return {
        **{name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
        **before("LD_LIBRARY_PATH", folder),
        **before("PYTHONPATH", HERE / "startup", HERE.parent.parent),
        **before("LD_PRELOAD", Path(LIBRARY)),  # by name, since this list cannot hold a path with a space
        FOLDER_VARIABLE: str(folder),
        KERNELS_VARIABLE: kernels,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(devices))),
        "TRITON_LIBCUDA_PATH": str(folder),
        **({} if kernels == "skip" else {"TORCHDYNAMO_DISABLE": "1"}),  # nothing works out Inductor's results
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.cuda_standin", description=__doc__)
    modes = "; ".join(f"{name}: {meaning}" for name, meaning in KERNELS.items())
    parser.add_argument("--kernels", choices=KERNELS, default="run", help=f"{modes} (default: run)")
    parser.add_argument("--devices", type=int, choices=range(1, 9), default=2, help="how many to show (default: 2)")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if not given.command:
        parser.error("give a command to run, such as: python -m pytest tests/gpu")
    program = sys.executable if given.command[0] == "python" else given.command[0]
    os.execvpe(program, [program, *given.command[1:]], environment(given.kernels, given.devices))


if __name__ == "__main__":
    main()
