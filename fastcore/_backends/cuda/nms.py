"""Non-maximum suppression by torch operations over the Triton overlaps. Its result's length needs a sync."""

import functools

from fastcore._backends.cuda import box_overlap
from fastcore._backends.reference.nms import in_blocks

suppress = functools.partial(in_blocks, box_overlap.overlap)
self_check = box_overlap.self_check
