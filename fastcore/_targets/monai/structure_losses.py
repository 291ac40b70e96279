"""The windows of SSIM and of clDice's skeleton. MONAI's own code runs, with other functions in place of torch's."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from monai.losses import cldice
from torch import Tensor

from fastcore._ops import separable
from fastcore._ops.axes import WIDEST_ROW
from fastcore._ops.select import cpu_implementation
from fastcore._targets.compare import compare, isolated, output_and_gradients
from fastcore._targets.monai.loss_inputs import plain_images
from fastcore._targets.monai.meta_tensors import with_metadata_of
from fastcore._targets.target import Reporter, Target, Unsupported, copied_function

MIN_VOXELS = 1 << 15  # in all of a batch's channels
_CONVERTED = (torch.float32, torch.float64, torch.uint8, torch.int16)  # to float32, by MONAI's SSIM


def _check_suited(images: Tensor) -> None:
    if images.stride(1) == 1 or max(images.shape[2:]) > WIDEST_ROW:
        raise Unsupported("its input is channels-last or very wide")
    if images.numel() < MIN_VOXELS:
        raise Unsupported("its input is small, so torch's code is as fast")
    if not cpu_implementation("pooling"):
        raise Unsupported("the cpp backend is not in use")


class _Windowed(Target):
    part = "losses"
    first_argument: str

    def compared(self, result: Any) -> Tensor:
        """What a check compares of the result, and differentiates."""
        return result

    def run_checked(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        result = self.run(reporter, *args, **kwargs)
        first = args[0] if args else kwargs.pop(self.first_argument)

        def with_gradient(function: Any) -> list[Tensor]:
            return output_and_gradients(lambda twin: self.compared(function(twin, *args[1:], **kwargs)), [first])

        with reporter.checking() as record, isolated():
            found = reporter.timed("ours", with_gradient, functools.partial(self.run, reporter))
            record(compare(found, reporter.timed("stock", with_gradient, self.original)))
        return result


class _Similarity(_Windowed):
    first_argument = "y_pred"

    def name(self, /, *args: Any, **kwargs: Any) -> str:
        return "SSIM"

    def run(self, reporter: Reporter, /, y_pred: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
        for each in (y_pred, y):
            _check_suited(plain_images(each, _CONVERTED))
        functions = SimpleNamespace(conv2d=functools.partial(_filter, 2), conv3d=functools.partial(_filter, 3))
        return copied_function(self.original, F=functions)(y_pred, y, *args, **kwargs)

    def compared(self, result: Any) -> Tensor:
        """In a flat region, a single voxel's variance is mostly MONAI's rounding."""
        return torch.stack([each.flatten(1).mean(1) for each in result])


def _filter(axes: int, images: Tensor, kernel: Tensor, groups: int) -> Tensor:
    """All channels have the same kernel. It is a product of taps along each axis, which its sums give back."""
    window = kernel[0, 0].double()
    if not window.dim() == images.dim() - 2 == axes or any(map(int.__gt__, window.shape, images.shape[2:])):
        raise Unsupported("its window does not fit its input")
    if not window.isfinite().all():
        raise Unsupported("its window is not finite")
    sums = [window.movedim(axis, 0).flatten(1).sum(1) for axis in range(axes)]
    taps = [sums[0], *(each / window.sum() for each in sums[1:])]
    return separable.filtered(images, [tuple(each.tolist()) for each in taps])


class _Skeleton(_Windowed):
    first_argument = "img"

    def name(self, /, *args: Any, **kwargs: Any) -> str:
        return "clDice's skeleton"

    def run(self, reporter: Reporter, /, img: Any, iter_: Any) -> Tensor:
        _check_suited(images := plain_images(img))
        functions = SimpleNamespace(max_pool2d=_maximum, max_pool3d=_maximum, relu=F.relu)
        helpers: dict[str, Any] = {"F": functions}
        for name in ("soft_erode", "soft_dilate", "soft_open"):  # each may call those before it
            helpers[name] = copied_function(getattr(cldice, name), **helpers)
        return with_metadata_of(copied_function(self.original, **helpers)(images, iter_), img)


def _maximum(images: Tensor, window: tuple[int, ...], stride: Any, padding: Any) -> Tensor:
    if (stride, padding) != ((1,) * len(window), tuple(size // 2 for size in window)):
        raise Unsupported("the program has changed one of MONAI's windows")
    return separable.dilated(images, window)


_Similarity("monai.metrics.regression:compute_ssim_and_cs")
_Skeleton("monai.losses.cldice:soft_skel")
