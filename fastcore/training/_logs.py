"""A run's log and folder."""

from __future__ import annotations

import logging
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from fastcore._config import ConfigError, lookup

_SPECIAL = str.maketrans(dict.fromkeys("|@#!¡·$€%&()=?¿^*;:,¨´><+", "_"))  # noqa: RUF001
_NOT_IN_A_NAME = re.compile(r'[/\\\x00-\x1f:*?"<>|]' if sys.platform == "win32" else r"[/\\\x00-\x1f]")

_handlers: list[logging.Handler] = []


def clean_str(s: str) -> str:
    """The text with ``_`` in place of each of a fixed set of punctuation marks. Slashes and dots stay."""
    return s.translate(_SPECIAL)


def create_logger(
    cfg: Any, cfg_path: str | os.PathLike[str], phase: str = "train", rank: int = -1
) -> tuple[logging.Logger, str, str] | tuple[None, None, None]:
    """The root logger, writing to the console and a file, and the run's output and TensorBoard folders.

    Both are ``LOG_DIR/DATASET.DATASET/MODEL.NAME/<config stem>_<YYYY-MM-DD-HH-MM>``. A later call moves the log to
    its own file. Ranks above 0 get three ``None``.
    """
    root = lookup(cfg, "LOG_DIR")
    if not isinstance(root, (str, os.PathLike)):
        raise ConfigError(f"cfg.LOG_DIR must be a folder's path; got {root!r}")
    dataset, model = _name(cfg, "DATASET.DATASET").replace(":", "_"), _name(cfg, "MODEL.NAME")
    if rank > 0:
        return None, None, None
    run = f"{Path(cfg_path).stem}_{time.strftime('%Y-%m-%d-%H-%M')}"
    folder = Path(root).expanduser().joinpath(*map(_component, (dataset, model, run)))
    folder.mkdir(parents=True, exist_ok=True)
    file = logging.FileHandler(folder / _component(f"{run}_{phase}.log"), encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))

    logger = logging.getLogger()
    for handler in _handlers:
        logger.removeHandler(handler)
        handler.close()
    has_console = any(getattr(handler, "stream", None) in (sys.stdout, sys.stderr) for handler in logger.handlers)
    _handlers[:] = [file] if has_console else [file, logging.StreamHandler()]
    for handler in _handlers:
        logger.addHandler(handler)
    logger.setLevel(min(logger.level, logging.INFO))
    return logger, str(folder), str(folder)


def _name(cfg: Any, path: str) -> str:
    value = lookup(cfg, path)
    if not isinstance(value, (str, int, float, os.PathLike)):  # YAML reads a name such as 2017 as a number
        raise ConfigError(f"cfg.{path} must be a name; got {value!r}")
    return str(value)


def _component(name: str) -> str:
    """A name that is one step down from its folder. An empty one adds no step."""
    return _NOT_IN_A_NAME.sub("_", name) if name.strip(".") else "_" * len(name)
