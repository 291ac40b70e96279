"""Only fastcore/_compat/ may use another library's private names, since any release can change them."""

import ast
import functools
import importlib
import inspect
import re

import pytest

from tests.support import ROOT

SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted({*ROOT.glob("fastcore/**/*.py"), *ROOT.glob("kernels/*.py")})
}
CHECKED = [name for name in SOURCES if not name.startswith(("fastcore/_compat/", "fastcore/kernels/"))]
NAMED_TUPLE_API = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}

parse = functools.cache(ast.parse)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_names(tree):
    """The names that the code gives to its own functions, classes, variables, imports and attributes of `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()) | ast.alias(_, str(name)):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name


def root_name(node):
    """The `a` of `a.b.c`, or None for any other expression."""
    return root_name(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def foreign_private_names(source, own_names):
    """Private names that are imported from another library, read from its modules, or not defined by fastcore."""
    nodes, imported, found = list(ast.walk(parse(source))), set(), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = [*filter(None, (getattr(node, "module", None) or "").split(".")), *alias.name.split(".")]
            if parts[0] != "fastcore":
                imported.add(alias.asname or alias.name.split(".")[0])
                found.update(parts)
    for node in nodes:
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(str(name)), *_]
            ) if is_private(name):
                is_ours = ast.unparse(owner) == "torch.ops.fastcore"
                if not is_ours and (name not in own_names or root_name(owner) in imported):
                    found.add(name)
    return set(filter(is_private, found)) - NAMED_TUPLE_API


@functools.cache
def private_members(cls):
    """The private methods and attributes that a class's source mentions."""
    try:
        return set(filter(is_private, re.findall(r"(?:self\.|def )(\w+)", inspect.getsource(cls))))
    except (OSError, TypeError):  # a class written in C
        return set()


def inherited_private_names(path):
    """Private members of another library's classes that a subclass in this file overrides, sets or reads."""
    classes = [node for node in parse(SOURCES[path]).body if isinstance(node, ast.ClassDef) and node.bases]
    for node in classes:
        module = importlib.import_module(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
        bases = [base for base in getattr(module, node.name).__mro__ if not base.__module__.startswith("fastcore")]
        used = {member.name for member in node.body if isinstance(member, ast.FunctionDef)}
        used.update(re.findall(r"(?:self|super\(\))\.(\w+)", ast.unparse(node)))
        yield from used & set().union(*map(private_members, bases))


def test_private_names_stay_in_compat():
    own_names = {"_C"}.union(*(defined_names(parse(source)) for source in SOURCES.values()))
    found = {
        path: sorted({*foreign_private_names(SOURCES[path], own_names), *inherited_private_names(path)})
        for path in CHECKED
    }
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from torch.nn.modules.loss import _Loss", {"_Loss"}),
        ("import torch._dynamo as dynamo", {"_dynamo"}),
        ("import torch; torch._C.x()", {"_C"}),
        ("import os; os.environ._data", {"_data"}),
        ("tensor._is_zerotensor()", {"_is_zerotensor"}),
        ("getattr(module, '_forward_hooks', None)", {"_forward_hooks"}),
        ("from fastcore._ops import extension; extension._C; spec._replace(); loss._data; x.__dict__", set()),
    ],
)
def test_the_check_sees_each_kind_of_use(source, expected):
    assert foreign_private_names(source, own_names={"_C", "_data"}) == expected
