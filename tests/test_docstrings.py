"""The docstrings that an editor shows to users."""

import doctest
import importlib

import pytest

from tests.support import ROOT

SOURCES = [path for path in sorted(ROOT.glob("fastcore/**/*.py")) if ">>>" in path.read_text(encoding="utf-8")]
MODULES = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in SOURCES]
EXAMPLES = {
    found.name: found
    for module in MODULES
    for found in doctest.DocTestFinder().find(importlib.import_module(module))
    if found.examples
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(EXAMPLES[name], out=report.append).failed, "".join(report)
    assert not list(tmp_path.iterdir()), "an example should leave no files behind"


def test_no_example_is_overlooked():
    """doctest passes over a docstring that it cannot reach from its module."""
    written = sum(path.read_text(encoding="utf-8").count(">>> ") for path in SOURCES)
    assert sum(len(found.examples) for found in EXAMPLES.values()) >= written
