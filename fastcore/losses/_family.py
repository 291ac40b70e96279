"""MONAI's Dice losses. Each keeps MONAI's constructor, attributes and state, and turns them into a `DiceSpec`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastcore._compat import losses as stock
from fastcore._compat import releases
from fastcore._compat.loss_modules import has_forward_hooks
from fastcore._ops.dice import focal_map
from fastcore._ops.dice.spec import BINARY, CATEGORICAL, FOCAL, NO_TERM, DiceSpec, Weights
from fastcore._ops.select import select
from fastcore.losses import _options as options
from fastcore.losses._base import FusedLoss, dice_form, weights_on_device

_CHANGED_PARTS = "a loss whose parts were replaced or changed"

_Class = TypeVar("_Class", bound=type)


class _FusedMonaiLoss(FusedLoss):
    """Adds `sync_batch` and the fallback to MONAI's code. It must precede the MONAI loss in a class's bases."""

    def __init__(self, *args: Any, sync_batch: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sync_batch = sync_batch
        if sync_batch:
            dice: Any = getattr(self, "dice", self)
            dice.batch = True

    def _unsupported_shape(self, input: Tensor) -> str | None:
        if input.dim() < 3:
            return "input without a spatial axis"
        return "empty input" if input.numel() == 0 and not self._syncs_batch() else None

    def _run_monai_forward(
        self, forward: Callable[[Tensor, Tensor], Tensor], input: Tensor, target: Tensor, fallback_reason: str
    ) -> Tensor:
        """Run MONAI's own `forward`, in float32 or float64."""
        if self._syncs_batch():
            raise ValueError(f"sync_batch=True does not cover {fallback_reason}")
        if not torch.compiler.is_compiling() and input.numel():
            select("dice", input.device, fallback_reason)  # raises if a compiled backend is forced
        input = input if input.dtype == torch.float64 else input.float()
        return forward(input, target.to(input.dtype))


def _with_sync_batch(loss: _Class) -> _Class:
    """Give the class MONAI's signature plus `sync_batch`, for editors and for code that inspects signatures."""

    def init(self: _FusedMonaiLoss, *args: Any, **kwargs: Any) -> None:
        _FusedMonaiLoss.__init__(self, *args, **kwargs)

    given, extra = (inspect.signature(vars(base)["__init__"]) for base in (loss.__bases__[-1], _FusedMonaiLoss))
    signature = given.replace(parameters=[*given.parameters.values(), extra.parameters["sync_batch"]])
    vars(init)["__signature__"], init.__doc__ = signature, vars(loss.__bases__[-1])["__init__"].__doc__
    type.__setattr__(loss, "__init__", init)
    return loss


@_with_sync_batch
class DiceLoss(_FusedMonaiLoss, stock.DiceLoss):
    """The Dice loss: a drop-in ``monai.losses.DiceLoss`` that takes one pass forward and one backward.

    Args:
        *args, **kwargs: those of ``monai.losses.DiceLoss``.
        sync_batch: in training, compute the loss over the batches of all processes. It implies ``batch=True``.

    Example:
        >>> import torch
        >>> from fastcore.losses import DiceLoss
        >>> logits = torch.zeros(2, 4, 8, 8, 8)
        >>> labels = torch.arange(4).repeat(2, 1, 8, 8, 2)
        >>> round(DiceLoss(softmax=True, to_onehot_y=True)(logits, labels).item(), 3)
        0.75
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: the network's output, of shape (batch, classes, ...).
            target: masks of the same shape or, with ``to_onehot_y=True``, class indices of shape (batch, 1, ...).

        Returns:
            A scalar plain tensor, float32 unless ``input`` is float64. With ``reduction="none"`` it has shape (batch,
            classes, 1, ...), without the batch axis if ``batch=True``.
        """
        input, target = options.checked_tensors(input, target)
        if fallback_reason := self._unsupported_shape(input) or options.trainable_weights(self.class_weight):
            return self._run_monai_forward(super().forward, input, target, fallback_reason)
        input = options.other_act(self, input)
        spec = options.dice_spec(self, input, target, self.to_onehot_y)
        loss = self._run(input, target, Weights(options.dice_weight(self, input, spec)), spec)
        return loss if spec.reduce else options.per_class_losses_broadcastable(loss, input, spec)


