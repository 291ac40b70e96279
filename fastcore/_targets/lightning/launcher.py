"""Has Lightning start its other ranks under `python -m fastcore run`. They are new programs, and not our children."""

from __future__ import annotations

from typing import Any

from fastcore._targets.lightning import WAITS_FOR
from fastcore._targets.target import Observer, Reporter


class RankCommand(Observer):
    def intercept(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        result = self.original(*args, **kwargs)
        python, *program = result[0] if isinstance(result, tuple) else result  # with Hydra, it comes with a folder
        command = [python, "-m", "fastcore", "run", *reporter.flags(), *program]
        return (command, *result[1:]) if isinstance(result, tuple) else command


for module in WAITS_FOR:
    RankCommand(f"{module}:_basic_subprocess_cmd")
    RankCommand(f"{module}:_hydra_subprocess_cmd")
