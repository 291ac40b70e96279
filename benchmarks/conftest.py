"""Times contenders in turns, and reports each one's time as a multiple of fastcore's.

A benchmark takes the `race` fixture and is parametrised by `entry`. A case's contenders are timed one after
another, and that is repeated for TURNS turns, so that a slow spell of the machine falls on all of them.
The first contender is fastcore, the second is the stock default, and the one named "floor" is the hardware's.
`race` also records each contender's peak memory beside its time. `report` takes any other figure, such as a whole
process's memory from `measure.process_peak_bytes`. On CUDA a time runs until the GPU has finished, and `race` also
records the host's and the device's times apart.

The stock default allocates as torch does. Under `race`, every tuned peer gets fastcore's pool of huge pages.
"""

import math
import platform
import re
import statistics
import time
from collections import defaultdict
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

import pytest
import torch

from benchmarks import stored
from benchmarks.measure import host_and_device_seconds, peak_bytes
from benchmarks.report import HEADLINES
from fastcore import backend
from fastcore._ops import buffers, select
from tools import cuda_standin

TURNS = 5
TURN_SECONDS = 0.04  # a slower call gets one round a turn
WARM_UP_SECONDS = (0.2, 0.02, 0.02)  # a call below each runs once more, to refill the caches and the heap
ROUND_SECONDS = 2e-4  # a faster call is repeated within a round, so that the timer's cost vanishes
PATIENCE_SECONDS = 1.5  # a contender that has been timed for this long sits out the later turns
HEADLINE_ROUNDS = 3  # the fewest of a case in the README, however slow it is
LONG_SECONDS = 5  # a call this long needs no warm-up, so the one that gives its peak memory is also its only round
PACKAGES = ("fastcore-train", "torch", "monai", "numpy", "powerboxes", "prefetch_generator", "triton")
PACKAGES += ("connected-components-3d", "scikit-image", "scipy", "isal", "batchgeneratorsv2", "mikan-rs")
PACKAGES += ("SimpleITK", "pydicom", "nnunetv2", "torchio", "lightning", "segmentation_models_pytorch", "openvino")
DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()
# What --tiny runs in place of the headlines.
TINY_CASES = {"Whole job", "UNet step", "Dice+BCE 2x2x17^2", "DiceCE 1x2x3^2", "Metric 1x2x3^2 softmax"}
TINY_CASES |= {"Adam Linear(3, 1)", "Patches: 1x4 of 5^2 from 7x9", "Convert 100, tensor", "IoU 7^2, 2D", "NMS 7, 2D"}

samples = defaultdict(lambda: defaultdict(list))  # by file, group, case and device; then by contender
estimates, peaks = {}, {}
sides = defaultdict(list)  # the host's and the device's times, by case, device and contender
figures = defaultdict(dict)  # by file and title; then by contender
unfinished = set()  # the ids of the selected tests that have failed or have yet to run
deselected = set()  # the file, case and device of each test that -k leaves out; the last two are None for a figure


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="store the results in this JSON file, beside other runs'")
    parser.addoption("--device", choices=["cpu", "cuda"], help="run only this device's cases")
    parser.addoption("--headlines", action="store_true", help="run only the whole job and the README's cases")
    parser.addoption("--tiny", action="store_true", help="shrink the whole job and the headlines, to check their code")
    parser.addoption("--once", action="store_true", help="take one turn of one round, as is enough to compile")


def pytest_configure(config):
    if config.getoption("--device") not in (None, *DEVICES):
        raise pytest.UsageError("--device cuda needs a GPU, and torch finds none")
    if path := config.getoption("--results"):
        if config.getoption("--tiny"):
            raise pytest.UsageError("--tiny only checks the scripts, so its times are not stored; drop --results")
        if cuda_standin.active():
            raise pytest.UsageError("a rehearsal's times are not a GPU's, so they are not stored; drop --results")
        stored.load(path)  # a bad file should stop the run before it starts


def contenders(module, case, device):
    return module.CONTENDERS(case, device) if callable(module.CONTENDERS) else module.CONTENDERS


