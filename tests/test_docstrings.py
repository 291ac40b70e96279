"""The docstrings that an editor shows to users."""

import dataclasses
import doctest
import importlib
import inspect
import re

import pytest

from tests.support import ROOT
from tests.test_public_api import ours, public_values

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


def methods(kind):
    """Its own public ones. One that overrides another library's may leave the docstring to that library."""
    for key in dir(kind):
        method = getattr(kind, key, None)
        overrides = any(hasattr(base, key) for base in kind.__mro__ if not ours(base))
        if inspect.isroutine(method) and ours(method) and not key.startswith("_") and (method.__doc__ or not overrides):
            yield key, getattr(method, "__func__", method)


def public_callables():
    """Each under the first of its names."""
    names = {}
    for name, value in public_values():
        if inspect.isclass(value) or inspect.isroutine(value):
            names.setdefault(value, name)
        kind = value if inspect.isclass(value) else type(value)
        for key, method in methods(kind) if ours(kind) else ():
            names.setdefault(method, f"{name}.{key}")
    return {name: value for value, name in names.items() if ours(value)}


def missing_sections(value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        return [] if value.__doc__ else ["a docstring"]
    signature = inspect.signature(value)
    # A class inherits no docstring here: its base's would describe the base.
    text = (value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)) or ""
    is_record = inspect.isclass(value) and (dataclasses.is_dataclass(value) or issubclass(value, tuple))
    needed = {}
    if set(signature.parameters) - {"self", "cls"}:
        needed["Args:"] = r"^ *(Args|Attributes):$" if is_record else r"^ *Args:$"
    if not inspect.isclass(value) and signature.return_annotation not in (None, "None"):
        needed["Returns:"] = r"^ *(Returns|Yields):$"
    if inspect.isclass(value) and not is_record:
        needed["Example:"] = r"^ *Examples?:$(?s:.*)>>> "
    return [section for section, pattern in needed.items() if not re.search(pattern, text, re.MULTILINE)]


def test_each_public_callable_documents_its_arguments_and_result_and_each_class_has_an_example():
    missing = {name: missing_sections(value) for name, value in public_callables().items()}
    lines = [f"{name} lacks {' and '.join(sections)}" for name, sections in missing.items() if sections]
    assert not lines, "\n".join(lines)
