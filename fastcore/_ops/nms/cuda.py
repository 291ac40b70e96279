"""Non-maximum suppression on a GPU: torch ops over the Triton IoU kernel. The result's length needs a sync."""

import functools

from fastcore._ops.box_overlap import cuda as box_overlap
from fastcore._ops.nms.reference import suppress_in_blocks

suppress = functools.partial(suppress_in_blocks, box_overlap.overlap)
self_check = box_overlap.self_check
