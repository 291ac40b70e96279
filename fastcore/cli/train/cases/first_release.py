"""What a run that the first release stored needs in order to resume as it would have there."""

from __future__ import annotations

import zlib
from typing import Any

import nibabel
import numpy as np

from fastcore.cli.scans import Scan, number_labels
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.plan import Plan
from fastcore.cli.train.cases.listing import Entry


def completed_config(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's settings, with those that the first release had no flags for."""
    config = checkpoint["config"]
    if "plan" in config:
        return config
    return config | {
        "first_release": True,
        "plan": Plan.from_config(config).to_config(),
        "labels": Labels.from_checkpoint(checkpoint).to_config(),
        "model": "unet",
        "model_size": "small",
        "activation": "sigmoid",
        "augment": "light",
        "val_every": config["epochs"],
        "fold": 0,
    }


def first_release_checksum(entry: Entry, image: Scan, label: Scan, labels: Labels) -> int:
    voxels = image.voxels
    if voxels.dtype.kind == "f" and all(path.name.lower().endswith((".nii", ".nii.gz")) for path in entry.images):
        # nibabel rounds scaled values in its own way.
        files: list[Any] = [nibabel.load(path) for path in entry.images]
        parts = [file.get_fdata(dtype=np.float32).reshape(*image.header.shape, -1) for file in files]
        voxels = np.moveaxis(np.concatenate(parts, -1), -1, 0)
    classes = number_labels(label.voxels, labels.values).astype(np.uint8 if len(labels.values) < 256 else np.int32)
    return array_checksum(voxels.astype(np.float32, copy=False), classes)


def array_checksum(image: np.ndarray, label: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(label).data, zlib.crc32(np.ascontiguousarray(image).data))
