"""MONAI's Dice losses. Each keeps MONAI's constructor, attributes and state, and turns them into a `DiceSpec`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import monai.losses as stock
import torch
from torch import Tensor, nn

from fastcore._ops.dice import focal_map
from fastcore._ops.dice.spec import BINARY, CATEGORICAL, FOCAL, NO_TERM, DiceSpec, Weights
from fastcore._ops.select import select
from fastcore.losses import _options as options
from fastcore.losses._base import FusedLoss, form_of, placed

_CHANGED = "a loss whose parts were replaced or changed"

_Class = TypeVar("_Class", bound=type)


class _Stock(FusedLoss):
    """Comes before a MONAI loss among a class's bases."""

    def __init__(self, *args: Any, sync_batch: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sync_batch = sync_batch
        if sync_batch:
            overlap: Any = getattr(self, "dice", self)
            overlap.batch = True

    def _odd_shape(self, input: Tensor) -> str | None:
        if input.dim() < 3:
            return "input without a spatial axis"
        return "empty input" if input.numel() == 0 and not self._syncs() else None

    def _unfused(self, forward: Callable[[Tensor, Tensor], Tensor], input: Tensor, target: Tensor, gap: str) -> Tensor:
        """MONAI's own code, in float32 or better."""
        if self._syncs():
            raise ValueError(f"sync_batch=True does not cover {gap}")
        if not torch.compiler.is_compiling() and input.numel():
            select("dice", input.device, gap)  # raises if a compiled backend is forced
        input = input if input.dtype == torch.float64 else input.float()
        return forward(input, target.to(input.dtype))


def _with_sync_batch(loss: _Class) -> _Class:
    """Shows MONAI's parameters and ours to whatever builds a loss from its signature."""

    def init(self: _Stock, *args: Any, **kwargs: Any) -> None:
        _Stock.__init__(self, *args, **kwargs)

    given, extra = (inspect.signature(vars(base)["__init__"]) for base in (loss.__bases__[-1], _Stock))
    signature = given.replace(parameters=[*given.parameters.values(), extra.parameters["sync_batch"]])
    vars(init)["__signature__"], init.__doc__ = signature, vars(loss.__bases__[-1])["__init__"].__doc__
    type.__setattr__(loss, "__init__", init)
    return loss


@_with_sync_batch
class DiceLoss(_Stock, stock.DiceLoss):
    """``monai.losses.DiceLoss``, fused. The loss is float32, or float64 for float64 input."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of ``input`` (batch, classes, ...) against masks of that shape, or one channel of indices."""
        input, target = options.tensors(input, target)
        if gap := self._odd_shape(input) or options.trained(self.class_weight):
            return self._unfused(super().forward, input, target, gap)
        input = options.other_act(self, input)
        spec = options.dice_spec(self, input, target, self.to_onehot_y)
        loss = self._run(input, target, Weights(options.dice_weight(self, input, spec)), spec)
        return loss if spec.reduce else options.broadcastable(loss, input, spec)


@_with_sync_batch
class TverskyLoss(_Stock, stock.TverskyLoss):
    """``monai.losses.TverskyLoss``, fused. The loss is float32, or float64 for float64 input."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of ``input`` (batch, classes, ...) against masks of that shape, or one channel of indices."""
        input, target = options.tensors(input, target)
        if gap := self._odd_shape(input) or options.learned(self.alpha, self.beta):
            return self._unfused(super().forward, input, target, gap)
        input = options.other_act(self, input)
        # Dice is the Tversky index with everything doubled.
        spec = options.overlap_spec(self, input, target, self.to_onehot_y, "differing")._replace(
            form=form_of(False, self.soft_label),
            over_weight=2 * float(self.alpha),
            under_weight=2 * float(self.beta),
            smooth_nr=2 * float(self.smooth_nr),
            smooth_dr=2 * float(self.smooth_dr),
        )
        loss = self._run(input, target, Weights(), spec)
        return loss if spec.reduce else options.counted(loss, spec)


class _Compound(_Stock):
    """Dice plus a second term."""

    dice: stock.DiceLoss

    def _run_both(self, input: Tensor, target: Tensor, weights: Weights, spec: DiceSpec, mean: bool) -> Tensor:
        if self.dice.other_act is None:
            return self._run(input, target, weights, spec, mean)
        # The second term reads the logits, and Dice what the user's function makes of them.
        term = self._run(input, target, weights._replace(dice=None), spec._replace(first_channel=input.shape[1]), mean)
        return self._run_dice(input, target, weights, spec) + term

    def _run_dice(self, input: Tensor, target: Tensor, weights: Weights, spec: DiceSpec) -> Tensor:
        activated = options.other_act(self.dice, input)
        return self._run(activated, target, Weights(weights.dice), spec._replace(term=NO_TERM, by_mass=False))


@_with_sync_batch
class DiceCELoss(_Compound, stock.DiceCELoss):
    """``monai.losses.DiceCELoss``, fused. The loss is float32, or float64 for float64 input."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of ``input`` (batch, classes, ...) against masks of that shape, or one channel of indices."""
        input, target = options.tensors(input, target)
        if (
            gap := self._odd_shape(input)
            or options.learned(self.lambda_dice, self.lambda_ce)
            or self._customised(input.shape[1])
        ):
            return self._unfused(super().forward, input, target, gap)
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
            weight = placed(weight, input.device)
        weights = Weights(options.dice_weight(self.dice, input, spec))
        # Over class indices, torch's weighted mean divides by the voxels' total weight.
        by_mass = second.reduction == "mean" and spec.indices and weight is not None
        mean = second.reduction == "mean" and not by_mass
        spec = spec._replace(
            dice_scale=float(self.lambda_dice),
            term=CATEGORICAL if classes > 1 else BINARY,
            term_scale=float(self.lambda_ce),
            term_count=input.numel() // classes if mean else 1,
            by_mass=by_mass,
            smoothing=float(self.cross_entropy.label_smoothing),
        )
        weights = weights._replace(term=weight) if classes > 1 else weights._replace(positive=weight)
        return self._run_both(input, target, weights, spec, mean)

    def _customised(self, classes: int) -> str | None:
        entropy, binary = self.cross_entropy, self.binary_cross_entropy
        usual = (
            _is_usual(self.dice)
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
        return options.trained(self.dice.class_weight, entropy.weight, binary.pos_weight) if usual else _CHANGED


@_with_sync_batch
class DiceFocalLoss(_Compound, stock.DiceFocalLoss):
    """``monai.losses.DiceFocalLoss``, fused. The loss is float32, or float64 for float64 input."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """The loss of ``input`` (batch, classes, ...) against masks of that shape, or one channel of indices."""
        input, target = options.tensors(input, target)
        if gap := self._odd_shape(input) or options.learned(self.lambda_dice, self.lambda_focal) or self._customised():
            return self._unfused(super().forward, input, target, gap)
        options.check_compound(input, target)
        focal, spec = self.focal, options.dice_spec(self.dice, input, target, self.to_onehot_y)
        classes, voxels = input.shape[1] - spec.first_channel, math.prod(input.shape[2:])
        weight, alpha = focal.class_weight, focal.alpha
        if weight is not None and weight.dim() and classes == 1:
            raise ValueError("Per-class class_weight is not supported for single-channel outputs.")
        if isinstance(alpha, Tensor) and alpha.dim() and len(alpha) != classes:
            raise ValueError(f"The length of alpha ({len(alpha)}) must match the number of classes ({classes}).")
        per_class = isinstance(alpha, Tensor) and alpha.dim() > 0
        weights = Weights(
            options.dice_weight(self.dice, input, spec),
            None if weight is None else options.class_weight(weight, classes, input),
            placed(torch.as_tensor(alpha), input.device) if per_class else None,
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
        return options.broadcastable(dice, input, spec) + focal_map(input, target, weights, spec)

    def _customised(self) -> str | None:
        dice, focal = self.dice, self.focal
        usual = (
            _is_usual(dice)
            and type(focal) is stock.FocalLoss
            and not (dice.to_onehot_y or focal.to_onehot_y or focal.use_softmax)
            and getattr(focal, "ignore_index", None) is None
            and (focal.include_background, focal.reduction) == (dice.include_background, dice.reduction)
        )
        if not usual:
            return _CHANGED
        learned = options.learned(focal.gamma) or options.trained(dice.class_weight, focal.class_weight)
        return learned or ("a negative gamma" if focal.gamma < 0 else None)


def _is_usual(dice: nn.Module) -> bool:
    known = type(dice) in (stock.DiceLoss, DiceLoss) and getattr(dice, "ignore_index", None) is None
    return known and not dice._forward_hooks  # users log the Dice term with one
