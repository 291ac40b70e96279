"""Lets a stored pickle find a class under the path that it had in an earlier release.

Python imports a module's packages before the module. So each package that has lost a module imports this one, which
then stands in for what is gone. A module that still exists, and has lost a class, imports that class itself.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# From "module" to "module" for all of its names, or from "module:name" to "module:name" for one.
MOVED = {
    "fastcore._backends.schedule": "fastcore._ops.step.schedule",
    "fastcore._backends.select": "fastcore.backend",
    "fastcore.data._augment.batch": "fastcore._lazy.explain",
    "fastcore.data._augment.lookup:Voxels": "fastcore._lazy.voxel_index:VoxelIndex",
    "fastcore.data._random_state": "fastcore.data._resuming.random_state",
    "fastcore.data._storage": "fastcore._targets.monai.datasets.storage",
}


def _find(module: str, name: str) -> Any:
    if path := MOVED.get(f"{module}:{name}"):
        return pkgutil.resolve_name(path)
    if module in MOVED and not name.startswith("__"):
        return pkgutil.resolve_name(f"{MOVED[module]}:{name}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Importer:
    """Makes the modules of `MOVED`, and their packages. It is asked last, so only about those that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_old = any(f"{old.partition(':')[0]}.".startswith(f"{name}.") for old in MOVED)
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find, module.__name__)


sys.meta_path.append(_Importer())
