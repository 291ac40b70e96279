"""MONAI's Dice and focal losses, each as a `DiceSpec` for the one op that computes them all."""

from __future__ import annotations

import math
from typing import Any

import torch
from monai.losses.dice import DiceCELoss, DiceFocalLoss, DiceLoss
from monai.losses.focal_loss import FocalLoss
from monai.losses.tversky import TverskyLoss
from torch import Tensor, nn

from fastcore._compat import releases
from fastcore._compat.loss_modules import runs_users_code
from fastcore._ops.dice import focal_map
from fastcore._ops.dice.modules import dice_form, weights_on_device
from fastcore._ops.dice.spec import BINARY, CATEGORICAL, FOCAL, NO_TERM, DiceSpec, Weights
from fastcore._targets.monai.losses import options
from fastcore._targets.monai.losses.forward import Forward, Run
from fastcore._targets.target import Reporter, Unsupported
from fastcore._tree import as_plain_tensor

_CHANGED_PARTS = "a loss whose parts were replaced, changed or given hooks"


class _Dice(Forward):
    def why_not(self, loss: Any, classes: int) -> str | None:
        return _trainable_weights(loss.class_weight)

    def fused(self, loss: Any, input: Tensor, target: Tensor, run: Run) -> Tensor:
        input = options.other_act(loss, input)
        spec = options.dice_spec(loss, input, target, loss.to_onehot_y)
        result = run(input, target, Weights(options.dice_weight(loss, input, spec)), spec)
        return result if spec.reduce else options.per_class_losses_broadcastable(result, input, spec)


class _Tversky(Forward):
    def why_not(self, loss: Any, classes: int) -> str | None:
        return _tensor_options(loss.alpha, loss.beta)

    def fused(self, loss: Any, input: Tensor, target: Tensor, run: Run) -> Tensor:
        input = options.other_act(loss, input)
        # Dice is the Tversky index with everything doubled.
        spec = options.overlap_spec(loss, input, target, loss.to_onehot_y, "differing")._replace(
            form=dice_form(False, loss.soft_label),
            fp_weight=2 * float(loss.alpha),
            fn_weight=2 * float(loss.beta),
            smooth_nr=2 * float(loss.smooth_nr),
            smooth_dr=2 * float(loss.smooth_dr),
        )
        result = run(input, target, Weights(), spec)
        return result if spec.reduce else options.per_class_losses(result, spec)


class _DiceCE(Forward):
    has_submodules = True

    def why_not(self, loss: Any, classes: int) -> str | None:
        dice, entropy, binary = loss.dice, loss.cross_entropy, loss.binary_cross_entropy
        is_stock = (
            _is_stock_dice(dice)
            and type(loss).ce is DiceCELoss.ce
            and type(loss).bce is DiceCELoss.bce
            and "ce" not in loss.__dict__
            and "bce" not in loss.__dict__
            and type(entropy) is nn.CrossEntropyLoss
            and type(binary) is nn.BCEWithLogitsLoss
            and not runs_users_code(entropy if classes > 1 else binary)
            and "none" not in (dice.reduction, entropy.reduction, binary.reduction)
            and not 0 <= entropy.ignore_index < classes
            and 0 <= entropy.label_smoothing <= 1
            and binary.weight is None
            and (classes > 1 or binary.pos_weight is None or binary.pos_weight.numel() == 1)
        )
        if not is_stock:
            return _CHANGED_PARTS
        weights = dice.class_weight, entropy.weight, binary.pos_weight
        return _tensor_options(loss.lambda_dice, loss.lambda_ce) or _trainable_weights(*weights)

    def fused(self, loss: Any, input: Tensor, target: Tensor, run: Run) -> Tensor:
        options.check_compound(input, target)
        spec = options.dice_spec(loss.dice, input, target, loss.dice.to_onehot_y)
        classes = input.shape[1]
        second = loss.cross_entropy if classes > 1 else loss.binary_cross_entropy
        weight = second.weight if classes > 1 else loss.binary_cross_entropy.pos_weight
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
        weights = Weights(options.dice_weight(loss.dice, input, spec))
        # Over class indices, torch's weighted mean divides by the voxels' total weight.
        weighted_mean = second.reduction == "mean" and spec.indices and weight is not None
        mean = second.reduction == "mean" and not weighted_mean
        spec = spec._replace(
            dice_scale=float(loss.lambda_dice),
            term=CATEGORICAL if classes > 1 else BINARY,
            term_scale=float(loss.lambda_ce),
            term_count=input.numel() // classes if mean else 1,
            weighted_mean=weighted_mean,
            smoothing=float(loss.cross_entropy.label_smoothing),
        )
        weights = weights._replace(term=weight) if classes > 1 else weights._replace(positive=weight)
        return _both_terms(loss.dice, input, target, weights, spec, mean, run)


