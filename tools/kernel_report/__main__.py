"""Compiles every GPU kernel without a GPU, and prints its registers, spills and load width."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from typing import Any

ARCHITECTURES, ROCM = (80, 90), "gfx942"


def measure(words: str) -> Iterator[dict[str, Any]]:
    """One row for each case, kernel and NVIDIA architecture; and for ROCm, one for each Triton kernel's first case."""
    os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it on import, and then compiles nothing
    from tools.kernel_report.cases import CASES
    from tools.kernel_report.compilers import gather_kernels, launched_by, launched_on_rocm
    from tools.kernel_report.usage import rocm_usage, usage

    on_rocm: set[str] = set()
    for case in (*CASES, "gather"):
        for architecture in ARCHITECTURES if words in case else ():
            for binary in launched_by(CASES[case], architecture) if case in CASES else gather_kernels(architecture):
                yield {"case": case, "kernel": binary.kernel, "architecture": architecture} | usage(binary)._asdict()
        if words in case and case in CASES:
            for kernel, assembly in launched_on_rocm(CASES[case], ROCM, on_rocm).items():
                on_rocm.add(kernel)
                yield {"case": case, "kernel": kernel, "architecture": ROCM} | rocm_usage(assembly)


def table(rows: list[dict[str, Any]]) -> str:
    """In Markdown, with NVIDIA's architectures side by side."""
    builds: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in rows:
        if row["architecture"] != ROCM:
            builds.setdefault((row["case"], row["kernel"]), []).append(row)
    targets = " / ".join(f"sm_{architecture}" for architecture in ARCHITECTURES)
    lines = [["Case", "Kernel", f"Registers, {targets}", "Spilled bytes", "Load bits", "Store bits"]]
    for (case, kernel), each in builds.items():
        registers, spilled = " / ".join(str(row["registers"]) for row in each), max(row["spilled"] for row in each)
        widths = (min(max(row[kind]) for row in each) for kind in ("loads", "stores"))
        lines.append([case, kernel, registers, str(spilled), *map(str, widths)])
    sizes = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * size for size in sizes])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, sizes))} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.kernel_report", description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="only the cases whose name holds this, such as Adam")
    parser.add_argument("--json", action="store_true", help="print every load and store, as JSON")
    arguments = parser.parse_args()
    if not (rows := list(measure(arguments.words))):
        parser.error(f"no case has {arguments.words!r} in its name; tools/kernel_report/cases.py lists them")
    on_rocm = ", ".join(row["kernel"] for row in rows if row["architecture"] == ROCM) or "none"
    print(json.dumps(rows) if arguments.json else f"{table(rows)}\n\nCompiled for {ROCM}: {on_rocm}")


if __name__ == "__main__":
    main()
