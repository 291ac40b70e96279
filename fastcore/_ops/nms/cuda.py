"""Non-maximum suppression by torch operations over the Triton overlaps. Its result's length needs a sync."""

import functools

from fastcore._ops.box_overlap import cuda as box_overlap
from fastcore._ops.nms.reference import in_blocks

suppress = functools.partial(in_blocks, box_overlap.overlap)
self_check = box_overlap.self_check
