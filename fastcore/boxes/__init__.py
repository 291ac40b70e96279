"""Box conversions, overlaps and non-maximum suppression, in 2D and 3D, with YOLO's, torchvision's and MONAI's names.

A tensor gives a tensor on its device. A NumPy array or a list gives a NumPy array. Inputs are never changed.
"""

from fastcore.boxes._convert import box_convert, xywh2xyxy, xywhn2xyxy, xyxy2xywh, xyxy2xywhn
from fastcore.boxes._modes import clip_boxes_to_image, convert_box_mode, convert_box_to_standard_mode
from fastcore.boxes._nms import batched_nms, non_max_suppression
from fastcore.boxes._overlap import box_area, box_giou, box_iou, box_pair_giou

__all__ = [
    "batched_nms",
    "box_area",
    "box_convert",
    "box_giou",
    "box_iou",
    "box_pair_giou",
    "clip_boxes_to_image",
    "convert_box_mode",
    "convert_box_to_standard_mode",
    "non_max_suppression",
    "xywh2xyxy",
    "xywhn2xyxy",
    "xyxy2xywh",
    "xyxy2xywhn",
]
