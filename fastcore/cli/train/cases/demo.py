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
from fastcore.cli.stored_run.plan import WINDOW_RANGE
from fastcore.cli.train.cases.folder import read_folder
from fastcore.cli.train.cases.task import Options, Task

CREDIT = (
    "ICBM152 2009a template and tissue maps, from the Montreal Neurological Institute (Fonov et al. 2009 and 2011, "
    "Collins et al. 1999), as shipped by nilearn. One averaged brain is an easy task, meant as a demo."
)
NAME, CLASSES = "MNI152", {1: "grey matter", 2: "white matter"}
FOLDER = "demo_data"  # in --out. The held-out slab is in its imagesTs and labelsTs.

# The template is mirror-symmetric, so a left-right split would test on the training data.
SLAB = 32  # coronal slices held out, from the middle of the brain
MARGIN = 4  # slices left unused on each side, since neighbours are nearly the same


def read_demo(out: Path, job: Job, options: Options) -> Task:
    """Write the demo's cases into `out` as a user's folder, and read that."""
    with job.sharing_errors():
        brain, label = _brain()
        if job.local_rank == 0:
            _write_folder(out / FOLDER, brain, label)
    # The slabs share one scale, but not their share of background. Standardised apart, their tissues would not match.
    if options.plan is None or options.plan.windows:
        return read_folder(out / FOLDER, job, replace(options, intensity=options.intensity or "window"))
    # A run of version 0.1 has no window. Its weights expect slabs that were standardised as one scan.
    voxels = brain.get_fdata()
    unchanged = replace(options.plan, windows=((0, WINDOW_RANGE),))  # the template's values run from 0 to 1
    task, mean, spread = read_folder(out / FOLDER, job, replace(options, plan=unchanged)), voxels.mean(), voxels.std()
    training, held_out = (
        [replace(case, image=((case.image - mean) / spread).astype(np.float32)) for case in cases]
        for cases in (task.training, task.held_out)
    )
    return replace(task, plan=options.plan, training=training, held_out=held_out)


def _brain() -> tuple[nibabel.Nifti1Image, nibabel.Nifti1Image]:
    """The T1 template and its label, cut to the box around the brain."""
    t1, grey, white = (
        load(resolution=1)
        for load in (datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    )
    label = np.select([np.asarray(each.dataobj, np.float32) > 0.5 for each in (grey, white)], list(CLASSES))
    box = tuple(slice(axis.min(), axis.max() + 1) for axis in label.nonzero())
    image = nibabel.Nifti1Image(np.asarray(t1.dataobj, np.float32), t1.affine)
    return image.slicer[box], nibabel.Nifti1Image(label.astype(np.uint8), t1.affine).slicer[box]


def _write_folder(folder: Path, image: nibabel.Nifti1Image, label: nibabel.Nifti1Image) -> None:
    volumes = {"image": image, "label": label}
    first = (label.shape[1] - SLAB) // 2
    slabs = {
        "Tr/posterior": slice(0, first - MARGIN),
        "Tr/anterior": slice(first + SLAB + MARGIN, None),
        "Ts/coronal_slab": slice(first, first + SLAB),
    }
    entries = [{key: f"{key}s{name}.nii.gz" for key in volumes} for name in slabs]
    for entry, slab in zip(entries, slabs.values(), strict=True):
        for key, volume in volumes.items():
            (folder / entry[key]).parent.mkdir(parents=True, exist_ok=True)
            with writing_whole(folder / entry[key]) as partial:
                partial.write_bytes(gzip.compress(volume.slicer[:, slab].to_bytes(), 1))
    fields = {"name": NAME, "reference": CREDIT, "modality": {0: "T1"}, "labels": {0: "background", **CLASSES}}
    write_json(folder / "dataset.json", fields | {"training": entries[:-1], "validation": entries[-1:]})
