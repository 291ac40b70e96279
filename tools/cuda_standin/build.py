"""Compiles the stand-in's C++, once for each version of its text."""

from __future__ import annotations

import hashlib
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / "build" / "cuda_standin"


def shared_library(
    name: str, sources: Sequence[Path], options: Sequence[str], headers: Sequence[Path] = (), text: str = ""
) -> Path:
    """Build the files `sources`, and the code `text`, into a library of that name."""
    contents = [path.read_text() for path in (*sources, *headers)]
    folder = CACHE / hashlib.sha256(repr((contents, options, text)).encode()).hexdigest()[:16]
    if not (folder / name).exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = folder / f"{os.getpid()}.tmp"  # another process may be building the same
        command = [*shlex.split(os.environ.get("CXX", "g++")), "-std=c++17", "-O1", "-shared", "-fPIC", *options]
        subprocess.run([*command, *sources, "-xc++", "-", "-o", unfinished], input=text, text=True, check=True)
        unfinished.replace(folder / name)
    return folder / name
