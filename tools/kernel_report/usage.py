"""Reads the registers, spills and memory instructions of a compiled kernel."""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

from tools.kernel_report.compilers import Binary


class Usage(NamedTuple):
    """What one thread of a kernel uses."""

    registers: int
    spilled: int  # bytes
    loads: list[int]  # the bits of each instruction that reads global memory
    stores: list[int]
    exchanges: int  # shuffles and barriers, by which threads pass values to each other


def usage(binary: Binary) -> Usage:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.cubin)
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    line = text.partition(f"Function {binary.kernel}:")[2].strip().splitlines()[0]
    found = {name: int(number) for name, number in re.findall(r"(REG|STACK):(\d+)", line)}
    # The stack also holds any array that the code itself declares, as the fp64 cosine does.
    declared = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", binary.ptx)))
    loads, stores = _widths("ld", binary.ptx), _widths("st", binary.ptx)
    exchanges = re.findall(r"\b(?:shfl|bar|redux)\.sync", binary.ptx)
    return Usage(found["REG"], found["STACK"] - declared, loads, stores, len(exchanges))


def rocm_usage(assembly: str) -> dict[str, int]:
    """A thread's vector registers, and the bytes that it spills."""
    found = {name: int(number) for name, number in re.findall(r"\.(vgpr_count|vgpr_spill_count):\s+(\d+)", assembly)}
    return {"registers": found["vgpr_count"], "spilled": 4 * found["vgpr_spill_count"]}


def _widths(instruction: str, ptx: str) -> list[int]:
    # An access through an address from a table, as in the gather, names no memory space.
    found = re.findall(rf"\b{instruction}(?:\.global[.\w:]*?)?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return [int(lanes or 1) * int(bits) for lanes, bits in found]