class _DiceFocal(Forward):
    has_submodules = True

    def why_not(self, loss: Any, classes: int) -> str | None:
        dice, focal = loss.dice, loss.focal
        is_stock = (
            _is_stock_dice(dice)
            and type(focal) is FocalLoss
            and not runs_users_code(focal)
            and not (dice.to_onehot_y or focal.to_onehot_y or focal.use_softmax)
            and getattr(focal, "ignore_index", None) is None
            and (focal.include_background, focal.reduction) == (dice.include_background, dice.reduction)
        )
        if not is_stock:
            return _CHANGED_PARTS
        return (
            _tensor_options(loss.lambda_dice, loss.lambda_focal)
            or _trainable_weights(dice.class_weight)
            or _why_no_focal_term(focal)
        )

    def fused(self, loss: Any, input: Tensor, target: Tensor, run: Run) -> Tensor:
        options.check_compound(input, target)
        focal, spec = loss.focal, options.dice_spec(loss.dice, input, target, loss.to_onehot_y)
        weights, spec = _focal_term(focal, input, spec, float(loss.lambda_dice), float(loss.lambda_focal))
        weights = weights._replace(dice=options.dice_weight(loss.dice, input, spec))
        if spec.reduce:
            return _both_terms(loss.dice, input, target, weights, spec, focal.reduction == "mean", run)
        dice = _dice_term(loss.dice, input, target, weights, spec, run)
        return options.per_class_losses_broadcastable(dice, input, spec) + focal_map(input, target, weights, spec)


class _Focal(Forward):
    def intercept(self, reporter: Reporter, loss: Any, /, input: Any, target: Any) -> Any:
        """A classifier's scores, and tensors on a GPU, are not even counted."""
        is_image = isinstance(input, Tensor) and (logits := as_plain_tensor(input)).is_cpu and logits.dim() > 2
        return (reporter.replace if is_image else self.original)(loss, input, target)

    def why_not(self, loss: Any, classes: int) -> str | None:
        if loss.use_softmax or getattr(loss, "ignore_index", None) is not None or loss.reduction not in ("mean", "sum"):
            return "use_softmax, ignore_index or no reduction"
        if classes == 1 and (loss.to_onehot_y or not loss.include_background):
            return "an option that needs more than one channel"
        return _why_no_focal_term(loss)

    def fused(self, loss: Any, input: Tensor, target: Tensor, run: Run) -> Tensor:
        if target.shape != ((len(input), 1, *input.shape[2:]) if loss.to_onehot_y else input.shape):
            raise Unsupported("a target of another shape")
        if not loss.include_background and not (input.detach()[:, 0].sum() + target[:, 0].sum()).isfinite():
            raise Unsupported("a background that is not finite")  # MONAI cuts it off, and the op multiplies it by zero
        spec = DiceSpec(indices=bool(loss.to_onehot_y), first_channel=int(not loss.include_background))
        weights, spec = _focal_term(loss, input, spec, 0.0, 1.0)
        return run(input, target, weights, spec._replace(first_channel=input.shape[1]))


def _why_no_focal_term(focal: Any) -> str | None:
    return (
        _tensor_options(focal.gamma)
        or _trainable_weights(focal.class_weight, focal.alpha if isinstance(focal.alpha, Tensor) else None)
        or ("a negative gamma" if focal.gamma < 0 else None)
    )


def _focal_term(focal: Any, input: Tensor, spec: DiceSpec, dice_scale: float, scale: float) -> tuple[Weights, DiceSpec]:
    """Its weights, and the spec with it as the second term, over the channels of the first."""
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
        None,
        None if weight is None else options.class_weight(weight, classes, input),
        weights_on_device(torch.as_tensor(alpha), input.device) if per_class else None,
    )
    return weights, spec._replace(
        dice_scale=dice_scale,
        term=FOCAL,
        term_scale=scale,
        term_count={"mean": input.shape[0] * classes * voxels, "sum": voxels, "none": 1}[focal.reduction],
        first_term_channel=spec.first_channel,
        gamma=float(focal.gamma),
        alpha_negative=1.0 if alpha is None or per_class else 1 - float(alpha),
        alpha_positive=1.0 if alpha is None or per_class else float(alpha),
    )


def _both_terms(
    dice: DiceLoss, input: Tensor, target: Tensor, weights: Weights, spec: DiceSpec, mean: bool, run: Run
) -> Tensor:
    if dice.other_act is None:
        return run(input, target, weights, spec, mean)
    # The second term reads the logits, while Dice reads `other_act` of them, so they take a call each.
    term = run(input, target, weights._replace(dice=None), spec._replace(first_channel=input.shape[1]), mean)
    return _dice_term(dice, input, target, weights, spec, run) + term


def _dice_term(dice: DiceLoss, input: Tensor, target: Tensor, weights: Weights, spec: DiceSpec, run: Run) -> Tensor:
    spec = spec._replace(term=NO_TERM, weighted_mean=False)
    return run(options.other_act(dice, input), target, Weights(weights.dice), spec)


def _is_stock_dice(dice: nn.Module) -> bool:
    # A program may have rebound MONAI's name to the drop-in, whose last base is the stock class.
    kind = type(dice)
    is_known = kind is DiceLoss or (kind.__module__.startswith("fastcore.") and kind.__bases__[-1] is DiceLoss)
    return is_known and getattr(dice, "ignore_index", None) is None and not runs_users_code(dice)


def _tensor_options(*numbers: float | Tensor) -> str | None:
    """A tensor may need a gradient."""
    return "options given as tensors" if any(isinstance(number, Tensor) for number in numbers) else None


def _trainable_weights(*weights: Tensor | None) -> str | None:
    return "weights that need a gradient" if any(w is not None and w.requires_grad for w in weights) else None


DICE, TVERSKY = _Dice(DiceLoss), _Tversky(TverskyLoss)
DICE_CE, DICE_FOCAL = _DiceCE(DiceCELoss), _DiceFocal(DiceFocalLoss)
_Focal(FocalLoss)
