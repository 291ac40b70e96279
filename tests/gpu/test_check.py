"""`make gpu-check` itself: what it selects, and that it cannot pass without having run on a GPU."""

import sys
import time

import pytest

from tests.support import run
from tools import gpu_check

PASSES = "def test_passes():\n    assert 1 + 1 == 2\n"


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # some take seconds to import

    def outcome(code):
        (path := tmp_path / "test_it.py").write_text(f"import os, pytest\n{code}")
        return gpu_check.run_tests([str(path)], time.monotonic() + 600)

    return outcome


def test_without_a_gpu_it_fails_and_says_so():
    variables = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    done = run(sys.executable, "-m", "tools.gpu_check", env=variables, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "needs an NVIDIA GPU, and nothing was checked" in done.stderr
    assert "finds no CUDA device" in done.stderr


@pytest.mark.parametrize(
    ("code", "passes", "summary"),
    [
        (PASSES, True, "1 passed, 0 failed, 0 not applicable"),
        (PASSES + "def test_it(): pytest.skip('looking would sync')", True, "1 passed, 0 failed, 1 not applicable"),
        (PASSES + "def test_it(): pytest.skip('needs a GPU')", False, "1 skipped (needs a GPU)"),
        (PASSES + "def test_it(): assert 1 == 2", False, "1 passed, 1 failed"),
        (PASSES + "def test_it(): os._exit(0)", False, "0 passed"),
        ("", False, "0 passed"),
    ],
    ids=["passed", "not applicable", "skipped", "failed", "exited", "empty"],
)
def test_a_stage_passes_only_if_all_its_tests_ran(stage, code, passes, summary):
    outcome = stage(code)
    assert outcome[0] is passes
    assert summary in outcome[1]


def test_one_failed_stage_fails_the_check_and_the_others_still_run(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(gpu_check, "_PROBE", "print('a GPU')")
    monkeypatch.setattr(gpu_check, "extension", lambda *_: "found")
    monkeypatch.setattr(gpu_check, "run_stage", lambda name, deadline: (name != "contract", "summary"))
    monkeypatch.setattr(gpu_check, "NEEDED", ("pytest", "an_absent_package"))
    with pytest.raises(SystemExit, match="lacks an_absent_package; this check installs nothing"):
        gpu_check.main()
    monkeypatch.setattr(gpu_check, "NEEDED", ())
    with pytest.raises(SystemExit, match="gpu-check FAILED"):
        gpu_check.main()
    verdicts = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[2:]]
    assert verdicts == [["contract", "FAILED"], ["gpu", "ok"], ["benchmarks", "ok"]]


def test_it_forces_the_backend_and_turns_the_interpreter_off(stage, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("FASTCORE_BACKEND", "reference")
    check = "assert (os.environ['FASTCORE_BACKEND'], os.environ.get('TRITON_INTERPRET')) == ('cuda', None)"
    assert stage(f"def test_it(): {check}")[0]


def test_the_deadline_ends_a_process_that_ignores_an_interrupt(monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE", 0)
    started, start = [], gpu_check.subprocess.Popen
    monkeypatch.setattr(gpu_check.subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    code = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()"
    assert gpu_check.run(["-c", code], time.monotonic() + 1) is None
    assert started[0].wait(600) < 0
    assert gpu_check.run_tests([], time.monotonic()) == (False, "out of time; run this stage by itself")
    assert len(started) == 1


@pytest.mark.slow
def test_it_selects_the_cuda_case_of_each_contract_and_every_gpu_test():
    paths = [*gpu_check.contract_files(), "tests/gpu"]
    lines = run(sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu", *paths).stdout.splitlines()
    tests = [line for line in lines if line.startswith("tests/") and "::" in line]
    files = {test.partition("::")[0].removeprefix("tests/") for test in tests}
    assert files >= {"losses/test_dice.py", "test_metrics.py", "optim/test_adam.py", "optim/test_sgd.py"}
    assert files >= {"data/test_augment.py", "boxes/test_convert.py", "boxes/test_overlap.py", "boxes/test_nms.py"}
    assert files >= {f"gpu/test_{name}.py" for name in ("graph", "no_sync", "large", "streams", "budget")}
    assert [test for test in tests if "cpp-" in test or "[reference" in test] == []
