"""The benchmarks' scans: NIfTI files of noise for the caches, and a synthetic abdominal CT with 13 organs."""

import functools
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai import transforms

KEYS = ("image", "label")

CT_CLASSES = 14
CT_FILE_SHAPE, CT_FILE_SPACING = (458, 379, 84), (0.8, 0.8, 4.0)  # as a scanner stores it, in voxels and mm
CT_SHAPE, CT_SPACING = (244, 193, 167), (1.5, 1.5, 2.0)  # about what a network sees, resampled and cropped
AIR_HU, BODY_HU, NOISE_HU = -1000, -60, 12
# Centre and radii along the left, posterior and superior axes, where the scan spans -1 to 1; then Hounsfield units.
# Labels count from 1, and a later organ covers an earlier one. The two great vessels run out of the scan.
ORGANS = {
    "liver": ((-0.36, -0.10, 0.42), (0.40, 0.50, 0.38), 110),
    "stomach": ((0.32, -0.28, 0.42), (0.22, 0.24, 0.26), 20),
    "spleen": ((0.54, 0.24, 0.42), (0.16, 0.24, 0.24), 120),
    "bowel": ((0.08, -0.30, -0.45), (0.46, 0.26, 0.30), 40),
    "right kidney": ((-0.38, 0.36, -0.16), (0.14, 0.18, 0.30), 170),
    "left kidney": ((0.38, 0.36, -0.10), (0.14, 0.18, 0.30), 170),
    "pancreas": ((0.20, -0.02, 0.04), (0.28, 0.08, 0.09), 95),
    "gallbladder": ((-0.30, -0.44, 0.04), (0.08, 0.11, 0.11), 10),
    "aorta": ((0.07, 0.22, 0.25), (0.06, 0.075, 1.20), 210),
    "vena cava": ((-0.11, 0.20, -0.20), (0.065, 0.07, 1.10), 140),
    "oesophagus": ((0.04, 0.02, 0.85), (0.04, 0.045, 0.28), 45),
    "right adrenal gland": ((-0.24, 0.38, 0.24), (0.03, 0.07, 0.08), 70),
    "left adrenal gland": ((0.24, 0.36, 0.28), (0.035, 0.07, 0.08), 70),
}

folder = tempfile.TemporaryDirectory()


@functools.cache
def files(shape, suffix):
    rng, paths = np.random.default_rng(0), {key: str(Path(folder.name, f"{key}{shape}{suffix}")) for key in KEYS}
    for key, array in zip(
        KEYS, (rng.normal(size=shape).astype("f4"), rng.integers(3, size=shape, dtype="u1")), strict=True
    ):
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), paths[key])
    return paths


def pipeline(keys=KEYS):
    """An image and a two-channel float mask."""
    masks = transforms.Lambdad("label", lambda t: torch.cat([t == 1, t == 2]).float(), allow_missing_keys=True)
    return [transforms.LoadImaged(keys, ensure_channel_first=True), transforms.NormalizeIntensityd("image"), masks]


def assert_same_sample(actual, expected, keys=KEYS):
    """Of `pipeline`. Each side sums the image's mean and deviation in its own order, so they round differently."""
    for key in keys:
        rtol, atol = (3e-7, 1e-8) if key == "image" else (0, 0)
        torch.testing.assert_close(actual[key], expected[key], rtol=rtol, atol=atol)


def _axes(shape):
    return np.meshgrid(*(np.linspace(-1, 1, size, dtype="f4") for size in shape), indexing="ij", sparse=True)


def _organs(shape, error=0.0):
    """Ellipsoids with rippled surfaces. `error` adds finer ripples of that height, as a share of each radius."""
    labels, rng = np.zeros(shape, "u1"), np.random.default_rng(0)
    for label, (centre, radii, _) in enumerate(ORGANS.values(), 1):
        offsets = [(axis - middle) / radius for axis, middle, radius in zip(_axes(shape), centre, radii, strict=True)]
        squares = [
            offset**2 + 0.08 * np.sin(4 * offset + phases[0]) + error * np.sin(9 * offset + phases[1])
            for offset, phases in zip(offsets, rng.uniform(0, 2 * np.pi, (3, 2)).tolist(), strict=True)
        ]
        labels[squares[0] + squares[1] < 1 - squares[2]] = label
    return labels


@functools.cache
def ct_files(shape=CT_FILE_SHAPE):
    """The paths of the CT's int16 image and uint8 label, as `.nii.gz` in LPS order, under KEYS.

    A smaller `shape` gives larger voxels over the same field of view.
    """
    labels, (left, posterior, _) = _organs(shape), _axes(shape)
    in_body = (left / 0.98) ** 2 + (posterior / 0.94) ** 2 < 1
    tissue = np.array([BODY_HU, *(organ[2] for organ in ORGANS.values())], "f4")[labels]
    image = np.where(in_body, tissue, AIR_HU) + NOISE_HU * np.random.default_rng(0).standard_normal(shape, "f4")
    spacing = np.multiply(CT_FILE_SPACING, CT_FILE_SHAPE) / shape
    affine = nibabel.affines.from_matvec(np.diag(spacing * (-1, -1, 1)), (180.0, 150.0, -300.0))
    paths = {key: str(Path(folder.name, f"ct_{key}_{'x'.join(map(str, shape))}.nii.gz")) for key in KEYS}
    for key, array in zip(KEYS, (image.round().astype("i2"), labels), strict=True):
        nibabel.save(nibabel.Nifti1Image(array, affine), paths[key])
    return paths


def ct_labels(shape=CT_SHAPE):
    """The CT's true classes, as a uint8 tensor of shape (1, *shape)."""
    return torch.from_numpy(_organs(shape))[None]


def ct_prediction(shape=CT_SHAPE):
    """`ct_labels` as a good network would predict it: surfaces a little off, and three stray specks near each organ."""
    labels, rng = _organs(shape, error=0.06), np.random.default_rng(1)
    for label, (centre, radii, _) in enumerate(ORGANS.values(), 1):
        for place in np.clip(centre + rng.uniform(-1.5, 1.5, (3, 3)) * radii, -0.95, 0.95):
            labels[tuple(slice(start, start + 2) for start in ((place + 1) / 2 * shape).astype(int))] = label
    return torch.from_numpy(labels)[None]


def ct_logits(shape=CT_SHAPE):
    """Noisy float32 logits of shape (CT_CLASSES, *shape), whose argmax is `ct_prediction`."""
    logits = torch.rand(CT_CLASSES, *shape, generator=torch.Generator().manual_seed(0)).mul_(4).sub_(4)
    return logits.scatter_(0, ct_prediction(shape).long(), 5.0)
