"""`python -m fastcore run`, beside `python`. A script that imports no torch starts in a tenth of a second."""

import json
import os
import re
import signal
import sys
import tempfile
import textwrap
import zipfile
from pathlib import Path

import pytest

from fastcore import patch
from fastcore.cli import main
from tests.support import ROOT, run

SELF_PORTRAIT = """
    import atexit, pickle, signal, sys
    class Mine: pass
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine()))).__name__))
    print(sys.argv, sys.path, sys.modules["__main__"].__dict__ is globals(), sorted(globals()))
    print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__), sys.stdout.errors)
    print([signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)], {"torch", "numpy"} & set(sys.modules))
"""
# A shell's background job starts with SIGINT ignored.
INTERRUPTED = """import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.raise_signal(signal.SIGINT)"""
SPAWNING = """
    import multiprocessing
    class Mine: pass
    def make(_): return Mine()
    if __name__ == "__main__":
        for method in ("spawn", "forkserver"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(type(pool.map(make, [0])[0]) is Mine)
"""


def outcome(folder, *command):
    env = {"PYTHONPATH": str(ROOT), "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    done = run(sys.executable, *command, cwd=folder, env=env, check=False)
    return done.returncode, done.stdout, done.stderr


def write(path, code):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(code), encoding="utf-8")


def assert_as_python(folder, *program):
    expected = outcome(folder, *program)
    assert outcome(folder, "-m", "fastcore", "run", "--quiet", *program) == expected
    return expected


@pytest.mark.parametrize("program", [["a b/é.py"], ["-m", "package.module"], ["-mpackage"], ["package"], ["app.zip"]])
def test_a_program_sees_what_it_would_under_python(program, tmp_path):
    for name in ("a b/é.py", "package/module.py", "package/__main__.py"):
        write(tmp_path / name, SELF_PORTRAIT)
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.write(tmp_path / "package/__main__.py", "__main__.py")
    assert assert_as_python(tmp_path, *program, "--check", "-m", "--", "--help", "$HOME")[0] == 0


@pytest.mark.parametrize("start", ["#!/any/python3", "#!/bin/sh\n'''exec' /a/python \"$0\" \"$@\"\n' '''"])
def test_a_console_script_is_found_by_its_name(start, tmp_path):
    write(script := tmp_path / "bin/portrait", start + textwrap.dedent(SELF_PORTRAIT))
    script.chmod(0o755)
    expected = outcome(tmp_path, str(script), "-m", "4")
    assert outcome(tmp_path, "-m", "fastcore", "run", "--quiet", "portrait", "-m", "4") == expected
    assert expected[0] == 0


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("raise SystemExit(3)", 3),
        ("raise SystemExit('words')", 1),
        ("def f():\n  try: 1 / 0\n  except Exception as e: raise KeyError('k') from e\nf()", 1),
        ("def f(:", 1),
        ("import sys\nsys.excepthook = lambda kind, error, tb: print(kind, tb.tb_lineno)\n1 / 0", 1),
        (INTERRUPTED, -signal.SIGINT),
        ("import signal\nsignal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        (SPAWNING, 0),
    ],
)
def test_errors_signals_children_and_the_exit_status(code, status, tmp_path):
    write(tmp_path / "script.py", code)
    assert assert_as_python(tmp_path, "script.py")[0] == status


def test_a_modules_errors(tmp_path):
    write(tmp_path / "module.py", "1 / 0")
    assert [assert_as_python(tmp_path, "-m", name)[0] for name in ("module", "missing")] == [1, 1]


