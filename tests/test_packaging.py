"""Installs the package outside the checkout, in each way that users do. pip needs its index for this."""

import json
import os
import shlex
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pybind11
import pytest

from tests.support import ROOT, decathlon, run

pytestmark = pytest.mark.slow

QUICK_COMPILER = {
    "FASTCORE_CXXFLAGS": "-O0",  # speed is not what is tested
    # ccache's stand-ins for the compilers, so that each file is compiled once for all the builds.
    "PATH": f"/usr/lib/ccache{os.pathsep}{os.environ['PATH']}",
    # pip puts its own copy of these headers in a new folder for each build, which would defeat ccache.
    "CPPFLAGS": f"-I{shlex.quote(pybind11.get_include())}",
}
NO_COMPILER = {"CC": "false", "CXX": "false"}
FAST_AI = "from fastcore.foundation import L; print(L(1, 2).map(str)[1])"


class Environment:
    """A virtual environment that borrows torch and the other dependencies from the one running the tests."""

    def __init__(self, folder):
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        venv.create(folder / "venv")
        (self.site,) = (folder / "venv" / "lib").glob("python*/site-packages")
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "fastcore" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (self.site / "borrowed.pth").write_text(f"{borrowed}\n")
        self.data = decathlon(folder / "data")

    def run(self, *arguments, env=None, **options):
        # A checkout on PYTHONPATH would hide the installed package.
        return run(self.python, *arguments, cwd=self.folder, env={"PYTHONPATH": ""} | (env or {}), **options)

    def pip(self, *arguments, **options):
        return self.run("-m", "pip", *arguments, **options)

    def train(self):
        """The backend that a short run reports, and its warnings."""
        done = self.run("-m", "fastcore", "train", self.data, "--out=out", "--overwrite", "--epochs=2", "--device=cpu")
        metrics = json.loads((self.folder / "out" / "metrics.json").read_text())
        assert metrics["epoch_losses"][1] < metrics["epoch_losses"][0]
        return metrics["backend"], [line for line in done.stderr.splitlines() if "warning" in line.lower()]


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository") / "fastcore"
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist", "runs", "site", "venv")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit --no-gpg-sign -m test"):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(repository, tmp_path_factory):
    """The sdist, and the wheel that pip makes when it installs that sdist. So one build serves both."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, repository, cwd=folder)
    (sdist,) = folder.glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=folder, env=QUICK_COMPILER)
    return {"wheel": next(folder.glob("*.whl")), "sdist": sdist}


def test_the_wheel_is_typed_and_stays_in_its_folder(built):
    names = zipfile.ZipFile(built["wheel"]).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"fastcore"}
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "fastcore").rglob("*.py")}
    sources |= {f"fastcore/kernels/{path.name}" for path in (ROOT / "kernels").glob("*.py")}
    assert sources | {"fastcore/py.typed", "fastcore/_C.pyi"} <= set(names)


@pytest.mark.parametrize("source", ["wheel", "git"], ids=["the sdist's wheel", "git"])
def test_it_installs_and_trains(environment, built, repository, source):
    compiler = NO_COMPILER if source == "wheel" else QUICK_COMPILER
    environment.pip("install", built.get(source, f"git+{repository.as_uri()}"), env=compiler)
    assert environment.train() == ("cpp", [])


def test_without_the_extension_it_trains_after_one_warning(environment, built):
    failed = environment.pip("install", "--no-cache-dir", built["sdist"], env=NO_COMPILER, check=False)
    assert failed.returncode
    assert "C++ extension failed to compile" in failed.stderr
    assert "FASTCORE_NO_EXTENSION=1" in failed.stderr

    environment.pip("install", "--no-cache-dir", built["sdist"], env=NO_COMPILER | {"FASTCORE_NO_EXTENSION": "1"})
    backend, (warning,) = environment.train()
    assert backend == "reference"
    assert "C++ extension did not load" in warning


@pytest.mark.parametrize("ours_first", [True, False])
def test_it_shares_its_name_with_fast_ai(environment, built, ours_first):
    for package in [built["wheel"], "fastcore"][:: 1 if ours_first else -1]:
        environment.pip("install", package)
    assert environment.train() == ("cpp", [])
    assert environment.run("-c", FAST_AI).stdout == "2\n"

    ours, theirs = (
        {line.split(",")[0] for line in next(environment.site.glob(f"{name}-*/RECORD")).read_text().splitlines()}
        for name in ("fastcore_train", "fastcore")
    )
    assert {name for name in ours & theirs if "__pycache__" not in name} == {"fastcore/__init__.py"}
    modules = [
        {name.split("/")[1].split(".")[0] for name in names if name[:9] == "fastcore/"} for names in (ours, theirs)
    ]
    assert modules[0] & modules[1] <= {"__init__", "__pycache__"}

    # Either uninstall takes __init__.py along, and the other package lives on without it.
    environment.pip("uninstall", "--yes", "fastcore" if ours_first else "fastcore-train")
    if ours_first:
        assert environment.train() == ("cpp", [])
    else:
        assert environment.run("-c", FAST_AI).stdout == "2\n"
