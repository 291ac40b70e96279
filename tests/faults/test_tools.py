"""The commands behind `make sanitize` and `make aarch64`, as far as they can be checked without their long builds."""

import shutil
import sys

import pytest

from tests.support import run


@pytest.mark.parametrize(
    ("tool", "words"), [("sanitize", "needs Linux and g++"), ("aarch64", "qemu-aarch64 not found")]
)
def test_a_missing_program_is_named(tmp_path, tool, words):
    done = run(sys.executable, "-m", f"tools.{tool}", env={"PATH": str(tmp_path), "CXX": "g++"}, check=False)
    assert done.returncode == 1
    assert words in done.stderr


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_aarch64_runner_fits_the_loops_headers():
    done = run("c++", "-std=c++17", "-fsyntax-only", "-Icsrc", "tools/aarch64/runner.cpp", check=False)
    assert done.returncode == 0, done.stderr
