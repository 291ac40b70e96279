"""TorchIO's loading and augmentation, with and without the patch."""

import functools
import tempfile
from contextlib import nullcontext
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

from benchmarks.measure import patched

tio = pytest.importorskip("torchio")

TITLE = "TorchIO"


def whole_volumes():
    prepare = [tio.RescaleIntensity((-1, 1)), tio.CropOrPad((48, 64, 48)), tio.OneHot(4)]
    return [*prepare, tio.RandomAffine(), tio.RandomGamma(p=0.5), tio.RandomNoise(p=0.5), tio.RandomBiasField(p=0.25)]


def brain_scans():
    prepare = [tio.ToCanonical(), tio.Resample(1), tio.RandomAnisotropy(p=0.25), tio.RandomMotion(p=0.25)]
    prepare += [tio.RandomBiasField(p=0.5), tio.ZNormalization(tio.ZNormalization.mean), tio.RandomBlur(p=0.5)]
    return [*prepare, tio.RandomFlip(), tio.OneOf({tio.RandomAffine(): 0.8, tio.RandomElasticDeformation(): 0.2})]


# The number of subjects, their shape, and the transforms.
CASES = {
    "TorchIO: 32 subjects of 36x50x36, affine and intensities": (32, (36, 50, 36), whole_volumes),
    "TorchIO: 6 subjects of 128x160x128, resampling and artefacts": (6, (128, 160, 128), brain_scans),
}
CONTENDERS = ["fastcore", "TorchIO"]
DEVICES = ["cpu"]
TURNS = 3

scratch = functools.cache(tempfile.TemporaryDirectory)


@functools.lru_cache(maxsize=1)
def prepared(case, is_tiny):
    count, shape, transforms = CASES[case]
    count, shape = (2, (24, 24, 24)) if is_tiny else (count, shape)
    folder, voxels = Path(scratch().name), np.random.default_rng(0).integers(400, size=shape)
    for name, values in (("image", voxels.astype("f4")), ("label", (voxels // 100).astype("u1"))):
        nibabel.save(nibabel.Nifti1Image(values, np.diag([-1.17, -1.17, 1.23, 1])), folder / f"{name}.nii.gz")
    subject = tio.Subject(image=tio.ScalarImage(folder / "image.nii.gz"), label=tio.LabelMap(folder / "label.nii.gz"))
    dataset = tio.SubjectsDataset([subject] * count, tio.Compose(transforms()))

    def run():
        torch.manual_seed(0)
        return [(each.image.data, each.label.data) for each in dataset]

    expected = run()
    with patched():
        torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-4)
    return run


def test_torchio(race, entry, request):
    case, _, contender = entry
    run = prepared(case, request.config.getoption("--tiny"))
    with patched() if contender == "fastcore" else nullcontext():
        race(run, rounds=1)
