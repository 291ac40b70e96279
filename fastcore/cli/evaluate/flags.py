"""The flags of the `evaluate` command. This module imports no torch, so that --help is quick."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from fastcore.cli.common.flag_types import number


def add_evaluate_command(commands: Any) -> None:
    evaluate = commands.add_parser(
        "evaluate",
        help="score predictions against labels",
        description="Score each prediction against the label of the same name, by Dice, 95th-percentile Hausdorff "
        "distance and surface Dice. Write metrics.json, cases.csv and worst_cases.png.",
        allow_abbrev=False,
    )
    add = evaluate.add_argument
    add("predictions", type=Path, metavar="PREDICTIONS", help="a folder of predicted label maps, or one file")
    add("labels", type=Path, metavar="LABELS", help="a folder of true label maps, or one file")
    add("--out", type=Path, required=True, metavar="DIR", help="where to write the results")
    add("--overwrite", action="store_true", help="replace the results of an earlier evaluation in DIR")
    add(
        "--tolerance",
        type=number(float, "a number of millimetres, 0 or more", lambda x: 0 <= x < math.inf),
        default=1.0,
        metavar="MM",
        help="surfaces this close count as matching, for surface Dice (default: %(default)s)",
    )
    add(
        "--only-predicted",
        action="store_true",
        help="leave out the labels that have no prediction (default: they score 0, and the exit status is 1)",
    )
    add(
        "--dataset",
        type=Path,
        metavar="JSON",
        help="a dataset.json with the classes' names, regions and ignore label (default: the one beside LABELS)",
    )
    add(
        "--match-by-index",
        action="store_true",
        help="compare voxel by voxel, whatever the affines say; for labels whose affine is a placeholder",
    )
    add("--images", type=Path, metavar="DIR", help="the cases' images, to draw behind the worst cases")
