"""A hash of another library's class or function, with all of that library's code that it can reach.

It reads the source and runs none of it. Comments, docstrings, annotations and layout do not count.
"""

from __future__ import annotations

import ast
import functools
import importlib.util
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "type_params", "ctx", "kind", "simple"}
_UNCALLED = {"__repr__", "__str__", "__dir__"}  # a class's other special methods are reached with it
_CALLED_BY_TORCH = {"forward", "backward"}  # of a module or an autograd function
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Source:
    """The source of the library whose top-level package is in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file, self.bindings = functools.cache(self._file), functools.cache(self._bindings)
        self.summary = functools.cache(self._summary)

    def fingerprint(self, root: str) -> tuple[str, set[str]]:
        """The hash of a path such as "monai.losses.dice:DiceLoss.forward", and the modules that were read for it.

        In torch, where everything reaches everything, only the root's subpackage counts, such as `torch.optim`.
        """
        module, _, name = root.partition(":")
        title, _, method = name.partition(".")
        reach = _Reach(self, ".".join(module.split(".")[: 2 if self.folder.name == "torch" else 1]))
        reach.mention(method)
        reach.follow(f"{module}.{title}", is_whole=not method)
        return xxhash.xxh3_64_hexdigest("\n".join(sorted(reach.texts)).encode()), reach.modules

    def hash_of_files(self, modules: Iterable[str]) -> str:
        """A hash of their bytes, which takes far less time than a fingerprint."""
        files = map(self.file, modules)
        return xxhash.xxh3_64_hexdigest(b"\0".join(file.read_bytes() if file else b"" for file in files))

    def _file(self, module: str) -> Path | None:
        library, *parts = module.split(".")
        path = self.folder.joinpath(*parts)
        files = (path / "__init__.py", path.with_suffix(".py")) if library == self.folder.name else ()
        return next((file for file in files if file.is_file()), None)

    def _bindings(self, module: str) -> dict[str, list[ast.AST | str]]:
        """For each global name, the statements that give it its value, or the dotted name that it is imported from."""
        file, names = self.file(module), defaultdict(list)
        for statement in ast.parse(file.read_bytes()).body if file else ():
            for name, binding in self._bound(module, statement):
                names[name].append(binding)
        return dict(names)

    def _bound(self, module: str, statement: ast.AST) -> Iterator[tuple[str, ast.AST | str]]:
        if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
            yield statement.name, statement
            return
        for node in ast.walk(statement):
            yield from self._imported(module, node)
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                yield node.name, statement
            elif isinstance(getattr(node, "ctx", None), ast.Store):  # also `table[key] = ...` and `Class.name = ...`
                yield _dotted(getattr(node, "value", node)).partition(".")[0], statement

    def _imported(self, module: str, node: ast.AST) -> Iterator[tuple[str, str]]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                library = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (library, library)
        elif isinstance(node, ast.ImportFrom):
            package = module if str(self.file(module)).endswith("__init__.py") else module.rpartition(".")[0]
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((alias.asname or alias.name, f"{origin}.{alias.name}") for alias in node.names)

    def _summary(self, module: str, code: ast.AST) -> _Summary:
        names, attributes = set(), set()

        def text(node: Any) -> str:
            """Unlike `ast.dump`, it is the same in every version of Python."""
            if isinstance(node, list):
                return ",".join(filter(None, map(text, node)))
            if not isinstance(node, ast.AST):
                return "" if node is None else ascii(node)
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
                return ""
            if isinstance(node, ast.AnnAssign) and node.value is None:
                return ""
            if isinstance(node, ast.JoinedStr):  # some versions add empty pieces
                return f"f({text([piece for piece in node.values if getattr(piece, 'value', None) != ''])})"
            if isinstance(node, (ast.Name, ast.Attribute)) and (name := _dotted(node)):
                names.add(f"{module}.{name}")
            names.update(origin for _, origin in self._imported(module, node))
            attributes.add(getattr(node, "attr", getattr(node, "id", None)))
            if isinstance(node, ast.Constant) and isinstance(node.value, str):  # as for `getattr`
                attributes.add(node.value)
            fields = ((field, text(value)) for field, value in ast.iter_fields(node) if field not in _IGNORED_FIELDS)
            kind = type(node).__name__.removeprefix("Ann")  # an annotated assignment has a `target`, and no `targets`
            return f"{kind}({','.join(field.removesuffix('s') + '=' + value for field, value in fields if value)})"

        whole = text(code)
        return _Summary(whole and xxhash.xxh3_64_hexdigest(whole.encode()), names, attributes)


class _Summary(NamedTuple):
    hash: str
    names: set[str]  # the dotted names that the code may use
    attributes: set[Any]


def _dotted(node: ast.AST) -> str:
    """Such as "monai.utils.first", or nothing for an expression that does not start with a name."""
    if isinstance(node, ast.Attribute):
        return (start := _dotted(node.value)) and f"{start}.{node.attr}"
    return _dotted(node.value) if isinstance(node, ast.Subscript) else getattr(node, "id", "")


class _Reach:
    """Collects code by name. A class brings its special methods, and those whose name any reached code uses."""

    def __init__(self, source: Source, scope: str) -> None:
        self.source, self.scope = source, f"{scope}."
        self.texts: set[str] = set()
        self.modules: set[str] = set()
        self.seen: set[Any] = set()
        self.mentioned = set(_CALLED_BY_TORCH)
        self.methods: dict[str, list[tuple[str, str, ast.AST]]] = defaultdict(list)  # that wait for a mention

    def follow(self, dotted: str, is_whole: bool = False) -> None:
        """Reach what a dotted name means. `is_whole` takes all the methods of a class and of its bases."""
        if (dotted, is_whole) in self.seen:
            return
        self.seen.add((dotted, is_whole))
        module, *chain = dotted.split(".")
        while len(chain) > 1 and self.source.file(f"{module}.{chain[0]}"):
            module = f"{module}.{chain.pop(0)}"
        if chain in ([], ["__version__"]) or not f"{module}.".startswith(self.scope) or not self.source.file(module):
            return
        self.modules.add(module)
        (name, *rest), bindings = chain, self.source.bindings(module)
        for binding in bindings.get(name) or [str(star)[:-1] + name for star in bindings.get("*", [])]:
            if isinstance(binding, ast.ClassDef):
                self._take_class(module, binding, is_whole)
            elif not isinstance(binding, str):
                self._take(module, "", binding)
            elif binding.startswith(self.scope) or self.scope.startswith(f"{binding}."):
                self.follow(".".join([binding, *rest]), is_whole)
            else:
                self.texts.add(f"{name} is {binding}")

    def mention(self, name: str) -> None:
        self.mentioned.add(name)
        for method in self.methods.pop(name, []):
            self._take(*method)

    def _take_class(self, module: str, node: ast.ClassDef, is_whole: bool) -> None:
        self.texts.add(f"{node.name}{[_dotted(base) for base in node.bases]}")
        for base in node.bases:
            self.follow(f"{module}.{_dotted(base)}", is_whole)
        for member in (*node.decorator_list, *node.keywords, *node.body):
            name = member.name if isinstance(member, _FUNCTIONS) else None
            if name is None or is_whole or name in self.mentioned or (name[:2] == "__" and name not in _UNCALLED):
                self._take(module, node.name, member)
            else:
                self.methods[name].append((module, node.name, member))

    def _take(self, module: str, owner: str, code: ast.AST) -> None:
        if code not in self.seen:
            self.seen.add(code)
            summary = self.source.summary(module, code)
            self.texts.update([f"{owner} {summary.hash}"] if summary.hash else [])
            for name in summary.names:
                self.follow(name)
            for attribute in summary.attributes - self.mentioned:
                self.mention(attribute)
