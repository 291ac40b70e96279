"""The demo task: grey and white matter in the MNI152 template, which nilearn ships."""

from __future__ import annotations

import gzip
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
from nilearn import datasets

from fastcore.cli.common.job import Job
from fastcore.cli.common.results import write_json, writing_whole
from fastcore.cli.scans.labels import Labels
from fastcore.cli.stored_run.plan import Plan
from fastcore.cli.train.cases.first_release import array_checksum
from fastcore.cli.train.cases.folder import FolderOptions, read_folder
from fastcore.cli.train.cases.task import Case, Task, case_info
from fastcore.data import shard

CREDIT = (
    "ICBM152 2009a template and tissue maps, from the Montreal Neurological Institute (Fonov et al. 2009 and 2011, "
    "Collins et al. 1999), as shipped by nilearn. One averaged brain is an easy task, meant as a demo."
)
NAME, CLASSES, EPOCHS = "MNI152", {1: "grey matter", 2: "white matter"}, 30
FOLDER = "demo_data"  # in --out. The held-out slab is in its imagesTs and labelsTs.

# The template is mirror-symmetric, so a left-right split would test on the training data.
SLAB = 32  # coronal slices held out, from the middle of the brain
MARGIN = 4  # slices left unused on each side, since neighbours are nearly the same


def read_demo(out: Path, job: Job, options: FolderOptions) -> Task:
    """Write the demo's cases into `out` as a user's folder, and read that."""
    if options.first_release:
        with job.sharing_errors():
            task = _first_release_task()
        return task
    with job.sharing_errors():
        if job.local_rank == 0:
            _write_folder(out / FOLDER)
    # The slabs share one scale, but not their share of background. Standardised apart, their tissues would not match.
    flags = replace(options.flags, intensity=options.flags.intensity or "window")
    return replace(read_folder(out / FOLDER, job, replace(options, flags=flags)), epochs=EPOCHS)


def _template() -> tuple[nibabel.Nifti1Image, np.ndarray, tuple[slice, ...]]:
    """The T1 template, its label, and the box around the brain."""
    t1, grey, white = (
        load(resolution=1)
        for load in (datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    )
    label = np.select([np.asarray(each.dataobj, np.float32) > 0.5 for each in (grey, white)], list(CLASSES))
    return t1, label.astype(np.uint8), tuple(slice(axis.min(), axis.max() + 1) for axis in label.nonzero())


def _slabs(length: int) -> dict[str, slice]:
    """Along the second axis of the brain's box. The last is held out."""
    first = (length - SLAB) // 2
    return {
        "posterior": slice(0, first - MARGIN),
        "anterior": slice(first + SLAB + MARGIN, length),
        "coronal slab": slice(first, first + SLAB),
    }


def _write_folder(folder: Path) -> None:
    t1, label, brain = _template()
    volumes = {"image": np.asarray(t1.dataobj, np.float32), "label": label}
    entries = []
    for name, slab in _slabs(label[brain].shape[1]).items():
        part = "Ts" if name == "coronal slab" else "Tr"
        entries.append({key: f"{key}s{part}/{name.replace(' ', '_')}.nii.gz" for key in volumes})
        for key, voxels in volumes.items():
            path = folder / entries[-1][key]
            path.parent.mkdir(parents=True, exist_ok=True)
            image = nibabel.Nifti1Image(voxels, t1.affine).slicer[brain].slicer[:, slab]
            with writing_whole(path) as partial:
                partial.write_bytes(gzip.compress(image.to_bytes(), 1))
    fields = {"name": NAME, "reference": CREDIT, "modality": {0: "T1"}, "labels": {0: "background", **CLASSES}}
    write_json(folder / "dataset.json", fields | {"training": entries[:-1], "validation": entries[-1:]})


def _first_release_task() -> Task:
    """That release standardised the whole brain, and then cut it."""
    template, label, brain = _template()
    t1, label = np.asarray(template.dataobj, np.float32), label[brain][None]
    image, checksum = Plan().prepare(t1[brain][None], np.eye(4))[0], array_checksum(t1, label)
    *training, held_out = (
        Case(name, image[:, :, slab].copy(), label[:, :, slab].copy(), checksum)
        for name, slab in _slabs(label.shape[2]).items()
    )
    return Task(
        name=NAME,
        credit=CREDIT,
        labels=Labels({(value,): name for value, name in CLASSES.items()}),
        training=shard(training),
        held_out=shard([held_out], pad=False),
        all_training=[case_info(case) for case in training],
        all_held_out=[case_info(held_out)],
        epochs=EPOCHS,
        split="a coronal slab",
    )
