"""Where the supported releases of MONAI differ. The rules follow the newest, and read these for the older ones."""

import monai
from monai.utils import version_geq

SINCE_1_6_0, SINCE_1_6_1, SINCE_1_6_2 = (version_geq(monai.__version__, f"1.6.{patch}") for patch in range(3))

NORMALIZATION_IS_INVERTIBLE = SINCE_1_6_2  # so it writes a record
UPDATES_PIXDIM = SINCE_1_6_0  # in the metadata, whenever a transform changes the affine
SPACING_UPDATES_META_DICTS = SINCE_1_6_0
