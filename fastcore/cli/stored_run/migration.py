"""Brings a checkpoint of version 0.1 into today's form, so that no other code need know of it."""

from __future__ import annotations

import math
from typing import Any

from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.plan import Plan

# What that version did, as today's flags say it.
_FLAGS = {"model": "unet", "model_size": "small", "activation": "sigmoid", "augment": "light", "fold": 0}
_DEMO_CASES = {"posterior": "posterior.nii.gz", "anterior": "anterior.nii.gz", "coronal slab": "coronal_slab.nii.gz"}


def migrated(checkpoint: dict[str, Any]) -> dict[str, Any]:
    config, progress = dict(checkpoint["config"]), checkpoint.get("progress")
    # Version 0.2 completed the config of such a run when it resumed it, and marked it.
    if not config.pop("first_release", "plan" not in config):
        return checkpoint
    if "plan" not in config:
        regions = {tuple(map(int, str(key).split("+"))): name for key, name in config["classes"].items()}
        labels = Labels(regions, progress["data"]["labels"][1] if progress else None)
        plan = Plan(config["network"]["spatial_dims"])
        config |= _FLAGS | {"val_every": config["epochs"], "plan": plan.to_config(), "labels": labels.to_config()}
    config["match_by_index"] = True
    if not progress:
        return checkpoint | {"config": config}
    # Its checksums are of other arrays than today's.
    cases = [[_DEMO_CASES.get(name, name), shape, None] for name, shape, _ in progress["data"]["cases"]]
    data = progress["data"] | {"cases": cases, "held_out": math.ceil(len(cases) / 5)}
    config["demo"] = [case[0] for case in progress["data"]["cases"]] == list(_DEMO_CASES)
    return checkpoint | {"config": config, "progress": {"validations": []} | progress | {"data": data}}
