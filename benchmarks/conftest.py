"""Times contenders in turns, and reports each one's time as a multiple of fastcore's.

A benchmark takes the `race` fixture and is parametrised by `entry`. A case's contenders are timed one after
another, and that is repeated for TURNS turns, so that a slow spell of the machine falls on all of them.
The first contender is fastcore, the second is the stock default, and the one named "floor" is the hardware's.
`race` also records each contender's peak memory beside its time. `report` takes any other figure, such as a whole
process's memory from `measure.process_peak_bytes`.
"""

import json
import math
import platform
import statistics
import time
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import pytest
import torch

from benchmarks.measure import peak_bytes
from benchmarks.report import HEADLINES
from fastcore import backend

TURNS = 9
TURN_SECONDS = 0.04  # a slower call gets one round a turn
WARM_UP_SECONDS = (0.2, 0.02, 0.02)  # a call below each runs once more, to refill the caches and the heap
ROUND_SECONDS = 2e-4  # a faster call is repeated within a round, so that the timer's cost vanishes
PATIENCE_SECONDS = 3  # a contender that has been timed for this long sits out the later turns
PACKAGES = ("fastcore-train", "torch", "monai", "numpy", "powerboxes", "prefetch_generator", "triton")
PACKAGES += ("connected-components-3d", "scikit-image", "scipy", "isal", "batchgeneratorsv2", "mikan-rs")
DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()

samples = defaultdict(lambda: defaultdict(list))  # by module, title and device; then by contender
estimates, peaks = {}, {}
figures = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="write the pooled results to this JSON file")
    parser.addoption("--device", choices=["cpu", "cuda"], help="run only this device's cases")
    parser.addoption("--headlines", action="store_true", help="run only the cases in the chart")
    parser.addoption("--tiny", action="store_true", help="shrink the whole job, to check its scripts")


def pytest_configure(config):
    if config.getoption("--device") not in (None, *DEVICES):
        raise pytest.UsageError("--device cuda needs a GPU, and torch finds none")


def pytest_generate_tests(metafunc):
    """The module gives CASES, and CONTENDERS as a list or a function of the case and device.

    It may give DEVICES and TURNS.
    """
    module, option = metafunc.module, metafunc.config.getoption
    if "entry" not in metafunc.fixturenames:
        return
    entries = [
        pytest.param((case, device, contender), id=f"{case}-{device}-{contender}-{turn}")
        for device in getattr(module, "DEVICES", DEVICES)
        for case in module.CASES
        if option("--device") in (None, device) and (case in HEADLINES or not option("--headlines"))
        for turn in range(getattr(module, "TURNS", TURNS))
        for contender in (module.CONTENDERS(case, device) if callable(module.CONTENDERS) else module.CONTENDERS)
    ]
    metafunc.parametrize("entry", entries or [None])


def pytest_collection_modifyitems(config, items):
    figures_too = config.getoption("--device") != "cuda" and not config.getoption("--headlines")
    items[:] = [i for i in items if (i.callspec.params["entry"] if "entry" in i.fixturenames else figures_too)]


@pytest.fixture
def record(request, entry):
    """Takes times in seconds for this entry, or for a named part of it, and perhaps its peak memory."""
    case, device, contender = entry

    def add(times, part="", peak_bytes=None):
        samples[request.module.TITLE, case + part, device][contender].extend(times)
        if peak_bytes is not None:
            peaks[case + part, device, contender] = peak_bytes

    return add


@pytest.fixture
def race(request, benchmark, entry, record):
    """Times a call that has already run once, in the check that the contenders agree."""
    case, device, contender = entry
    benchmark.group = f"{case} on {device}"
    threads = torch.get_num_threads()
    if case.endswith("one thread"):
        torch.set_num_threads(1)

    def timed(run, rounds=None):
        """With `rounds`, it takes that many in every turn, however slow it is."""
        finished = run if device == "cpu" else lambda: (run(), torch.cuda.synchronize())

        def clocked():
            start = time.perf_counter()
            result = finished()
            estimates[entry] = time.perf_counter() - start
            return result

        if entry not in peaks:
            peaks[entry] = peak_bytes(clocked, device)
        if not rounds and sum(samples[request.module.TITLE, case, device][contender]) > PATIENCE_SECONDS:
            return
        for limit in WARM_UP_SECONDS:
            if estimates[entry] < limit:
                clocked()
        iterations = math.ceil(ROUND_SECONDS / estimates[entry])
        rounds = rounds or math.ceil(TURN_SECONDS / (iterations * estimates[entry]))
        benchmark.pedantic(finished, rounds=rounds, iterations=iterations)
        if benchmark.stats:
            record(benchmark.stats.stats.data)

    yield timed
    torch.set_num_threads(threads)


@pytest.fixture
def report():
    """Takes a figure that is not a time: its title, with the unit, its contender, and its value."""
    return lambda title, contender, value: figures[title].update({contender: round(value, 3)})


def rows():
    for (group, case, device), contenders in samples.items():
        measured = {}
        for name, times in contenders.items():
            if times:
                measured[name] = {"ms": float(f"{statistics.median(times) * 1e3:.4g}"), "rounds": len(times)}
                if (peak := peaks.get((case, device, name))) is not None:
                    measured[name]["peak_mb"] = round(peak / 1e6, 1)
        yield {"group": group, "case": case, "device": device, "contenders": measured}


def machine(config):
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "cpu": config.hook.pytest_benchmark_generate_machine_info(config=config)["cpu"].get("brand_raw"),
        "instruction_set": backend.instruction_set(),
        "threads": backend.threads(),
        "gpu": torch.cuda.get_device_name() if "cuda" in DEVICES else None,
        "python": platform.python_version(),
        "packages": {name: installed[name] for name in PACKAGES if name in installed},
    }


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    results = list(rows())
    for row in results:
        terminalreporter.section(f"{row['case']} on {row['device']}", sep="-")
        for name, measured in row["contenders"].items():
            line = f"{name:<20}{measured['ms']:>10.4g} ms"
            if ours := row["contenders"].get("fastcore"):
                line += f"{measured['ms'] / ours['ms']:>9.2f}x fastcore"
            terminalreporter.line(line + (f"{measured['peak_mb']:>10.1f} MB" if "peak_mb" in measured else ""))
    for title, values in figures.items():
        terminalreporter.line(f"{title}: " + ", ".join(f"{name} {value}" for name, value in values.items()))
    if (path := config.getoption("--results")) and results and exitstatus == 0:
        stored = {"version": 1, "machine": machine(config), "rows": results, "figures": figures}
        path.write_text(json.dumps(stored, indent=1) + "\n")
