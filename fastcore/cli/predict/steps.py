"""The three steps of one prediction. Each runs in a thread of its own, on a different case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from monai import transforms as stock_transforms
from torch import Tensor

from fastcore import transforms
from fastcore.cli import scans
from fastcore.cli.common.errors import UserError
from fastcore.cli.predict.cases import Case
from fastcore.cli.stored_run.loading import Run
from fastcore.cli.stored_run.placement import Placement


@dataclass(frozen=True)
class Prepared:
    header: scans.Header
    placement: Placement
    image: np.ndarray  # the network's input: (channels, *size)


class Steps:
    """`read`, `infer` and `write`. A `UserError` from any of them names the case's file.

    Args:
        run: with its network on the device where it is to run.
        mirror: whether to average over mirror images.
        keep_largest: the label values of which only the largest connected component is kept.
        amp: whether the network runs in 16 bits.
        stock: whether to use MONAI's own sliding windows and transforms.
    """

    def __init__(self, run: Run, mirror: bool, keep_largest: Sequence[int], amp: bool, stock: bool) -> None:
        self._run, self._amp, self._stock = run, amp, stock
        self._segmenter = run.segmenter(mirror, stock)
        self._device_type = next(run.network.parameters()).device.type
        self._cleaned_classes = [run.labels.values.index(value) + 1 for value in keep_largest]

    def read(self, case: Case) -> Prepared:
        if case.problem is not None:
            raise UserError(case.problem)
        expected = self._run.channels
        header = scans.read_header(case.images, expected)
        if (channels := header.channels) != expected:
            files = f" and the {len(case.images) - 1} other file(s) of its case have" if case.images[1:] else " has"
            raise UserError(f"{case.images[0]}{files} {channels} channel(s), but the run was trained on {expected}")
        scan, plan = scans.read_image(header), self._run.plan
        try:
            image, placement = plan.prepare(scan.voxels, plan.affine_for(header), self._stock)
        except UserError as error:
            raise UserError(f"{case.images[0]} {error}") from None
        return Prepared(scan.header, placement, image)

    def infer(self, prepared: Prepared) -> Tensor:
        dtype = torch.float16 if self._device_type == "cuda" else torch.bfloat16
        try:
            with torch.autocast(self._device_type, dtype, enabled=self._amp):
                return self._segmenter.infer(prepared.image, prepared.placement)
        except UserError as error:
            raise UserError(f"{prepared.header.path} {error}") from None

    def write(self, case: Case, header: scans.Header, placement: Placement, inferred: Tensor) -> None:
        classes = self._segmenter.restore(inferred, placement)
        if self._cleaned_classes:
            package = stock_transforms if self._stock else transforms
            keep_largest = package.KeepLargestConnectedComponent(self._cleaned_classes, is_onehot=False)
            signed = classes.astype(scans.narrowest_dtype(0, len(self._run.labels.values)), copy=False)
            classes = np.asarray(keep_largest(torch.from_numpy(signed)))
        scans.write_label(case.result, self._run.labels.to_values(classes)[0], header)