def test_a_script_with_a_spawned_worker_that_fails_in_a_loss(tmp_path):
    """It sets a variable that torch reads at import, and its first import is one of fastcore's."""
    write(
        tmp_path / "train.py",
        """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import fastcore.transforms, monai, torch
        if __name__ == "__main__":
            flip = [monai.transforms.ScaleIntensity(), monai.transforms.RandFlip(1.0)]
            dataset = monai.data.CacheDataset([torch.rand(1, 40, 40)], flip, progress=False)
            (batch,) = monai.data.DataLoader(dataset, 1, multiprocessing_context="spawn")
            print(torch.get_num_threads(), monai.__loader__ is monai.__spec__.loader, type(monai.__loader__).__name__)
            monai.losses.DiceLoss()(batch, batch[..., :2])
        """,
    )
    command = (sys.executable, "-m", "fastcore", "run", "--check", "--no-boxes", "train.py")
    # Not under tmp_path: torch's workers bind a socket in TMPDIR, and hang if its path is over 107 bytes long.
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        done = run(*command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT), "TMPDIR": temporary}, check=False)
        left_behind = list(Path(temporary).glob("fastcore*"))
    traceback, report = done.stderr[done.stderr.index("Traceback") :].split("fastcore replaced (switched off: boxes):")
    assert (done.returncode, done.stdout) == (1, "1 True SourceFileLoader\n")
    assert "AssertionError: ground truth has different shape" in traceback
    assert str(ROOT / "fastcore") not in traceback
    assert len(re.findall(r"DataLoader\(RandFlip\) +1 call +(cold \S+x +)?equal to stock", report)) == 1
    assert "warning" not in report
    assert left_behind == []


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "name a script"),
        (["--check", "-m"], "name a script"),
        (["missing.py"], "there is no script 'missing.py'"),
        (["sh"], "is not a Python script"),
        (["--no-model", "train.py"], "unrecognized arguments: --no-model"),
        (["--json", "missing/report.json", __file__], "needs a file in a folder that exists"),
        (["--check-calls", "0", "train.py"], "expected a positive whole number"),
    ],
)
def test_a_bad_command_line(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *argv])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"), [({"disable": ["model"]}, "Did you mean 'models'"), ({"check": "yes"}, "check must be")]
)
def test_bad_arguments_of_install(options, message):
    with pytest.raises(ValueError, match=message):
        patch.install(**options)


def test_only_the_first_rank_prints_an_ordinary_report(tmp_path):
    write(tmp_path / "script.py", "")
    command = (sys.executable, "-m", "fastcore", "run", tmp_path / "script.py")
    first, second = (run(*command, env={"RANK": rank}).stderr for rank in "01")
    assert first.startswith("fastcore found nothing to replace\ntime: ")
    assert second == ""


@pytest.mark.parametrize("program", [["a/script.py"], ["-m", "a.script"], ["a"], ["a/spawning.py"]])
def test_the_console_script_runs_a_program_as_python_does(program, tmp_path):
    module, function = re.search(r'^fastcore = "(.*):(.*)"', (ROOT / "pyproject.toml").read_text(), re.M).groups()
    write(tmp_path / "bin/fastcore", f"import sys\nfrom {module} import {function}\nsys.exit({function}())")
    for name in ("a/script.py", "a/__main__.py"):
        write(tmp_path / name, SELF_PORTRAIT)
    write(tmp_path / "a/spawning.py", SPAWNING)
    assert outcome(tmp_path, "bin/fastcore", "run", "--quiet", *program) == (expected := outcome(tmp_path, *program))
    assert expected[0] == 0


def test_the_json_is_written_where_it_was_asked_for_also_after_an_error(tmp_path):
    write(tmp_path / "a/script.py", "import os\nos.chdir('a')\nraise SystemExit(3)")
    assert outcome(tmp_path, "-m", "fastcore", "run", "--quiet", "--json", "out.json", "a/script.py") == (3, "", "")
    assert json.loads((tmp_path / "out.json").read_text())["replaced"] == {}


def test_lightning_starts_its_other_ranks_under_run():
    from lightning.fabric.strategies.launchers.subprocess_script import _basic_subprocess_cmd

    python, *program = _basic_subprocess_cmd()
    patch.install(disable=["models"], check=2)
    assert _basic_subprocess_cmd() == [python, "-m", "fastcore", "run", "--no-models", "--check-calls", "2", *program]


@pytest.mark.parametrize("setting", ["pass", "gc.disable()", "gc.set_threshold(0)", "gc.set_threshold(50, 3, 4)"])
def test_an_import_leaves_garbage_collection_as_it_was(setting, tmp_path):
    write(tmp_path / "torchio.py", "import gc\nkept = [[] for _ in range(200_000)]\ngc.during = gc.get_threshold()[0]")
    write(tmp_path / "script.py", f"import gc\n{setting}\nimport torchio\nprint(gc.isenabled(), gc.get_threshold())")
    assert assert_as_python(tmp_path, "script.py")[0] == 0
    write(tmp_path / "script.py", f"import gc\n{setting}\nimport torchio\nprint(gc.during)")
    assert outcome(tmp_path, "-m", "fastcore", "run", "--quiet", "script.py")[1] == "0\n"
