"""batchgeneratorsv2's transforms that compare or pick labels.

NumPy compares small integers several times as fast as torch, and needs neither floats nor lists of indices for it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastcore._targets.nnunet.augmentation import TRANSFORMS, Step
from fastcore._targets.target import Reporter, Unsupported


def _check_labels(*values: Any) -> None:
    if not all(isinstance(value, int | np.integer) and -(2**15) <= value < 2**15 for value in values):
        raise Unsupported("a label that is not a 16-bit integer")


class RemoveLabel(Step):
    dtypes = (torch.int16,)

    def run(self, reporter: Reporter, transform: Any, /, segmentation: Tensor, **params: Any) -> Tensor:
        self.check(segmentation)
        _check_labels(transform.label_value, transform.set_to)
        labels, chosen = segmentation.numpy(), transform.segmentation_channels
        for channel in [labels] if chosen is None else [labels[index] for index in chosen]:
            np.copyto(channel, np.int16(transform.set_to), where=channel == transform.label_value)
        return segmentation


class Regions(Step):
    dtypes = (torch.int16,)

    def run(self, reporter: Reporter, transform: Any, /, segmentation: Tensor, **params: Any) -> Tensor:
        self.check(segmentation)
        labels = segmentation[transform.channel_in_seg].numpy()
        masks = np.zeros((len(transform.regions), *labels.shape), bool)
        for mask, region in zip(masks, transform.regions, strict=True):
            for label in region.tolist():
                mask |= labels == (int(label) if label == int(label) else label)
        return torch.from_numpy(masks)


class MaskImage(Step):
    def run(self, reporter: Reporter, transform: Any, /, data_dict: dict[str, Any], **params: Any) -> dict[str, Any]:
        self.check(image := data_dict["image"])
        self.check(segmentation := data_dict["segmentation"], (torch.int16,))
        if image.shape[1:] != segmentation.shape[1:]:
            raise Unsupported("an image and labels of different shapes")
        is_outside = segmentation[transform.channel_idx_in_seg].numpy() < 0
        for index in transform.apply_to_channels:
            np.copyto(image[index].numpy(), np.float32(transform.set_outside_to), where=is_outside)
        return data_dict


class OneHotToImage(Step):
    def run(self, reporter: Reporter, transform: Any, /, data_dict: dict[str, Any], **params: Any) -> dict[str, Any]:
        self.check(image := data_dict["image"])
        self.check(segmentation := data_dict["segmentation"], (torch.int16,))
        _check_labels(*transform.all_labels)
        labels = segmentation[transform.source_channel_idx].numpy()
        joined = image.new_empty((len(image) + len(transform.all_labels), *labels.shape))
        joined[: len(image)] = image
        for mask, label in zip(joined[len(image) :].numpy(), transform.all_labels, strict=True):
            np.equal(labels, np.int16(label), out=mask)
        if transform.remove_channel_from_source:
            kept = [index for index in range(len(segmentation)) if index != transform.source_channel_idx]
            data_dict["segmentation"] = segmentation[kept]
        data_dict["image"] = joined
        return data_dict


class DeepSupervision(Step):
    dtypes = (torch.int16, torch.bool)

    def run(self, reporter: Reporter, transform: Any, /, segmentation: Tensor, **params: Any) -> list[Tensor]:
        self.check(segmentation)
        shape, results = segmentation.shape[1:], []
        for scale in transform.ds_scales:
            scales = scale if isinstance(scale, tuple | list) else [scale] * len(shape)
            sizes = [round(length * each) for length, each in zip(shape, scales, strict=True)]
            if any(size < 1 or length % size for length, size in zip(shape, sizes, strict=True)):
                raise Unsupported("a scale that does not divide the patch")
            steps = [length // size for length, size in zip(shape, sizes, strict=True)]
            middles = segmentation[(slice(None), *(slice(step // 2, None, step) for step in steps))]
            is_whole = all(each == 1 for each in scales)
            results.append(segmentation if is_whole else middles.clone(memory_format=torch.contiguous_format))
        return results


_UTILS = f"{TRANSFORMS}.utils"
REMOVE_LABEL = RemoveLabel(f"{_UTILS}.remove_label:RemoveLabelTransform._apply_to_segmentation")
REGIONS = Regions(f"{_UTILS}.seg_to_regions:ConvertSegmentationToRegionsTransform._apply_to_segmentation")
MASK_IMAGE = MaskImage(f"{_UTILS}.nnunet_masking:MaskImageTransform.apply")
ONE_HOT = OneHotToImage(f"{TRANSFORMS}.nnunet.seg_to_onehot:MoveSegAsOneHotToDataTransform.apply")
DEEP_SUPERVISION = DeepSupervision(
    f"{_UTILS}.deep_supervision_downsampling:DownsampleSegForDSTransform._apply_to_segmentation"
)
