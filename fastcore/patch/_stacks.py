"""Says what a stack of Python frames is busy with, in the words of the report."""

from __future__ import annotations

import functools
import glob
import os
import re
import sysconfig
from types import FrameType
from typing import NamedTuple

_OURS, _USERS, _PYTHON = "fastcore", "your code", "python"  # whose a frame is, if it is not a library's
_STANDARD_FOLDER = sysconfig.get_path("stdlib")
_CALLING_STOCK = ("call", "replace", "intercept", "stock", "_run_as_main", "run_module_as_main")  # our functions

# The time in these modules belongs to whoever calls them.
_BASIC = re.compile(r"(torch|numpy|monai\.(utils|data\.meta_\w+))\b")
# These run the loop, and the time belongs to whatever they call.
_DRIVERS = re.compile(
    r"(lightning\w*|pytorch_lightning|ignite|accelerate|fire|hydra|click|tqdm|IPython|ipykernel|tornado|traitlets"
    r"|monai\.(engines|bundle|data\.dataset|transforms\.(compose|transform)))\b"
)
_CONTAINERS = ("Compose", "Transform", "Dataset", "Loader")

LOAD_ACTION = "load in workers (num_workers), or prepare once what is not random"
_WAIT_ACTION = "raise num_workers, or prepare once what is not random"
# Each is a pattern of "module:function", then the account, the subject and the action. The first that fits counts.
_KINDS = [
    (re.compile(pattern), account, subject, action)
    for pattern, account, subject, action in [
        (r"(torch\.serialization|safetensors\.\w+):_?save", "checkpoints", "saving checkpoints", "save less often"),
        (r"(torch\.serialization|safetensors\.\w+):_?load", "checkpoints", "loading checkpoints", ""),
        (r"monai\.data\.thread_buffer:", "loaders", "waiting for a ThreadDataLoader", _WAIT_ACTION),
        (r"torch\.utils\.data\.dataloader:.*_try_get_data", "loaders", "waiting for a loader's workers", _WAIT_ACTION),
        (
            r"torch\.utils\.data\.dataloader:.*(_get_iterator|_shutdown_workers)",
            "loaders",
            "starting and stopping a loader's workers",
            "set persistent_workers=True",
        ),
        (r"torch\.nn\.init:|(torch\.nn|monai\.networks)\..*__init__$", "building networks", "building networks", ""),
        (r".*loss.*[:.]forward$", "losses", "stock losses", ""),
        (r"(?!.*(lightning|scheduler)).*optim.*[:.]step$", "optimizers", "stock optimizers", ""),
    ]
]


class Finding(NamedTuple):
    account: str  # its name in the line of times, unless a replaced or timed call encloses it
    subject: str = ""  # its name among what is left. Without one, nothing is left to gain
    detail: str = ""
    action: str = ""


class _Frame(NamedTuple):
    owner: str
    module: str
    function: str  # with its class, from Python 3.11 on

    @property
    def short_name(self) -> str:
        return self.function.partition(".")[0]


def explain(frame: FrameType | None, is_loading: bool) -> Finding | None:
    """It reads no frame's locals, since that would keep them alive.

    Args:
        frame: The innermost.
        is_loading: Whether a batch is being made. The user's data set then answers for the libraries that it calls.
    """
    inner: list[_Frame] = []  # the libraries' frames within the innermost of ours or of the user's; innermost first
    ours = None
    while frame and (owner := _owner(frame.f_code.co_filename, str(frame.f_globals.get("__package__")))) != _USERS:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return Finding("imports")
        if owner == _OURS:
            ours = ours or frame.f_code.co_name
        elif not ours and owner != _PYTHON:
            inner.append(_Frame(owner, str(frame.f_globals.get("__name__")), _function(frame)))
        frame = frame.f_back
    is_transform = any(each.function.endswith("apply_transform") for each in inner)
    if ours and not (is_transform or (inner and ours in _CALLING_STOCK)):
        return Finding(_OURS)
    library = _library(inner, is_transform)
    if frame and not ours and is_loading:
        return _users(frame, library.subject if library else "")
    for pattern, account, subject, action in _KINDS:
        if found := [each for each in inner if pattern.match(f"{each.module}:{each.function}")]:
            return Finding(account, subject, found[-1].short_name if subject.startswith("stock") else "", action)
    if library or not (frame or inner):
        return library
    return _users(frame, "") if frame and not ours else Finding(inner[0].owner, inner[0].owner, inner[0].short_name)


def _library(inner: list[_Frame], is_transform: bool) -> Finding | None:
    frames = [each for each in inner if not _BASIC.match(each.module)]
    if not (called := [each for each in frames if not _DRIVERS.match(each.module)]):
        return Finding(frames[0].owner, frames[0].owner, frames[0].short_name) if frames else None
    owner = called[-1].owner
    own = [each for each in called if each.owner == owner]
    telling = [each for each in own if each.short_name[:1].isupper() and not each.short_name.endswith(_CONTAINERS)]
    # The outermost transform is the one that the user has listed.
    return Finding(owner, owner, (telling or own)[-1 if is_transform else 0].short_name)


def _users(frame: FrameType, library: str) -> Finding:
    function = _function(frame).replace("<module>", "the top level")
    subject = f"{function} in {os.path.basename(frame.f_code.co_filename)}"
    return Finding(_USERS, subject, library or f"line {frame.f_lineno}")


def _function(frame: FrameType) -> str:
    return getattr(frame.f_code, "co_qualname", frame.f_code.co_name)


@functools.lru_cache(4096)
def _owner(path: str, package: str) -> str:
    package = package.partition(".")[0]
    if package in (_OURS, "torch", "monai"):  # which may be installed from a clone
        return package
    if installed := re.search(r"(?:site|dist)-packages[/\\](\w+)", path):
        return installed[1]
    if package and _has_installed_packages(path.rpartition(f"{os.sep}{package}{os.sep}")[0]):  # pip install --target
        return package
    is_generated = path.startswith("<") and path != "<stdin>"
    return _PYTHON if is_generated or path.startswith(_STANDARD_FOLDER) else _USERS


@functools.cache
def _has_installed_packages(folder: str) -> bool:
    return bool(folder and glob.glob("*.dist-info", root_dir=folder))
