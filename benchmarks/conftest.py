"""Times contenders in turns, and reports each one's time as a multiple of fastcore's.

A benchmark takes the `race` fixture and is parametrised by `entry`. A case's contenders are timed one after
another, and that is repeated for TURNS turns, so that a slow spell of the machine falls on all of them.
"""

import json
import platform
import statistics
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from fastcore import backend

TURNS = 6
DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()

samples = defaultdict(lambda: defaultdict(list))
peaks = {}
figures = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="write the pooled results to this JSON file")


def pytest_generate_tests(metafunc):
    """The module gives CASES and CONTENDERS, and may give DEVICES."""
    module = metafunc.module
    if "entry" not in metafunc.fixturenames:
        return
    entries = [
        pytest.param((case, device, contender), id=f"{case}-{device}-{contender}-{turn}")
        for device in getattr(module, "DEVICES", DEVICES)
        for case in module.CASES
        for turn in range(TURNS)
        for contender in module.CONTENDERS
    ]
    metafunc.parametrize("entry", entries)


def peak_bytes(run, device):
    """The most memory that torch held during a call, beyond what it held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@pytest.fixture
def race(benchmark, entry):
    case, device, contender = entry
    benchmark.group = title = f"{case} on {device}"

    def time(run, memory=True):
        def finished():
            run()
            if device == "cuda":
                torch.cuda.synchronize()

        finished()
        benchmark(finished)
        if benchmark.stats:
            samples[title][contender] += benchmark.stats.stats.data
            if memory and (title, contender) not in peaks:
                peaks[title, contender] = peak_bytes(finished, device)

    return time


@pytest.fixture
def report():
    """Takes a figure that is not a time: its title, with the unit, its contender, and its value."""
    return lambda title, contender, value: figures[title].update({contender: round(value, 3)})


def pytest_terminal_summary(terminalreporter, config):
    results = defaultdict(dict)
    for title, contenders in samples.items():
        terminalreporter.section(title, sep="-")
        medians = {name: statistics.median(times) for name, times in contenders.items()}
        for name, median in medians.items():
            row = results[title][name] = {"ms": round(median * 1e3, 4), "rounds": len(contenders[name])}
            line = f"{name:<18}{row['ms']:>10.3f} ms"
            if "fastcore" in medians:
                row["times_fastcore"] = round(median / medians["fastcore"], 2)
                line += f"{row['times_fastcore']:>9.2f}x fastcore"
            if (title, name) in peaks:
                row["peak_mb"] = round(peaks[title, name] / 1e6, 2)
                line += f"{row['peak_mb']:>10.1f} MB"
            terminalreporter.line(line)
    for title, values in figures.items():
        terminalreporter.line(f"{title}: " + ", ".join(f"{name} {value}" for name, value in values.items()))
    if path := config.getoption("--results", None):
        machine = {
            "cpu": config.hook.pytest_benchmark_generate_machine_info(config=config)["cpu"].get("brand_raw"),
            "instruction_set": backend.instruction_set(),
            "threads": backend.threads(),
            "gpu": torch.cuda.get_device_name() if "cuda" in DEVICES else None,
            "python": platform.python_version(),
            **{name: version(name) for name in ("fastcore-train", "torch", "monai")},
        }
        path.write_text(json.dumps({"machine": machine, "results": results, "figures": figures}, indent=1) + "\n")
