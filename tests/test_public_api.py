"""Pins the public names, signatures and flags. After adding one, run `python -m tests.test_public_api`."""

import contextlib
import importlib
import inspect
import io
import pkgutil
import re
from pathlib import Path

import fastcore
from fastcore.cli import main

PINNED = Path(__file__).with_name("public_api.txt")


def modules(package=fastcore):
    for found in pkgutil.iter_modules(package.__path__):
        if not found.name.startswith("_") and found.name != "kernels":
            yield (module := importlib.import_module(f"{package.__name__}.{found.name}"))
            yield from modules(module) if found.ispkg and found.name != "cli" else ()  # only `main` is public there


def ours(value):
    return (getattr(value, "__module__", None) or "").startswith("fastcore")


def own(module, key):
    return not key.startswith("_") and ours(getattr(module, key))


class Named(str):
    __repr__ = str.__str__


def signature(function, inherited=()):
    """Without annotations, which may improve, and without what MONAI's version decides."""
    parameters = [
        p.replace(annotation=p.empty, default=Named(p.default.__name__) if inspect.isroutine(p.default) else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and p.name not in inherited
    ]
    return str(inspect.Signature(parameters))


def members(name, kind):
    base = next(base for base in kind.__mro__ if not ours(base))
    yield f"{name}: a {base.__module__.split('.')[0]}.{base.__name__}"
    for field in getattr(kind, "_fields", getattr(kind, "__dataclass_fields__", ())):
        yield f"{name}.{field}"
    for key in sorted({key for parent in kind.__mro__ if ours(parent) for key in vars(parent)}):
        value = inspect.getattr_static(kind, key)
        if isinstance(value, property) and not key.startswith("_"):
            yield f"{name}.{key}"
        elif inspect.isfunction(value) and (key == "__init__" or not key.startswith("_")):
            borrowed = inspect.signature(getattr(base, key)).parameters if hasattr(value, "__signature__") else ()
            yield f"{name}.{key}{signature(value, borrowed)}"


def public_values():
    """Each full name and its value, but for those that `fastcore.transforms` merely takes from MONAI."""
    for module in modules():
        for key in sorted(getattr(module, "__all__", [key for key in vars(module) if own(module, key)])):
            if module.__name__ != "fastcore.transforms" or own(module, key):
                yield f"{module.__name__}.{key}", getattr(module, key)


def help_text(*command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return shown.getvalue()


def api():
    for name, value in public_values():
        if inspect.isclass(value):
            yield from members(name, value)
        elif callable(value):
            yield name + signature(value)
        else:
            yield from members(name, type(value)) if ours(type(value)) else [name]
    for command in sorted(re.search(r"\{(.*?)\}", help_text())[1].split(",")):
        flags = re.findall(r"^  (?:-\w, )?(--[\w-]+)", help_text(command), re.M)
        yield from (f"fastcore {command} {flag}" for flag in sorted(flags))


def test_the_public_api_is_as_pinned():
    pinned, found = set(PINNED.read_text().splitlines()), set(api())
    assert sorted(pinned - found) == [], "released names and signatures must keep working"
    assert sorted(found - pinned) == [], "record these with python -m tests.test_public_api, or make them private"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in api()))
