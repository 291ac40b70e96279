"""A Compose that fuses its transforms."""

from __future__ import annotations

from typing import Any

from fastcore._compat import transforms as stock
from fastcore._lazy.backends import missing_backend
from fastcore._lazy.explain import Explanation
from fastcore._targets.monai.compose import COMPOSE
from fastcore._targets.monai.fusing.calls import explain_steps, fallbacks_of
from fastcore._targets.monai.fusing.planning import plan_steps, unsupported_compose_options


class Compose(stock.Compose):
    """``monai.transforms.Compose``, with its arguments and, for the same seed, its results.

    It records what its transforms would do to each image, and then computes the result in as few passes over the
    voxels as it can. A transform that it cannot fuse runs as written, in its place. :meth:`explain` says which.

    Args:
        transforms: MONAI's transforms, in array or dictionary form, and any other callables.
        map_items: Whether to apply each transform to every item of a list. Nothing is fused unless it is true.
        unpack_items: Whether to pass a tuple's items as separate arguments. Nothing is fused if it is true.
        log_stats: As in MONAI. Nothing is fused if it is set.
        lazy: MONAI's lazy resampling, which gives other values. Nothing is fused unless it is false.
        overrides: Options for MONAI's lazy resampling.

    Example:
        >>> import torch
        >>> from fastcore.transforms import Compose, RandFlipd, RandSpatialCropd
        >>> augment = Compose([RandSpatialCropd("image", 16), RandFlipd("image", prob=0.5)])
        >>> tuple(augment({"image": torch.rand(1, 32, 32, 32)})["image"].shape)
        (1, 16, 16, 16)
    """

    _stock_class = stock.Compose

    def __call__(  # type: ignore[override]
        self,
        input_: Any,
        start: int = 0,
        end: int | None = None,
        threading: bool = False,
        lazy: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Apply the transforms.

        Args:
            input_: A dict, a channel-first ``(C, H, W[, D])`` image or a file name, or a list of them.
            start: The index of the first transform to apply.
            end: The index after the last one, by default the number of transforms.
            threading: Whether to use copies of the transforms that are not thread-safe.
            lazy: Overrides the constructor's ``lazy`` for this call.
            kwargs: Any that a later MONAI has added. MONAI's own code then runs.

        Returns:
            What MONAI's ``Compose`` returns.
        """
        return COMPOSE(self, input_, start=start, end=end, threading=threading, lazy=lazy, **kwargs)

    def explain(self) -> Explanation:
        """Say how each transform runs. What depends on the sample shows once a call has met it.

        Returns:
            A list with each transform's ``name``, whether it is ``fused``, and the ``reason``. It prints as a table.
        """
        reason = unsupported_compose_options(self, self.lazy) or missing_backend()
        return explain_steps(plan_steps(self.transforms), fallbacks_of(self), reason)

    def flatten(self) -> Compose:
        """Inline the nested ``Compose`` objects, MONAI's and fastcore's.

        Returns:
            A new ``Compose`` of the same transforms.
        """
        transforms: list[Any] = []
        for transform in self.transforms:
            is_inlined = stock.stock_class(transform) is stock.Compose and transform.map_items == self.map_items
            transforms += Compose.flatten(transform).transforms if is_inlined else [transform]
        return Compose(transforms, self.map_items, self.unpack_items, self.log_stats, self.lazy, self.overrides)
