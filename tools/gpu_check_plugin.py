"""The pytest plugin of `make gpu-check`. It orders the tests, takes one process's share, and logs each outcome."""

from __future__ import annotations

import collections
import json
from pathlib import Path

import pytest

from tools import cuda_standin

REHEARSED_EXAMPLES = 5  # of each Hypothesis test


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="append a line of JSON to this file as each test starts and ends")
    parser.addoption("--share", default="0/1", help="INDEX/COUNT: run only this process's part of the tests")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Outcomes(config.getoption("--outcomes")))
    if not config.getoption("--headlines", False):
        from hypothesis import Phase, settings

        # Shrinking one failure would compile kernels until the stage's time was up.
        examples = REHEARSED_EXAMPLES if cuda_standin.active() else settings().max_examples
        settings.register_profile("gpu", settings(), phases=[Phase.explicit, Phase.generate], max_examples=examples)
        settings.load_profile("gpu")


@pytest.hookimpl(trylast=True)  # after -m and -k
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """One case of each test comes first, so that a run that is cut short has still tried everything."""
    if config.getoption("--headlines", False):  # benchmarks take turns, in their own order
        return
    index, count = map(int, config.getoption("--share").split("/"))
    seen: collections.Counter[str] = collections.Counter()
    is_repeat = {}
    for item in items:
        test = item.nodeid.partition("[")[0]
        is_repeat[item], seen[test] = seen[test] > 0, seen[test] + 1
    items[:] = sorted(items, key=is_repeat.__getitem__)[index::count]


class Outcomes:
    """A test's last line is its outcome. So one that crashes its process stays "running", and the rest "waiting"."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, test: str, outcome: str, detail: str = "") -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"test": test, "outcome": outcome, "detail": detail}) + "\n")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.write(report.nodeid, "failed", report.longreprtext)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self.write(item.nodeid, "waiting")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.write(nodeid, "running")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            self.write(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))
        elif report.failed or report.when == "call":
            self.write(report.nodeid, "failed" if report.failed else "passed", report.longreprtext)
