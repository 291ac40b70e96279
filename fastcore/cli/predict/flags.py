"""The flags of the `predict` command. This module imports no torch, so that --help is quick."""

from __future__ import annotations

from pathlib import Path
from typing import Any


def add_predict_command(commands: Any) -> None:
    predict = commands.add_parser(
        "predict",
        help="segment scans with a trained run",
        description="Segment each scan with a trained run, and write a label map with the scan's name and grid.",
        allow_abbrev=False,
    )
    add = predict.add_argument
    add("run", type=Path, metavar="RUN", help="the --out folder of the train command, or one of its checkpoints")
    add("images", type=Path, metavar="IMAGES", help="a scan, a folder of scans, or a folder of DICOM files")
    add("--out", type=Path, required=True, metavar="DIR", help="where to write the label maps")
    add_exclusive = predict.add_mutually_exclusive_group().add_argument
    add_exclusive("--overwrite", action="store_true", help="replace the label maps that DIR already holds")
    add_exclusive("--skip-existing", action="store_true", help="predict only the cases that DIR does not hold yet")
    add("--weights", choices=["best", "last"], help="best.pt or checkpoint.pt (default: best, if the run has it)")
    add("--mirror", action="store_true", help="average over the mirror images that the run was trained on")
    add(
        "--keep-largest",
        type=int,
        nargs="*",
        metavar="VALUE",
        help="keep only the largest connected component of each class, or of the classes with these values",
    )
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    add("--amp", action="store_true", help="run the model in float16 on a GPU, or bfloat16 on a CPU")
    add("--stock", action="store_true", help="run the model and the transforms as MONAI does, for comparison")
