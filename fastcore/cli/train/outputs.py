"""The files that a run writes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fastcore.cli.common.errors import UserError
from fastcore.cli.stored_run.loading import BEST, CHECKPOINT, FORMAT_VERSION, METRICS
from fastcore.training import write_checkpoint

FIGURE = "training.png"


def refuse_earlier_run(folder: Path) -> None:
    if found := [name for name in (CHECKPOINT, BEST, METRICS, FIGURE) if (folder / name).exists()]:
        ways = "--resume to carry on, or --overwrite" if CHECKPOINT in found else "--overwrite"
        raise UserError(f"{folder} already holds {', '.join(found)}; choose another --out, or pass {ways}")


class Checkpoints:
    """Writes checkpoint.pt and best.pt. An earlier run's files stay until the first has been written."""

    def __init__(self, folder: Path, resumed: bool) -> None:
        self.folder, self._outdated = folder, [METRICS, FIGURE] if resumed else [METRICS, FIGURE, BEST]

    def write(self, name: str, contents: dict[str, Any]) -> None:
        try:
            write_checkpoint({"format_version": FORMAT_VERSION, **contents}, self.folder / name)
        except OSError as error:
            raise UserError(f"cannot write {self.folder / name}: {error.strerror}") from None
        while name == CHECKPOINT and self._outdated:
            (self.folder / self._outdated.pop()).unlink(missing_ok=True)
