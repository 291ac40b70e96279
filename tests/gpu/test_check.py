"""`make gpu-check` itself: what it selects and stores, and that it cannot pass without having run on a GPU."""

import json
import sys
import time

import pytest

from tests.support import run
from tools import cuda_standin, gpu_check
from tools.gpu_check import Verdict

PASSES = "def test_passes():\n    assert 1 + 1 == 2\n"


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # some take seconds to import

    def outcome(code, count=1):
        (path := tmp_path / "test_it.py").write_text(f"import os, pytest\n{code}")
        shares = [[str(path), f"--share={index}/{count}"] for index in range(count)]
        return gpu_check.run_tests(shares, tmp_path / "out", time.monotonic() + 600)

    return outcome


@pytest.fixture
def main(tmp_path, monkeypatch):
    """Runs the command with a GPU's probe and the extension taken as given, and returns its exit status."""
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(gpu_check, "_PROBE", "print('a device')")
    monkeypatch.setattr(gpu_check, "extension", lambda *_: None)
    monkeypatch.setattr(gpu_check, "NEEDED", ())
    monkeypatch.setattr(gpu_check, "run_stage", lambda *_: Verdict(True, "fine"))

    def status(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path), *arguments])
        with pytest.raises(SystemExit) as ended:
            gpu_check.main()
        return ended.value.code

    return status


def test_without_a_gpu_it_fails_and_says_so(tmp_path):
    variables = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    done = run(sys.executable, "-m", "tools.gpu_check", "--out", tmp_path, env=variables, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "needs an NVIDIA GPU, and nothing was checked" in done.stderr
    assert "finds no CUDA device" in done.stderr


@pytest.mark.parametrize(
    ("code", "passes", "summary"),
    [
        (PASSES + "def test_it(): pytest.skip('looking would sync')", True, "1 passed, 0 failed, 1 not applicable"),
        (PASSES + "def test_it(): pytest.skip('needs a GPU')", False, "1 skipped (needs a GPU)"),
        (PASSES + "def test_it(): assert 1 == 2", False, "1 passed, 1 failed"),
        (PASSES + "def test_it(): os._exit(0)", False, "1 passed, 0 failed, 0 not applicable, 1 not run to the end"),
        ("import an_absent_package", False, "0 passed, 1 failed"),
        ("", False, "0 passed"),
    ],
    ids=["not applicable", "skipped", "failed", "crashed", "not collected", "empty"],
)
def test_a_stage_passes_only_if_all_its_tests_ran(stage, code, passes, summary):
    outcome = stage(code)
    assert outcome.passed is passes
    assert summary in outcome.summary


def test_the_processes_share_the_tests_and_start_with_one_case_of_each(stage, tmp_path):
    code = "".join(f"@pytest.mark.parametrize('n', range(3))\ndef test_{name}(n): pass\n" for name in "ab")
    assert stage(code, 2) == (True, "6 passed, 0 failed, 0 not applicable")
    files = [map(json.loads, path.read_text().splitlines()) for path in sorted(tmp_path.glob("out/*.jsonl"))]
    passed = [[entry["test"][-4:] for entry in file if entry["outcome"] == "passed"] for file in files]
    assert passed == [["a[0]", "a[1]", "b[1]"], ["b[0]", "a[2]", "b[2]"]]


def test_a_failed_stage_fails_the_check_and_each_verdict_is_stored_before_the_next_stage(main, monkeypatch, tmp_path):
    stored = []

    def run_stage(name, *_):
        stored.append((tmp_path / "summary.txt").read_text().splitlines()[2:])
        return Verdict(name != "ops", "summary")

    monkeypatch.setattr(gpu_check, "run_stage", run_stage)
    assert main() == 1
    assert list(map(len, stored)) == list(range(len(gpu_check.STAGES)))
    assert [line.split()[:2] for line in stored[2]] == [["ops", "FAILED"], ["training", "ok"]]


def test_a_stage_leaves_time_for_the_later_ones_unless_it_runs_alone(main, monkeypatch):
    given = []

    def run_stage(name, out, deadline, *_):
        given.append(deadline - now)
        return Verdict(True, "")

    now = time.monotonic()
    monkeypatch.setattr(gpu_check.time, "monotonic", lambda: now)
    monkeypatch.setattr(gpu_check, "run_stage", run_stage)
    assert main("ops", "training", "--seconds", "600") == main("ops", "--seconds", "600") == 0
    assert given == pytest.approx([300, 600, 600])


def test_it_names_what_is_missing(main, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "extension", lambda *_: "no compiler")
    main("benchmarks")
    assert "WITHOUT the C++ extension" in capsys.readouterr().out.splitlines()[2]
    monkeypatch.setattr(gpu_check, "NEEDED", ("pytest", "an_absent_package"))
    assert "lacks an_absent_package; this check installs nothing" in main()


def test_a_rehearsal_is_not_called_a_gpu_result(main, monkeypatch, tmp_path):
    monkeypatch.setattr(cuda_standin, "active", lambda: True)
    assert main("ops") == 0
    lines = (tmp_path / "summary.txt").read_text().splitlines()
    assert lines[0].startswith("REHEARSAL, not a GPU result")
    assert lines[-1].startswith("gpu-rehearse passed")


def test_it_turns_the_interpreter_off(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("FASTCORE_BACKEND", "reference")
    assert gpu_check.environment(1).keys().isdisjoint({"TRITON_INTERPRET", "FASTCORE_BACKEND"})


def test_the_deadline_ends_a_process_that_ignores_an_interrupt(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "GRACE", 0)
    started, start = [], gpu_check.subprocess.Popen
    monkeypatch.setattr(gpu_check.subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    code = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()"
    assert gpu_check.run([["-c", code]], [tmp_path / "log"], time.monotonic() + 1) == [None]
    assert started[0].wait(600) < 0
    assert "out of time" in gpu_check.run_tests([[]], tmp_path, time.monotonic()).summary
    assert len(started) == 1


def test_each_gpu_test_file_is_in_one_stage():
    files = [file for stage in gpu_check.STAGES for file in gpu_check.stage_files(stage)]
    assert len(files) == len(set(files))
    here = {f"tests/gpu/{path.name}" for path in gpu_check.ROOT.glob("tests/gpu/test_*.py")}
    assert here - set(files) == {"tests/gpu/test_check.py"}
    assert {"benchmarks/test_dice.py", "benchmarks/test_loader.py"} & set(files) == {"benchmarks/test_dice.py"}


@pytest.mark.slow
def test_it_selects_the_cuda_case_of_each_contract_and_every_gpu_test():
    paths = [*gpu_check.stage_files("contract"), "tests/gpu"]
    lines = run(sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", *paths).stdout.splitlines()
    tests = [line for line in lines if line.startswith("tests/") and "::" in line]
    files = {test.partition("::")[0].removeprefix("tests/") for test in tests}
    assert files >= {"losses/test_dice.py", "test_metrics.py", "optim/test_adam.py", "optim/test_sgd.py"}
    assert files >= {"data/test_augment.py", "boxes/test_convert.py", "boxes/test_overlap.py", "boxes/test_nms.py"}
    assert files >= {f"gpu/test_{name}.py" for name in ("graph", "no_sync", "large", "streams", "budget")}
    assert [test for test in tests if "cpp-" in test or "[reference" in test] == []
