"""From nnU-Net's logits to a label map on the scan's own grid, and perhaps probabilities."""

from __future__ import annotations

import math
import zipfile
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from isal import isal_zlib
from torch import Tensor

from fastcore._compat.zip_members import set_compressor
from fastcore._ops import channels, zoom
from fastcore._targets.compare import compare
from fastcore._targets.nnunet import resampling
from fastcore._targets.nnunet.resampling import as_channels, as_tensor, finite, grid_for, require_compiled
from fastcore._targets.target import Reporter, Target, Unsupported, copied_function

MODULE = "nnunetv2.inference.export_prediction"
LABEL_MANAGER = "nnunetv2.utilities.label_handling.label_handling:LabelManager"
_SLAB = 1 << 22  # values that are resampled at a time for an activation, unless one plane has more


class LogitsToLabels(Target):
    part = "postprocessing"

    def name(self, /, *args: Any, **kwargs: Any) -> str:
        return "convert_predicted_logits"

    def run(
        self,
        reporter: Reporter,
        /,
        predicted_logits: Any,
        plans_manager: Any,
        configuration_manager: Any,
        label_manager: Any,
        properties_dict: dict[str, Any],
        return_probabilities: bool = False,
        num_threads_torch: int | None = None,
    ) -> Any:
        logits = as_channels(_as_array(predicted_logits))
        if logits.dtype != torch.float16:
            raise Unsupported(f"the logits are {logits.dtype}")
        _check_label_manager(label_manager, len(logits))
        grid = _export_grid(logits, plans_manager, configuration_manager, properties_dict)
        shape = properties_dict["shape_before_cropping"]
        labels = np.zeros(shape, np.uint8 if len(label_manager.foreground_labels) < 255 else np.uint16)
        box: tuple[Any, ...] = (..., *(slice(*ends) for ends in properties_dict["bbox_used_for_cropping"]))
        if labels[box].shape != tuple(map(len, grid)):
            raise Unsupported("the bounding box does not have the cropped image's shape")
        order = plans_manager.transpose_backward
        if return_probabilities:
            probabilities = np.zeros((len(logits), *shape), np.float32)
            if not label_manager.has_regions:
                probabilities[0] = 1  # the background's, outside the box
            _activate(logits, grid, label_manager, labels[box], probabilities[box])
            return labels.transpose(order), probabilities.transpose(0, *(axis + 1 for axis in order))
        if label_manager.has_regions:
            _activate(logits, grid, label_manager, labels[box], None)
        else:
            labels[box] = finite(zoom.argmax(logits, grid)).numpy()
        return labels.transpose(order)


def _as_array(values: Any) -> Any:
    return values.numpy() if isinstance(values, Tensor) else values


def _check_label_manager(manager: Any, heads: int) -> None:
    """Another activation might not be one that works voxel by voxel."""
    from nnunetv2.utilities.helpers import softmax_helper_dim0

    is_stock = f"{type(manager).__module__}:{type(manager).__qualname__}" == LABEL_MANAGER
    if not is_stock or manager.inference_nonlin not in (torch.sigmoid, softmax_helper_dim0):
        raise Unsupported("the label manager or its activation is not nnU-Net's")
    if heads != manager.num_segmentation_heads:
        raise Unsupported("the logits do not have a channel for each label or region")


def _export_grid(logits: Tensor, plans: Any, configuration: Any, properties: dict[str, Any]) -> list[Tensor]:
    from nnunetv2.preprocessing.resampling import default_resampling

    resample = configuration.resampling_fn_probabilities
    if getattr(resample, "func", None) is not default_resampling.resample_data_or_seg_to_shape or resample.args:
        raise Unsupported("the plans resample the logits with another function than the default")
    options = {"is_seg": False, "order": 3, "order_z": 0, "force_separate_z": False} | resample.keywords
    is_seg, order, order_z, force_separate_z = map(options.pop, ("is_seg", "order", "order_z", "force_separate_z"))
    if is_seg or order not in (0, 1):
        raise Unsupported("the plans do not resample the logits linearly")
    spacing = [properties["spacing"][axis] for axis in plans.transpose_forward]
    planned_spacing = [*spacing[: 3 - len(configuration.spacing)], *configuration.spacing]  # a 2D plan keeps the slices
    slices = default_resampling.determine_do_sep_z_and_axis(force_separate_z, planned_spacing, spacing, **options)
    return grid_for(logits, properties["shape_after_cropping_and_before_resampling"], order, order_z, *slices)


