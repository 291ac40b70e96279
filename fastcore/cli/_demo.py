"""The demo task: grey and white matter in the MNI152 template, which nilearn ships."""

from __future__ import annotations

import numpy as np
from nilearn import datasets

from fastcore.cli._task import Case, Labels, Task, case_info, checksum, standardise
from fastcore.data import shard

CREDIT = (
    "ICBM152 2009a template and tissue maps, from the Montreal Neurological Institute (Fonov et al. 2009 and 2011, "
    "Collins et al. 1999), as shipped by nilearn. One averaged brain is an easy task, meant as a demo."
)

# The template is mirror-symmetric, so a left-right split would test on the training data.
SLAB = 32  # coronal slices held out, from the middle of the brain
MARGIN = 4  # slices left unused on each side, since neighbours are nearly the same


def read_demo() -> Task:
    t1, grey, white = (
        np.asarray(load(resolution=1).dataobj, dtype=np.float32)
        for load in (datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    )
    label = np.select([grey > 0.5, white > 0.5], [1, 2]).astype(np.uint8)
    brain = tuple(slice(axis.min(), axis.max() + 1) for axis in label.nonzero())
    image, label = standardise(t1[brain][None]), label[brain][None]
    crc = checksum(t1, label)

    def coronal(name: str, start: int, stop: int | None) -> Case:
        return Case(name, image[:, :, start:stop].copy(), label[:, :, start:stop].copy(), crc)

    first = (label.shape[2] - SLAB) // 2
    training = [coronal("posterior", 0, first - MARGIN), coronal("anterior", first + SLAB + MARGIN, None)]
    held_out = [coronal("coronal slab", first, first + SLAB)]
    return Task(
        name="MNI152",
        credit=CREDIT,
        labels=Labels({(1,): "grey matter", (2,): "white matter"}),
        training=shard(training),
        held_out=shard(held_out, pad=False),
        all_training=[case_info(case) for case in training],
        all_held_out=[case_info(case) for case in held_out],
        epochs=30,
    )
