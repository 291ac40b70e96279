from monai import transforms as T

from tests.lazy.harness import KEYS, SHAPES, Case, volume


def label(rank):
    return volume(SHAPES[rank])["label"]


def many(build):
    return Case(build, is_invertible=False, combines=False)


CASES = {
    "box": Case(lambda rank: T.SpatialCropd(KEYS, roi_start=(1, 2, 0)[:rank], roi_end=(9, 99, 7)[:rank])),
    "slices": Case(lambda rank: T.SpatialCrop(roi_slices=[slice(-5, None), slice(1, -1)])),
    "centre": Case(lambda rank: T.CenterSpatialCropd(KEYS, (7, -1, 30)[:rank])),
    "centre, array": Case(lambda rank: T.CenterSpatialCrop(6)),
    "random": Case(lambda rank: T.RandSpatialCropd(KEYS, (7, 7, -1)[:rank])),
    "random, centred": Case(lambda rank: T.RandSpatialCropd(KEYS, 6, random_center=False)),
    "random size, array": Case(lambda rank: T.RandSpatialCrop(4, random_size=True)),
    "by scale": Case(lambda rank: T.CenterScaleCropd(KEYS, 0.7)),
    "by scale, array": Case(lambda rank: T.CenterScaleCrop((0.5, 1, 2)[:rank])),
    "random scale": Case(lambda rank: T.RandScaleCropd(KEYS, 0.6)),
    "random scale, array": Case(lambda rank: T.RandScaleCrop(0.3, 0.8, random_size=True)),
    "weighted": many(lambda rank: T.RandWeightedCropd(KEYS, "image", (5, 4, 30)[:rank], 3)),
    "weighted, array": many(lambda rank: T.RandWeightedCrop((6,) * rank, 2, label(rank))),
    "samples": many(lambda rank: T.RandSpatialCropSamplesd(KEYS, 7, 2)),
    "samples, array": many(lambda rank: T.RandSpatialCropSamples(3, 3, random_size=True)),
    "pos/neg": many(lambda rank: T.RandCropByPosNegLabeld(KEYS, "label", 7, num_samples=2, allow_smaller=True)),
    "pos/neg, image": many(
        lambda rank: T.RandCropByPosNegLabeld(
            KEYS, "label", 14, image_key="image", image_threshold=0.3, allow_smaller=True
        )
    ),
    "pos/neg, array": many(lambda rank: T.RandCropByPosNegLabel(5, label(rank), num_samples=3)),
    "classes": many(lambda rank: T.RandCropByLabelClassesd(KEYS, "label", 6, num_classes=2, allow_smaller=True)),
    "few of each class": many(
        lambda rank: T.RandCropByLabelClassesd(
            KEYS, "label", 6, num_classes=2, max_samples_per_class=5, allow_smaller=True
        )
    ),
    "classes, array": many(lambda rank: T.RandCropByLabelClasses(5, (1, 2), label(rank), 2, 3)),
}