@_with_sync_batch
class TverskyLoss(_FusedMonaiLoss, stock.TverskyLoss):
    """The Tversky loss: a drop-in ``monai.losses.TverskyLoss`` that takes one pass forward and one backward.

    Args:
        *args, **kwargs: those of ``monai.losses.TverskyLoss``.
        sync_batch: in training, compute the loss over the batches of all processes. It implies ``batch=True``.

    Example:
        >>> import torch
        >>> from fastcore.losses import TverskyLoss
        >>> logits = torch.zeros(2, 4, 8, 8, 8)
        >>> labels = torch.arange(4).repeat(2, 1, 8, 8, 2)
        >>> round(TverskyLoss(softmax=True, to_onehot_y=True, alpha=0.3, beta=0.7)(logits, labels).item(), 3)
        0.75
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: the network's output, of shape (batch, classes, ...).
            target: masks of the same shape or, with ``to_onehot_y=True``, class indices of shape (batch, 1, ...).

        Returns:
            A scalar plain tensor, float32 unless ``input`` is float64. With ``reduction="none"`` it has shape (batch,
            classes), or (classes,) if ``batch=True``.
        """
        input, target = options.checked_tensors(input, target)
        if fallback_reason := self._unsupported_shape(input) or options.tensor_options(self.alpha, self.beta):
            return self._run_monai_forward(super().forward, input, target, fallback_reason)
        input = options.other_act(self, input)
        # Dice is the Tversky index with everything doubled.
        spec = options.overlap_spec(self, input, target, self.to_onehot_y, "differing")._replace(
            form=dice_form(False, self.soft_label),
            fp_weight=2 * float(self.alpha),
            fn_weight=2 * float(self.beta),
            smooth_nr=2 * float(self.smooth_nr),
            smooth_dr=2 * float(self.smooth_dr),
        )
        loss = self._run(input, target, Weights(), spec)
        return loss if spec.reduce else options.per_class_losses(loss, spec)


class _DicePlusTerm(_FusedMonaiLoss):
    """A loss with a `dice` submodule and a second term, cross-entropy or focal loss."""

    dice: stock.DiceLoss

    def _run_both(self, input: Tensor, target: Tensor, weights: Weights, spec: DiceSpec, mean: bool) -> Tensor:
        if self.dice.other_act is None:
            return self._run(input, target, weights, spec, mean)
        # The second term reads the logits, while Dice reads `other_act` of them, so they take a call each.
        term = self._run(input, target, weights._replace(dice=None), spec._replace(first_channel=input.shape[1]), mean)
        return self._run_dice(input, target, weights, spec) + term

    def _run_dice(self, input: Tensor, target: Tensor, weights: Weights, spec: DiceSpec) -> Tensor:
        activated = options.other_act(self.dice, input)
        return self._run(activated, target, Weights(weights.dice), spec._replace(term=NO_TERM, weighted_mean=False))


