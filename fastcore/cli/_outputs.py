"""The files that a run writes."""

from __future__ import annotations

import io
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from fastcore.cli._errors import UserError

FORMAT_VERSION = 1
CHECKPOINT, METRICS, FIGURE = "checkpoint.pt", "metrics.json", "training.png"


class Outputs:
    """A run's folder. Creating it checks that the run can write there and would destroy nothing unasked."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.folder = folder
        found = [name for name in (CHECKPOINT, METRICS, FIGURE) if (folder / name).exists()]
        if found and not overwrite:
            raise UserError(f"{folder} already holds {', '.join(found)}; choose another --out, or pass --overwrite")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UserError(f"cannot write to the folder {folder}: {error.strerror}") from None

    def checkpoint(self, states: dict[str, Any], epoch: int, config: dict[str, Any]) -> None:
        contents = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, **states, "epoch": epoch, "config": config}, contents)
        self._write(CHECKPOINT, contents.getvalue())
        for name in (METRICS, FIGURE):  # an overwritten run's, which no longer describe the checkpoint
            (self.folder / name).unlink(missing_ok=True)

    def metrics(self, metrics: dict[str, Any]) -> None:
        self._write(METRICS, json.dumps({"format_version": FORMAT_VERSION, **metrics}, indent=2).encode() + b"\n")

    def figure(self, figure: Figure) -> None:
        contents = io.BytesIO()
        figure.savefig(contents, format="png", dpi=120)
        self._write(FIGURE, contents.getvalue())

    def _write(self, name: str, contents: bytes) -> None:
        """Replace the file whole, or leave it as it was."""
        partial = self.folder / f".{name}.{os.getpid()}.partial"
        try:
            with partial.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.folder / name)
        except OSError as error:
            raise UserError(f"cannot write {self.folder / name}: {error.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)
