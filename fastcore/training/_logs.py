"""Creates a run's logger and output folder."""

from __future__ import annotations

import logging
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from fastcore._config import ConfigError, lookup

_PUNCTUATION_TO_UNDERSCORE = str.maketrans(dict.fromkeys("|@#!¡·$€%&()=?¿^*;:,¨´><+", "_"))  # noqa: RUF001
_NOT_IN_A_NAME = re.compile(r'[/\\\x00-\x1f:*?"<>|]' if sys.platform == "win32" else r"[/\\\x00-\x1f]")

_handlers: list[logging.Handler] = []


def clean_str(s: str) -> str:
    """Replace a fixed set of punctuation marks, such as ``:``, ``?`` and ``&``, with ``_``. Slashes and dots stay.

    Args:
        s: the text, such as a stream's URL.

    Returns:
        Text of the same length.
    """
    return s.translate(_PUNCTUATION_TO_UNDERSCORE)


def create_logger(
    cfg: Any, cfg_path: str | os.PathLike[str], phase: str = "train", rank: int = -1
) -> tuple[logging.Logger, str, str] | tuple[None, None, None]:
    """Create a run's folder, and make the root logger write to a file in it and to the console.

    A later call closes that file and logs to a new one.

    Args:
        cfg: a configuration with ``LOG_DIR``, ``DATASET.DATASET`` and ``MODEL.NAME``.
        cfg_path: the configuration's file, whose stem names the run. It is not read.
        phase: the end of the log file's name.
        rank: this process's rank, or -1 outside a process group.

    Returns:
        The root logger, the output folder and the TensorBoard folder. Both folders are
        ``LOG_DIR/DATASET.DATASET/MODEL.NAME/<config stem>_<YYYY-MM-DD-HH-MM>``. Ranks above 0 get three ``None``.
    """
    root = lookup(cfg, "LOG_DIR")
    if not isinstance(root, (str, os.PathLike)):
        raise ConfigError(f"cfg.LOG_DIR must be a folder's path; got {root!r}")
    dataset, model = _config_name(cfg, "DATASET.DATASET").replace(":", "_"), _config_name(cfg, "MODEL.NAME")
    if rank > 0:
        return None, None, None
    run = f"{Path(cfg_path).stem}_{time.strftime('%Y-%m-%d-%H-%M')}"
    folder = Path(root).expanduser().joinpath(*map(_safe_path_component, (dataset, model, run)))
    folder.mkdir(parents=True, exist_ok=True)
    file = logging.FileHandler(
        folder / _safe_path_component(f"{run}_{phase}.log"), encoding="utf-8", errors="backslashreplace"
    )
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


def _config_name(cfg: Any, path: str) -> str:
    value = lookup(cfg, path)
    if not isinstance(value, (str, int, float, os.PathLike)):  # YAML reads a name such as 2017 as a number
        raise ConfigError(f"cfg.{path} must be a name; got {value!r}")
    return str(value)


def _safe_path_component(name: str) -> str:
    """`name` without separators, and not only dots, so that it cannot lead out of its folder. It may be empty."""
    return _NOT_IN_A_NAME.sub("_", name) if name.strip(".") else "_" * len(name)