@_with_sync_batch
class DiceCELoss(_DicePlusTerm, stock.DiceCELoss):
    """Dice plus cross-entropy: a drop-in ``monai.losses.DiceCELoss`` that takes one pass forward and one backward.

    Args:
        *args, **kwargs: those of ``monai.losses.DiceCELoss``.
        sync_batch: in training, compute the loss over the batches of all processes. It implies ``batch=True``.

    Example:
        >>> import torch
        >>> from fastcore.losses import DiceCELoss
        >>> logits = torch.zeros(2, 4, 8, 8, 8)
        >>> labels = torch.arange(4).repeat(2, 1, 8, 8, 2)
        >>> round(DiceCELoss(softmax=True, to_onehot_y=True)(logits, labels).item(), 3)
        2.136
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: the network's output, of shape (batch, classes, ...).
            target: masks of the same shape or, with ``to_onehot_y=True``, class indices of shape (batch, 1, ...).

        Returns:
            A scalar plain tensor, float32 unless ``input`` is float64.
        """
        input, target = options.checked_tensors(input, target)
        if (
            fallback_reason := self._unsupported_shape(input)
            or options.tensor_options(self.lambda_dice, self.lambda_ce)
            or self._unsupported_parts(input.shape[1])
        ):
            return self._run_monai_forward(super().forward, input, target, fallback_reason)
        options.check_compound(input, target)
        spec = options.dice_spec(self.dice, input, target, self.dice.to_onehot_y)
        classes = input.shape[1]
        second = self.cross_entropy if classes > 1 else self.binary_cross_entropy
        weight = second.weight if classes > 1 else self.binary_cross_entropy.pos_weight
        if weight is not None:
            # Checked before the Dice term's copy, which lacks the background and so would advise another length.
            if weight.numel() != classes:
                # In MONAI the Dice term raises first, unless it has one class or one weight for all.
                error = ValueError if weight.dim() and classes - spec.first_channel > 1 else RuntimeError
                raise error(
                    f"weight has {weight.numel()} values but input has {classes} classes; give one for each class, "
                    "the background included, since cross-entropy always counts it"
                )
            weight = weights_on_device(weight, input.device)
        weights = Weights(options.dice_weight(self.dice, input, spec))
        # Over class indices, torch's weighted mean divides by the voxels' total weight.
        weighted_mean = second.reduction == "mean" and spec.indices and weight is not None
        mean = second.reduction == "mean" and not weighted_mean
        spec = spec._replace(
            dice_scale=float(self.lambda_dice),
            term=CATEGORICAL if classes > 1 else BINARY,
            term_scale=float(self.lambda_ce),
            term_count=input.numel() // classes if mean else 1,
            weighted_mean=weighted_mean,
            smoothing=float(self.cross_entropy.label_smoothing),
        )
        weights = weights._replace(term=weight) if classes > 1 else weights._replace(positive=weight)
        return self._run_both(input, target, weights, spec, mean)

    def _unsupported_parts(self, classes: int) -> str | None:
        """A reason to run MONAI's code if the user has changed a submodule or method. Otherwise None."""
        entropy, binary = self.cross_entropy, self.binary_cross_entropy
        is_stock = (
            _is_stock_dice(self.dice)
            and type(self).ce is stock.DiceCELoss.ce
            and type(self).bce is stock.DiceCELoss.bce
            and "ce" not in self.__dict__
            and "bce" not in self.__dict__
            and type(entropy) is nn.CrossEntropyLoss
            and type(binary) is nn.BCEWithLogitsLoss
            and "none" not in (self.dice.reduction, entropy.reduction, binary.reduction)
            and not 0 <= entropy.ignore_index < classes
            and 0 <= entropy.label_smoothing <= 1
            and binary.weight is None
            and (classes > 1 or binary.pos_weight is None or binary.pos_weight.numel() == 1)
        )
        return (
            options.trainable_weights(self.dice.class_weight, entropy.weight, binary.pos_weight)
            if is_stock
            else _CHANGED_PARTS
        )


