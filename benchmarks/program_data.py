"""Synthetic files for the suite of programs: CTs, MRIs and PNG slices, all made from `scans`."""

import json
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image
from scipy import ndimage

from benchmarks import scans

CT_SHAPE = (256, 212, 84)
KIDNEYS = (5, 6)


def write_all(folder: Path) -> None:
    image, labels = (np.asarray(nibabel.load(path).dataobj) for path in scans.ct_files(CT_SHAPE).values())
    write_cts(folder / "ct", image, labels)
    write_mris(folder / "mri", count=4, shape=(192, 192, 124), channels=(4,))
    write_mris(folder / "small_mri", count=56, shape=(36, 50, 36), channels=())
    write_pictures(folder, image, labels)


def save_case(folder: Path, name: str, image, label) -> None:
    for kind, picture in (("images", image), ("labels", label)):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        picture.save(folder / kind / name) if name.endswith(".png") else nibabel.save(picture, folder / kind / name)


def write_cts(folder: Path, image: np.ndarray, labels: np.ndarray) -> None:
    affine = nibabel.load(scans.ct_files(CT_SHAPE)["image"]).affine
    for case in range(5):  # each with its own number of slices
        volumes = (nibabel.Nifti1Image(each[..., : CT_SHAPE[2] - 2 * case], affine) for each in (image, labels))
        save_case(folder, f"case_{case}.nii.gz", *volumes)
    extents = [ndimage.find_objects(labels)[label - 1] for label in KIDNEYS]
    boxes = [[axis.start for axis in extent] + [axis.stop for axis in extent] for extent in extents]
    (folder / "boxes.json").write_text(json.dumps(boxes))


def write_mris(folder: Path, count: int, shape: tuple[int, ...], channels: tuple[int, ...]) -> None:
    """A noisy head on a background of zeros, with three nested regions."""
    rng = np.random.default_rng(0)
    axes = np.meshgrid(*(np.linspace(-1, 1, size, dtype="f4") for size in shape), indexing="ij", sparse=True)
    in_head, affine = sum(axis**2 for axis in axes) < 0.8, np.diag([-1.25, -1.25, 1.25, 1])
    for case in range(count):
        squares = sum((axis - centre) ** 2 for axis, centre in zip(axes, rng.uniform(-0.3, 0.3, 3), strict=True))
        label = sum((squares < radius**2).astype("u1") for radius in (0.45, 0.3, 0.15))
        image = ((400 + 150.0 * label + rng.normal(0, 30, channels + shape)) * in_head).round().astype("f4")
        image = np.moveaxis(image, 0, -1) if channels else image
        save_case(folder, f"case_{case:02}.nii.gz", *(nibabel.Nifti1Image(each, affine) for each in (image, label)))


def write_pictures(folder: Path, image: np.ndarray, labels: np.ndarray) -> None:
    """Slices of 256² with their masks, and thumbnails of 64² whose last digit is one of six heights."""
    grey = (np.clip((image + 200) / 450, 0, 1) * 255).astype("u1")
    rng = np.random.default_rng(0)
    for index, height in enumerate(rng.permutation(CT_SHAPE[2])[:80]):
        arrays = grey[..., height], np.uint8(255) * (labels[..., height] > 0)
        pictures = (Image.fromarray(each).resize((256, 256), Image.Resampling.NEAREST) for each in arrays)
        save_case(folder / "slices", f"{index:02}.png", *pictures)
    (folder / "thumbnails").mkdir()
    for index, height in enumerate(rng.integers(CT_SHAPE[2], size=1024)):
        picture = Image.fromarray(grey[..., height]).rotate(rng.uniform(-10, 10)).resize((64, 64))
        picture.save(folder / f"thumbnails/{index:04}_{6 * height // CT_SHAPE[2]}.png")
