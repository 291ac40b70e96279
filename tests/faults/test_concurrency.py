"""Every op gives the same bits on several threads at once, and in forked and spawned workers."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastcore import backend as backends
from tests.faults.memory import on_the_best_isa
from tests.faults.ops import OPS
from tests.support import using_threads


@pytest.fixture(autouse=True)
def two_threads():
    """Whatever the machine has, so that a thread pool exists to be shared or forked."""
    with using_threads(2):
        yield


def same(found, expected):
    return all(torch.equal(a, b) for a, b in zip(found, expected, strict=True))


@on_the_best_isa
@pytest.mark.parametrize("name", OPS)
def test_threads_do_not_disturb_each_other(backend, name):
    op = OPS[name]
    # Each thread has its own sizes and values, so that shared working memory would show. One is used by two.
    jobs = [op.inputs(op.large + extra) for extra in (0, 1, 37)]
    jobs.append(jobs[0])
    start = threading.Barrier(len(jobs))

    def repeat(inputs):
        start.wait()
        return [op.run(*inputs) for _ in range(5)]

    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(repeat, jobs))
    for inputs, rounds in zip(jobs, results, strict=True):
        expected = op.run(*inputs)
        assert all(same(found, expected) for found in rounds)


def run_all(jobs):
    results = {name: OPS[name].run(*map(torch.from_numpy, inputs)) for name, inputs in jobs.items()}
    return {name: [t.numpy() for t in result] for name, result in results.items()}, backends.explain()


def run_all_after_a_fork(jobs):
    # torch's own ops would hang on two threads. The extension is still told of two, as in a plain worker.
    torch.set_num_threads(1)
    torch.get_num_threads = lambda: 2
    return run_all(jobs)


@on_the_best_isa
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("method", "work"), [("fork", run_all_after_a_fork), ("spawn", run_all)])
def test_a_worker_gets_what_its_parent_does(backend, method, work):
    jobs = {name: [t.numpy() for t in op.inputs(op.large)] for name, op in OPS.items()}
    expected, _ = run_all(jobs)
    with multiprocessing.get_context(method).Pool(1) as pool:
        found, choices = pool.apply_async(work, [jobs]).get(600)
    assert {choice.backend for choice in choices.values()} == {"cpp"}
    for name in OPS:
        assert same(*(map(torch.from_numpy, side[name]) for side in (found, expected))), name
