"""Where the supported releases of MONAI differ. fastcore follows the newest, and reads these for the older ones."""

import monai

from fastcore._compat.versions import release_of

SINCE_1_6_0, SINCE_1_6_1, SINCE_1_6_2 = (release_of(monai.__version__) >= (1, 6, patch) for patch in range(3))

UPDATES_PIXDIM = SINCE_1_6_0  # in the metadata, whenever a transform changes the affine
SPACING_UPDATES_META_DICTS = SINCE_1_6_0
INNER_COMPOSE_GETS_LISTS = SINCE_1_6_0  # of samples, whole, so that a OneOf chooses once for them all
ALIGNS_CORNERS_EXACTLY = SINCE_1_6_0  # before, align_corners=True moved the samples, or gave the wrong affine
NMS_SORTS_STABLY = SINCE_1_6_0
FOCAL_LOSS_WEIGHS_A_LONE_CLASS = SINCE_1_6_1
BENDING_READS_NEIGHBOURS = SINCE_1_6_1  # before, it applied a central difference twice
NORMALIZATION_IS_INVERTIBLE = SINCE_1_6_2  # so it writes a record
SKIPPED_DISTORTION_KEEPS_OTHER_KEYS = SINCE_1_6_2  # before, RandGridDistortiond made tensors of them
IOU_IGNORES_VOXELS = SINCE_1_6_2  # of the class `ignore_index`; before, it only cleared that class's channel
HAUSDORFF_TAKES_EVERY_PERCENTILE = SINCE_1_6_2  # before, 0 meant the maximum, and infinite distances gave NaN

OLD_ALIGNMENT = "it has align_corners=True on a MONAI older than 1.6"
