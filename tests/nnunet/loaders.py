"""nnU-Net's own loader and transforms on small cases. Importing this skips the test if nnU-Net is missing."""

import numpy as np
import pytest
import torch
from scipy import ndimage

pytest.importorskip("nnunetv2")

from nnunetv2.training.data_augmentation.compute_initial_patch_size import get_patch_size
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager


def make_case(seed, shape, channels, classes, grain=1.5):
    """An image, labels in blobs about `grain` voxels wide with -1 in a corner, and their properties."""
    generator = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(generator.standard_normal(shape, np.float32), grain)
    labels = np.digitize(field, np.quantile(field, np.linspace(0.4, 1, classes)[:-1])).astype(np.int8)[None]
    labels[:, :, :3, :4] = -1
    image = field / field.std() + 0.2 * generator.standard_normal((channels, *shape), np.float32)
    locations = {label: np.argwhere(labels == label)[::7][:10000] for label in range(1, classes)}
    return image, labels, {"class_locations": locations}


def save_cases(folder, shapes, patch_size, channels=1, classes=5, is_cascaded=False, **options):
    """nnU-Net's data set of preprocessed files."""
    earlier = folder / "earlier"
    earlier.mkdir(parents=True)
    for seed, shape in enumerate(shapes):
        image, labels, properties = make_case(seed, shape, channels, classes, **options)
        blocks, chunks = comp_blosc2_params(image.shape, tuple(patch_size), image.itemsize)
        layout = {"chunks": chunks, "blocks": blocks, "chunks_seg": (1, *chunks[1:]), "blocks_seg": (1, *blocks[1:])}
        nnUNetDatasetBlosc2.save_case(image, labels, properties, str(folder / f"case{seed}"), **layout)
        if is_cascaded:
            nnUNetDatasetBlosc2.save_seg(np.roll(labels[0].clip(0), 1, 2), str(earlier / f"case{seed}"))
    return nnUNetDatasetBlosc2(str(folder), None, str(earlier) if is_cascaded else None)


def make_loader(dataset, patch_size, classes=5, is_dummy_2d=False, batch_size=2, **options):
    """As the trainer makes it. The options are those of `get_training_transforms`."""
    rank = len(patch_size)
    turn = np.pi if is_dummy_2d or rank == 2 else np.pi / 6
    initial = get_patch_size(patch_size, *[(-turn, turn)] * 3, (0.85, 1.25))
    if is_dummy_2d:
        initial[0] = patch_size[0]
    scales = options.pop("scales", [[1 / 2**level] * rank for level in range(3)])
    transforms = nnUNetTrainer.get_training_transforms(
        patch_size,
        (-turn, turn),
        scales,
        tuple(range(rank)),
        is_dummy_2d,
        foreground_labels=[*range(1, classes)],
        **options,
    )
    manager = LabelManager({"background": 0} | {str(label): label for label in range(1, classes)}, None)
    return nnUNetDataLoader(dataset, batch_size, initial, patch_size, manager, 0.33, transforms=transforms)


def seeded_batches(loader, count, seed=0):
    """The batches, and what each generator draws after them."""
    np.random.seed(seed)
    torch.manual_seed(seed)
    return [next(loader) for _ in range(count)], (np.random.random(), torch.rand(1).item())