def pytest_generate_tests(metafunc):
    """The module gives CASES, and CONTENDERS as a list or a function of the case and device.

    It may give DEVICES and TURNS.
    """
    module, option = metafunc.module, metafunc.config.getoption
    if "entry" not in metafunc.fixturenames:
        return
    headlines = TINY_CASES if option("--tiny") else HEADLINES
    entries = [
        pytest.param((case, device, contender), id=f"{case}-{device}-{contender}-{turn}")
        for device in getattr(module, "DEVICES", DEVICES)
        for case in module.CASES
        if option("--device") in (None, device) and (case in headlines or not option("--headlines"))
        for turn in range(1 if option("--once") else getattr(module, "TURNS", TURNS))
        for contender in contenders(module, case, device)
    ]
    metafunc.parametrize("entry", entries or [None])


def pytest_collection_modifyitems(config, items):
    figures_too = config.getoption("--device") != "cuda" and not config.getoption("--headlines")
    items[:] = [i for i in items if (i.callspec.params["entry"] if "entry" in i.fixturenames else figures_too)]


def pytest_deselected(items):
    for item in items:
        entry = item.callspec.params["entry"] if "entry" in item.fixturenames else None
        deselected.add((item.path.name, *(entry or (None, None))[:2]))


def pytest_collection_finish(session):
    unfinished.update(item.nodeid for item in session.items)


def pytest_runtest_logreport(report):
    if report.skipped or (report.when == "call" and report.passed):
        unfinished.discard(report.nodeid)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    """On a GPU each file's results are stored as it ends, since a fault in a later kernel can kill the process."""
    outcome, option = (yield), item.config.getoption
    if nextitem and nextitem.path != item.path and option("--results") and option("--device") == "cuda":
        store(item.config, list(rows()))
    return outcome


@pytest.fixture
def record(request, entry):
    """Takes times in seconds for this entry, or for a named part of it, and perhaps its peak memory."""
    case, device, contender = entry

    def add(times, part="", peak_bytes=None):
        samples[request.path.name, request.module.TITLE, case + part, device][contender].extend(times)
        if peak_bytes is not None:
            peaks[case + part, device, contender] = peak_bytes

    return add


@pytest.fixture
def race(request, benchmark, entry, record):
    """Times a call that has already run once, in the check that the contenders agree, unless it is given `check`."""
    case, device, contender = entry
    benchmark.group = f"{case} on {device}"
    threads = torch.get_num_threads()
    if case.endswith("one thread"):
        torch.set_num_threads(1)
    pool = None if contender.startswith("fastcore") else buffers.pool()
    was_pooled = pool and pool.pool_all(contender != contenders(request.module, case, device)[1])

    def timed(run, rounds=None, check=None):
        """With `rounds`, it takes that many in every turn, however slow it is. `check` is given the first result."""
        rounds = 1 if request.config.getoption("--once") else rounds
        finished = run if device == "cpu" else lambda: (run(), torch.cuda.synchronize())

        def clocked():
            start = time.perf_counter()
            result = finished()
            estimates[entry] = time.perf_counter() - start
            return result

        if entry not in peaks:
            if check:
                results = []
                peaks[entry] = peak_bytes(lambda: results.append(clocked()), device)
                check(results.pop())
            if not check or estimates[entry] < LONG_SECONDS:
                peaks[entry] = peak_bytes(clocked, device)
            if device == "cpu" and not rounds and estimates[entry] >= LONG_SECONDS:
                record([estimates[entry]])
        so_far = samples[request.path.name, request.module.TITLE, case, device][contender]
        if not rounds and sum(so_far) > PATIENCE_SECONDS and (case not in HEADLINES or len(so_far) >= HEADLINE_ROUNDS):
            return
        for limit in WARM_UP_SECONDS:
            if estimates[entry] < limit:
                clocked()
        iterations = math.ceil(ROUND_SECONDS / estimates[entry])
        rounds = rounds or math.ceil(TURN_SECONDS / (iterations * estimates[entry]))
        benchmark.pedantic(finished, rounds=rounds, iterations=iterations)
        if benchmark.stats:
            record(benchmark.stats.stats.data)
        if device == "cuda":
            sides[entry].append(host_and_device_seconds(run, iterations))

    yield timed
    if pool:
        pool.pool_all(was_pooled)
    torch.set_num_threads(threads)


