import numpy as np
import torch
from monai import transforms as T
from monai.apps.detection.transforms import dictionary as D

from tests.lazy.harness import KEYS, SHAPES, Case, volume

NAMES = (KEYS, "box", "image")


def scene(rank, seed):
    item, starts = volume(SHAPES[rank], seed), np.random.RandomState(seed).uniform(0, 8, (3, rank))
    return item | {"box": np.hstack([starts, starts + 5]).astype(np.float32), "class": torch.arange(3)}


def tracked(build, **options):
    """With boxes that are a MetaTensor, and so hold their own records."""
    return bare(lambda rank: [T.EnsureTyped("box"), *np.ravel(build(rank))], **options)


def bare(build, **options):
    return Case(build, item=scene, combines=False, **options)


def forget_cropper(image):
    """The last record is that of a temporary transform, whose id means nothing."""
    for record in getattr(image, "applied_operations", [])[-1:]:
        record["id"] = 0
    return image


def crop(size, **options):
    return [D.RandCropBoxByPosNegLabeld(KEYS, "box", "class", size, **options), T.Lambdad(KEYS, forget_cropper)]


CASES = {
    "flip": tracked(lambda rank: D.FlipBoxd(*NAMES, (0, 1))),
    "random flip": tracked(lambda rank: D.RandFlipBoxd(*NAMES, 0.5, 1)),
    "random flip, bare": bare(lambda rank: D.RandFlipBoxd(*NAMES, 0.5, 0)),
    "turn": tracked(lambda rank: D.RotateBox90d(*NAMES, 3, (0, rank - 1))),
    "random turn": tracked(lambda rank: D.RandRotateBox90d(*NAMES, 0.8, 5), is_invertible=False),
    "zoom": tracked(lambda rank: D.ZoomBoxd(*NAMES, [1.3, 0.8, 1.1][:rank], keep_size=False), atol=1e-5),
    "random zoom": tracked(
        lambda rank: D.RandZoomBoxd(*NAMES, 0.7, 0.7, 1.4, padding_mode="constant"), atol=1e-5, is_invertible=False
    ),
    "random zoom, always": tracked(lambda rank: D.RandZoomBoxd(*NAMES, 1.0), atol=1e-5),
    "crop": tracked(lambda rank: crop((8,) * rank, num_samples=3, whole_box=False), ranks=(3,), is_invertible=False),
    "crop, above a threshold": bare(
        lambda rank: crop((9,) * rank, neg=3, thresh_image_key="image", image_threshold=0.9),
        ranks=(3,),
        is_invertible=False,
    ),
    "clip": tracked(lambda rank: [T.CenterSpatialCropd(KEYS, 5), D.ClipBoxToImaged("box", "class", "image")]),
    "convert": tracked(
        lambda rank: [
            D.StandardizeEmptyBoxd("box", "image"),
            D.ConvertBoxModed("box", None, "cccwhd" if rank == 3 else "ccwh"),
            D.ConvertBoxToStandardModed("box", "cccwhd" if rank == 3 else "ccwh"),
        ]
    ),
    "affine": tracked(
        lambda rank: [
            T.Flipd("image", 0),
            D.AffineBoxToImageCoordinated("box", "image"),
            T.Rotate90d("image"),
            D.AffineBoxToWorldCoordinated("box", "image"),
        ]
    ),
}
