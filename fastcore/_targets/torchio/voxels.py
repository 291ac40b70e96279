"""What the targets in TorchIO share."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from fastcore._ops.gather import gather
from fastcore._ops.gather.spec import Plan
from fastcore._ops.warp import DTYPES
from fastcore._targets.backends import compiled_backend
from fastcore._targets.compare import compare, copied_for_check
from fastcore._targets.target import Reporter, Target, Unsupported

AUGMENTATION, PREPROCESSING = "torchio.transforms.augmentation", "torchio.transforms.preprocessing"


class Step(Target):
    """A function of TorchIO's."""

    part = "transforms"

    def __init__(self, path: str, *relies_on: str, title: str | None = None) -> None:
        super().__init__(path, *relies_on)
        self.title = f"tio.{title or self.title}"  # MONAI has transforms of the same names


class SubjectStep(Step):
    """A transform's `apply_transform`, which gives some of a subject's images new voxels."""

    def changed(self, reporter: Reporter, transform: Any, subject: Any, image: Any) -> dict[str, Any]:
        """The image's new `data` and perhaps `affine`, or nothing for one that stays."""
        raise NotImplementedError

    def run(self, reporter: Reporter, transform: Any, /, subject: Any) -> Any:
        check_is_stock(transform)
        images = transform.get_images(subject)
        if len(set(map(id, images))) < len(images):
            raise Unsupported("an image is in the subject twice")
        # Nothing is set until all is computed, so that the stock code can take over after an error.
        for image, changes in [(image, self.changed(reporter, transform, subject, image)) for image in images]:
            if changes:
                image.set_data(changes["data"])
                image.affine = changes.get("affine", image.affine)
        return subject

    def run_checked(self, reporter: Reporter, transform: Any, /, subject: Any) -> Any:
        spare = copied_for_check(lambda: copy.deepcopy((transform, subject)))
        reporter.timed("ours", self.run, reporter, transform, subject)
        with reporter.checking() as record:
            record(compare(subject, reporter.timed("stock", self.original, *spare.result())))
        return subject


def check_is_stock(transform: Any) -> None:
    if not type(transform).__module__.startswith("torchio."):
        raise Unsupported(f"{type(transform).__name__} is a subclass, which may change a step")


def check_voxels(data: Any, dtypes: tuple[torch.dtype, ...] = DTYPES) -> None:
    if type(data) is not Tensor or not data.is_cpu or data.requires_grad or not data.numel():
        raise Unsupported("voxels that are not a plain CPU tensor without a gradient")
    if data.dtype not in dtypes:
        raise Unsupported(f"a tensor of {data.dtype}")


def contiguous(data: Tensor) -> Tensor:
    """Like `Tensor.contiguous` for four axes, but several times as fast where that reverses them."""
    if data.is_contiguous():
        return data
    out = data.new_empty(data.shape)
    gather(compiled_backend("gather"), [Plan(data)], [out])
    return out


def in_itk_order(data: Tensor) -> Tensor:
    """The same (C, I, J, K) values, with the first axis the fastest in memory."""
    if len(data) == 1:
        return contiguous(data.transpose(1, 3)).transpose(1, 3)
    return data.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
