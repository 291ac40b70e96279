"""The measures of overlap, and the errors that every backend raises alike."""

from __future__ import annotations

import torch

IOU, GIOU, AREA = range(3)  # AREA is paired, and ignores the second boxes
EPSILON = torch.finfo(torch.float32).eps  # MONAI adds it to each denominator
INVERTED = "Given boxes has invalid values. The box size must be non-negative."  # MONAI's words, which users filter on


def invalid_boxes_error(inverted: bool) -> ValueError:
    if inverted:
        return ValueError(f"{INVERTED} Expected corners, low before high; convert_box_to_standard_mode makes them")
    return ValueError("Box area is NaN or Inf. Expected finite coordinates")
