"""Says whether the installed code of another library is code that fastcore was compared with.

`python -m tools.upstream` writes a table for each library in `compared/`. A column is a release, and a row has a root's
fingerprints. Two more rows list the modules that were read for those, and a hash of their files.
"""

from __future__ import annotations

import csv
import functools
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

from fastcore._compat.versions import release_of
from fastcore._targets.fingerprint import Source

COMPARED = Path(__file__).with_name("compared")
MODULES, FILES = "(modules)", "(files)"
DECLARED: list[Upstream] = []


class Upstream:
    """The classes and functions that a replacement stands for. Declare it when its module is imported.

    What they name in their own library counts too: base classes, helpers and constants, to any depth.

    Args:
        roots: Classes, functions and methods, or paths such as "monai.losses.dice:DiceLoss.forward".
    """

    def __init__(self, *roots: Any) -> None:
        self.roots = [root if isinstance(root, str) else f"{root.__module__}:{root.__qualname__}" for root in roots]
        DECLARED.append(self)

    @functools.cached_property
    def reason(self) -> str | None:
        """Why the stock code must run, in words that can follow "as". None if the code is known."""
        for root in self.roots:
            name = root.partition(":")[2]
            try:
                if not (library := installed(library_of(root))).was_compared(root):
                    return f"{name} in {library.name} {library.version} is not code that fastcore was compared with"
            except (ImportError, OSError, SyntaxError, ValueError) as error:
                return f"the source or the version of {name} cannot be read ({error})"
        return None


class Library:
    """An installed library, beside the last recorded release that is not newer.

    Another release with the same code would not do, since some replacements follow the version (`_compat.releases`).
    """

    def __init__(self, name: str) -> None:
        module: Any = importlib.import_module(name)
        self.name, self.source = name, Source(Path(module.__path__[0]))  # a namespace package has no __file__
        self.version = str(getattr(module, "__version__", None) or importlib.metadata.version(name))
        columns = [row for release, row in recorded(name).items() if release_of(release) <= release_of(self.version)]
        self._recorded = record = columns[-1] if columns else {}
        self._has_same_files = bool(record) and self.source.hash_of_files(record[MODULES].split()) == record[FILES]

    def was_compared(self, root: str) -> bool:
        fingerprint = self._recorded.get(root)
        return bool(fingerprint) and (self._has_same_files or self.source.fingerprint(root)[0] == fingerprint)


installed = functools.cache(Library)


def recorded(library: str) -> dict[str, dict[str, str]]:
    """The library's table, by release and then by row. The oldest release is first."""
    if not (path := COMPARED / f"{library}.csv").exists():
        return {}
    names, *columns = zip(*csv.reader(path.read_text(encoding="utf-8").splitlines()), strict=True)
    return {release: dict(zip(names[1:], cells, strict=True)) for release, *cells in columns}


def library_of(root: str) -> str:
    return root.partition(":")[0].partition(".")[0]


def check_all() -> None:
    """Check now the declarations whose libraries are in use, so that each child process need not."""
    for upstream in list(DECLARED):
        if "reason" not in vars(upstream) and all(library_of(root) in sys.modules for root in upstream.roots):
            upstream.reason  # noqa: B018
