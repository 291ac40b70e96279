"""Compares fastcore with the installed releases of the libraries whose code it replaces, and records their code.

The comparisons run as though the installed code were recorded, so that the replacements run and not the stock code.
"""

from __future__ import annotations

import argparse
import csv
import importlib
import importlib.util
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fastcore import _targets
from fastcore._compat.versions import release_of
from fastcore._targets import upstream

ROOT = Path(__file__).parent.parent
ENDS = {"oldest": 0, "newest": -1}
CORE = ("monai", "torch")
SELECTION = ("-m", "comparison", "--hypothesis-profile", "fast")

Column = dict[str, str]


def declared_roots() -> dict[str, list[str]]:
    """The roots of all the replacements whose libraries are installed, by library."""
    for folder in pkgutil.iter_modules(_targets.__path__, f"{_targets.__name__}."):
        package = importlib.import_module(folder.name)
        if folder.ispkg and all(importlib.util.find_spec(name.partition(".")[0]) for name in package.WAITS_FOR):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)
    roots: dict[str, list[str]] = {}
    for root in sorted({root for declaration in upstream.DECLARED for root in declaration.roots}):
        roots.setdefault(upstream.library_of(root), []).append(root)
    return {name: names for name, names in roots.items() if importlib.util.find_spec(name)}


def column_of(library: upstream.Library, roots: list[str]) -> Column:
    found = {root: library.source.fingerprint(root) for root in roots}
    modules = sorted(set().union(*(modules for _, modules in found.values())))
    summary = {upstream.MODULES: " ".join(modules), upstream.FILES: library.source.hash_of_files(modules)}
    return summary | {root: fingerprint for root, (fingerprint, _) in found.items()}


def write_table(name: str, release: str, column: Column) -> None:
    """Add or replace one release. A root that nothing declares any longer goes."""
    columns = dict(sorted((upstream.recorded(name) | {release: column}).items(), key=lambda item: release_of(item[0])))
    with (upstream.COMPARED / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
        rows = ([row, *(each.get(row, "") for each in columns.values())] for row in column)
        csv.writer(file, lineterminator="\n").writerows([["code", *columns], *rows])


def compare(is_recording: bool, pytest_arguments: list[str]) -> int:
    columns = {}
    for name, roots in declared_roots().items():
        library = upstream.installed(name)
        new = [root for root in roots if not library.was_compared(root)]
        print(f"{name} {library.version}: {len(new)} of {len(roots)} roots are not recorded", *new, sep="\n  ")
        columns[name, ".".join(map(str, release_of(library.version)))] = column_of(library, roots)
    tables = upstream.COMPARED
    with tempfile.TemporaryDirectory() as folder:
        upstream.COMPARED = shutil.copytree(tables, Path(folder, "compared"))
        for (name, release), column in columns.items():
            write_table(name, release, column)
        upstream.installed.cache_clear()
        status = int(pytest.main([str(ROOT / "tests"), "-q", *SELECTION, *pytest_arguments]))
    upstream.COMPARED = tables
    for (name, release), column in columns.items() if is_recording and not status else ():
        write_table(name, release, column)
        print(f"recorded {name} {release}")
    return status


def installed_apart(requirement: str) -> Path:
    """Install a release in a folder of its own. Only torch brings its dependencies, which it pins."""
    folder = ROOT / "build" / "upstream" / re.sub(r"\W+", "-", requirement)
    if not folder.exists():
        dependencies = [] if requirement.startswith("torch") else ["--no-deps"]
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(folder), *dependencies]
        subprocess.run([*command, requirement], check=True)
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.upstream", description=__doc__, allow_abbrev=False)
    parser.add_argument("--record", action="store_true", help="record the fingerprints if every comparison passes")
    parser.add_argument(
        "--with",
        dest="requirements",
        action="append",
        default=[],
        metavar="RELEASE",
        help="use this in place of the installed one: such as monai==1.6.0, or the oldest or newest recorded",
    )
    flags, pytest_arguments = parser.parse_known_args()
    if flags.record and pytest_arguments:
        parser.error(f"--record runs every comparison, so it takes none of pytest's arguments; got {pytest_arguments}")
    if not flags.requirements:
        return compare(flags.record, pytest_arguments)
    requirements = []
    for given in flags.requirements:
        ends = [f"{name}=={list(upstream.recorded(name))[ENDS[given]]}" for name in CORE] if given in ENDS else []
        requirements += ends or [given]
    path = os.pathsep.join(map(str, [*map(installed_apart, requirements), ROOT]))
    command = [sys.executable, "-m", "tools.upstream", *["--record"] * flags.record, *pytest_arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}).returncode


if __name__ == "__main__":
    sys.exit(main())