@_with_sync_batch
class DiceFocalLoss(_DicePlusTerm, stock.DiceFocalLoss):
    """Dice plus focal loss: a drop-in ``monai.losses.DiceFocalLoss`` that takes one pass forward and one backward.

    Args:
        *args, **kwargs: those of ``monai.losses.DiceFocalLoss``.
        sync_batch: in training, compute the loss over the batches of all processes. It implies ``batch=True``.

    Example:
        >>> import torch
        >>> from fastcore.losses import DiceFocalLoss
        >>> logits = torch.zeros(2, 4, 8, 8, 8)
        >>> labels = torch.arange(4).repeat(2, 1, 8, 8, 2)
        >>> round(DiceFocalLoss(softmax=True, to_onehot_y=True)(logits, labels).item(), 3)
        0.923
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: the network's output, of shape (batch, classes, ...).
            target: masks of the same shape or, with ``to_onehot_y=True``, class indices of shape (batch, 1, ...).

        Returns:
            A scalar plain tensor, float32 unless ``input`` is float64. With ``reduction="none"`` it has one value per
            voxel: (batch, classes, ...).
        """
        input, target = options.checked_tensors(input, target)
        if (
            fallback_reason := self._unsupported_shape(input)
            or options.tensor_options(self.lambda_dice, self.lambda_focal)
            or self._unsupported_parts()
        ):
            return self._run_monai_forward(super().forward, input, target, fallback_reason)
        options.check_compound(input, target)
        focal, spec = self.focal, options.dice_spec(self.dice, input, target, self.to_onehot_y)
        classes, voxels = input.shape[1] - spec.first_channel, math.prod(input.shape[2:])
        weight, alpha = focal.class_weight, focal.alpha
        if classes == 1 and not releases.FOCAL_LOSS_WEIGHS_A_LONE_CLASS:
            weight = None
        if weight is not None and weight.dim() and classes == 1:
            raise ValueError("Per-class class_weight is not supported for single-channel outputs.")
        if isinstance(alpha, Tensor) and alpha.dim() and len(alpha) != classes:
            raise ValueError(f"The length of alpha ({len(alpha)}) must match the number of classes ({classes}).")
        per_class = isinstance(alpha, Tensor) and alpha.dim() > 0
        weights = Weights(
            options.dice_weight(self.dice, input, spec),
            None if weight is None else options.class_weight(weight, classes, input),
            weights_on_device(torch.as_tensor(alpha), input.device) if per_class else None,
        )
        terms = {"mean": input.shape[0] * classes * voxels, "sum": voxels, "none": 1}[focal.reduction]
        spec = spec._replace(
            dice_scale=float(self.lambda_dice),
            term=FOCAL,
            term_scale=float(self.lambda_focal),
            term_count=terms,
            first_term_channel=spec.first_channel,
            gamma=float(focal.gamma),
            alpha_negative=1.0 if alpha is None or per_class else 1 - float(alpha),
            alpha_positive=1.0 if alpha is None or per_class else float(alpha),
        )
        if spec.reduce:
            return self._run_both(input, target, weights, spec, focal.reduction == "mean")
        dice = self._run_dice(input, target, weights, spec)
        return options.per_class_losses_broadcastable(dice, input, spec) + focal_map(input, target, weights, spec)

    def _unsupported_parts(self) -> str | None:
        """A reason to run MONAI's code if the user has changed a submodule. Otherwise None."""
        dice, focal = self.dice, self.focal
        is_stock = (
            _is_stock_dice(dice)
            and type(focal) is stock.FocalLoss
            and not (dice.to_onehot_y or focal.to_onehot_y or focal.use_softmax)
            and getattr(focal, "ignore_index", None) is None
            and (focal.include_background, focal.reduction) == (dice.include_background, dice.reduction)
        )
        if not is_stock:
            return _CHANGED_PARTS
        tensor_options = options.tensor_options(focal.gamma) or options.trainable_weights(
            dice.class_weight, focal.class_weight
        )
        return tensor_options or ("a negative gamma" if focal.gamma < 0 else None)


def _is_stock_dice(dice: nn.Module) -> bool:
    known = type(dice) in (stock.DiceLoss, DiceLoss) and getattr(dice, "ignore_index", None) is None
    return known and not has_forward_hooks(dice)  # a hook, such as one that logs the Dice term, must still run
