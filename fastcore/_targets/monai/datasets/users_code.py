"""Tells the user's own code from a library's, and finds the variables that it uses."""

from __future__ import annotations

import functools
import sys
import sysconfig
import types
from typing import Any

INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


@functools.cache
def library_version(module: str | None) -> str | None:
    """The version of the installed package that a module is in. None for the user's own code."""
    top = sys.modules.get((module or "builtins").partition(".")[0])
    if top is None or top.__name__ in ("__main__", "__mp_main__"):
        return None
    file = getattr(top, "__file__", None)
    if top.__name__ in sys.stdlib_module_names or top.__name__ in ("monai", "torch", "numpy"):
        return str(vars(top).get("__version__", ""))
    # A package that states no version can change unannounced, so its code is read like the user's.
    version = vars(top).get("__version__")
    return str(version) if version and file and (file.startswith(INSTALLED) or "site-packages" in file) else None


@functools.cache
def is_users(module: str | None) -> bool:
    return library_version(module) is None and not (module or "").startswith("fastcore.")


def external_variables(function: types.FunctionType) -> dict[str, Any]:
    """The variables that a function takes from its closure and its module, or from the user's other modules."""
    names, codes = set[str](), [function.__code__]
    for code in codes:
        names.update(code.co_names)
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    found = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    modules = [value for value in found.values() if isinstance(value, types.ModuleType)]
    for module in modules:
        if library_version(module.__name__) is None:
            used = {f"{module.__name__}.{name}": vars(module)[name] for name in sorted(names & vars(module).keys())}
            modules += [v for v in used.values() if isinstance(v, types.ModuleType) and v not in modules]
            found |= used
    return found