def _activate(
    logits: Tensor, grid: list[Tensor], manager: Any, labels: np.ndarray, probabilities: np.ndarray | None
) -> None:
    """Fill the outputs a few planes at a time, with nnU-Net's own activation and its rule for regions."""
    planes = max(_SLAB // (len(logits) * math.prod(labels.shape[1:])), 1)
    for start in range(0, len(labels), planes):
        slab = slice(start, start + planes)
        values = finite(zoom.interpolate_halves(logits, [grid[0][slab], *grid[1:]]))
        activated = manager.apply_inference_nonlin(values)
        if manager.has_regions:
            labels[slab] = manager.convert_probabilities_to_segmentation(activated.numpy())
        else:
            labels[slab] = channels.argmax(activated)[0].numpy()
        if probabilities is not None:
            probabilities[:, slab] = activated.numpy()


class Argmax(Target):
    """For programs with an export of their own, such as TotalSegmentator, and for the next stage of a cascade."""

    part = "postprocessing"

    def name(self, /, manager: Any, *args: Any, **kwargs: Any) -> str | None:
        return None if manager.has_regions else self.title

    def run(self, reporter: Reporter, /, manager: Any, predicted_probabilities: Any) -> Any:
        values = _as_array(predicted_probabilities)
        if type(values) is not np.ndarray or len(values) != manager.num_segmentation_heads:
            raise Unsupported("the values are not an array with a channel for each label")
        if values.dtype not in (np.float16, np.float32) or values.ndim < 2:
            raise Unsupported("the values are not a float16 or float32 image")
        require_compiled("channels")
        labels = channels.argmax(as_tensor(values), torch.int64)[0]
        return labels if isinstance(predicted_probabilities, Tensor) else labels.numpy()


class SavingProbabilities(Target):
    """Runs the stock export, but compresses the probabilities with ISA-L."""

    part = "postprocessing"
    is_repeatable = False

    def name(self, /, *args: Any, save_probabilities: bool = False, **kwargs: Any) -> str | None:
        return "save_probabilities" if save_probabilities or any(args[6:7]) else None

    def run(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> None:
        copied_function(self.original, np=SimpleNamespace(savez_compressed=_save))(*args, **kwargs)

    def run_checked(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> None:
        def save_and_read(path: str, probabilities: np.ndarray) -> None:
            _save(path, probabilities)
            with reporter.checking() as record, np.load(path) as saved:
                record(compare(saved["probabilities"], probabilities))

        copied_function(self.original, np=SimpleNamespace(savez_compressed=save_and_read))(*args, **kwargs)


def _save(path: str, probabilities: np.ndarray) -> None:
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("probabilities.npy", "w", force_zip64=True) as member,
    ):
        set_compressor(member, isal_zlib.compressobj(wbits=-isal_zlib.MAX_WBITS))  # a zip member has no header
        np.lib.format.write_array(member, probabilities)


LogitsToLabels(
    f"{MODULE}:convert_predicted_logits_to_segmentation_with_correct_shape",
    f"{resampling.MODULE}:resample_data_or_seg_to_shape",
    f"{LABEL_MANAGER}.convert_logits_to_segmentation",
    f"{LABEL_MANAGER}.revert_cropping_on_probabilities",
)
Argmax(f"{LABEL_MANAGER}.convert_probabilities_to_segmentation")
SavingProbabilities(f"{MODULE}:export_prediction_from_logits")