@pytest.fixture
def report(request):
    """Takes a figure that is not a time: its title, with the unit, its contender, and its value."""
    return lambda title, contender, value: figures[request.path.name, title].update({contender: round(value, 3)})


def median_ms(times):
    return float(f"{statistics.median(times) * 1e3:.4g}")


def rows():
    for (file, group, case, device), timed in samples.items():
        measured = {}
        for name, times in timed.items():
            if times:
                measured[name] = {"ms": median_ms(times), "rounds": len(times)}
                if pairs := sides.get((case, device, name)):
                    measured[name] |= zip(
                        ("host_ms", "device_ms"), map(median_ms, zip(*pairs, strict=True)), strict=True
                    )
                if (peak := peaks.get((case, device, name))) is not None:
                    measured[name]["peak_mb"] = round(peak / 1e6, 1)
        yield {"file": file, "group": group, "case": case, "device": device, "contenders": measured}


def machine(config):
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "cpu": config.hook.pytest_benchmark_generate_machine_info(config=config)["cpu"].get("brand_raw"),
        "instruction_set": backend.instruction_set(),
        "extension": select.extension() is not None,
        "threads": backend.threads(),
        "gpu": torch.cuda.get_device_name() if "cuda" in DEVICES else None,
        "python": platform.python_version(),
        "packages": {name: installed[name] for name in PACKAGES if name in installed},
    }


def store(config, results):
    """Stores the results of each file whose tests all passed, even if others failed or the run was interrupted."""
    left_out = {Path(test.partition("::")[0]).name for test in unfinished}

    def is_complete(row):
        """A row of a part, such as "Whole job: caching", goes with its case."""
        return row["file"] not in left_out and not any(
            (file, device) == (row["file"], row["device"]) and re.match(f"{re.escape(case)}($|[:,] )", row["case"])
            for file, case, device in deselected
        )

    measured = {
        "rows": list(filter(is_complete, results)),
        "figures": [
            {"file": file, "case": title, "contenders": values}
            for (file, title), values in figures.items()
            if file not in left_out and (file, None, None) not in deselected
        ],
    }
    files = {row["file"] for part in measured.values() for row in part}
    in_part = config.getoption("--headlines") or config.getoption("--device") or any("::" in a for a in config.args)
    whole_files = set() if in_part else files - {file for file, _, _ in deselected}
    path, run = config.getoption("--results"), datetime.now(timezone.utc).isoformat(timespec="seconds")
    stored.save(path, stored.merged(stored.load(path), run, machine(config), measured, whole_files))
    return f"stored in {path}: {sorted(files)}; not stored, since a test failed or did not run: {sorted(left_out)}"


def pytest_terminal_summary(terminalreporter, config):
    results = list(rows())
    for row in results:
        place = "the stand-in (not a GPU)" if cuda_standin.active() and row["device"] == "cuda" else row["device"]
        terminalreporter.section(f"{row['case']} on {place}", sep="-")
        for name, measured in row["contenders"].items():
            line = f"{name:<20}{measured['ms']:>10.4g} ms"
            if ours := row["contenders"].get("fastcore"):
                line += f"{measured['ms'] / ours['ms']:>9.2f}x fastcore"
            if "host_ms" in measured:
                line += f"    host {measured['host_ms']:>8.4g} ms, device {measured['device_ms']:>8.4g} ms"
            terminalreporter.line(line + (f"{measured['peak_mb']:>10.1f} MB" if "peak_mb" in measured else ""))
    for (_, title), values in figures.items():
        terminalreporter.line(f"{title}: " + ", ".join(f"{name} {value}" for name, value in values.items()))
    if not select.extension():
        terminalreporter.line("Measured WITHOUT the C++ extension, which slows fastcore's rows.")
    if config.getoption("--results") and (results or figures):
        terminalreporter.line(store(config, results))
