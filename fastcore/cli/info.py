"""The `info` command."""

from __future__ import annotations

import platform
from importlib import metadata

import torch

from fastcore import backend


def version(*distributions: str) -> str:
    """The version of the first of these that is installed."""
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            pass
    return "not installed"


def info() -> None:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    rows = {
        "fastcore-train": version("fastcore-train"),
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "MONAI": version("monai", "monai-weekly"),
        "NumPy": version("numpy"),
        "Triton": version("triton", "pytorch-triton"),
        "CuPy": version("cupy-cuda13x", "cupy-cuda12x", "cupy"),
        "instruction set": backend.instruction_set() or "none (no C++ extension)",
        "threads": f"{backend.threads()} (torch: {torch.get_num_threads()})",
        "GPU": ", ".join(gpus) or "none",
    }
    choices = {}
    for device in ["cpu"] + ["cuda"] * bool(gpus):
        try:
            for op, choice in backend.explain(device).items():
                choices[f"{op} on {device}"] = f"{choice.backend} ({choice.reason})"
        except backend.BackendError as error:
            choices[f"on {device}"] = f"none ({error})"
    width = max(map(len, rows | choices)) + 2
    tables = ("\n".join(f"{name:<{width}}{value}" for name, value in table.items()) for table in (rows, choices))
    print(*tables, sep="\n\n")
