"""Turns the options of MONAI's Dice losses into a `DiceSpec`, and checks input with MONAI's errors and warnings."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from fastcore._ops.dice.modules import dice_form, weights_on_device
from fastcore._ops.dice.spec import IDENTITY, SIGMOID, SOFTMAX, DiceSpec
from fastcore._ops.volume import check_device, plain


def checked_tensors(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    input, target = plain(input, "input"), plain(target, "target")
    check_device(input, "input", target, "target")
    if input.is_complex() or target.is_complex():
        raise TypeError(f"input and target must be real; got {input.dtype} and {target.dtype}")
    return input if input.is_floating_point() else input.float(), target


def other_act(loss: Any, input: Tensor) -> Tensor:
    return input if loss.other_act is None else loss.other_act(input)


def check_compound(input: Tensor, target: Tensor) -> None:
    if input.dim() != target.dim():
        raise ValueError(
            "the number of dimensions for input and target should be the same, "
            f"got shape {input.shape} and {target.shape}. Class indices need a channel axis of length 1."
        )
    if target.shape[1] not in (1, input.shape[1]):
        raise ValueError(
            "number of channels for target is neither 1 (without one-hot encoding) nor the same as input, "
            f"got shape {input.shape} and {target.shape}."
        )


def overlap_spec(loss: Any, input: Tensor, target: Tensor, to_onehot_y: bool, differs: str) -> DiceSpec:
    """The spec of the options that Dice and Tversky share. `differs` is MONAI's word in this loss's shape error."""
    multiclass = input.shape[1] > 1
    if not multiclass and not torch.compiler.is_compiling():
        given = {"softmax=True": loss.softmax, "to_onehot_y=True": to_onehot_y}
        for option, used in (given | {"include_background=False": not loss.include_background}).items():
            if used:
                warnings.warn(f"single channel prediction, `{option}` ignored.", stacklevel=3)
    indices = bool(to_onehot_y and multiclass)
    if indices and target.dim() > 1 and target.shape[1] != 1:
        raise AssertionError(
            f"labels should have a channel with length equal to one. With to_onehot_y=True, target has shape "
            f"{tuple(target.shape)} and input has shape {tuple(input.shape)}."
        )
    if target.shape != ((input.shape[0], 1, *input.shape[2:]) if indices else input.shape):
        hint = "; pass to_onehot_y=True for class indices" if target.shape[1:2] == (1,) and not indices else ""
        raise AssertionError(f"ground truth has {differs} shape ({target.shape}) from input ({input.shape}){hint}")
    if loss.reduction not in ("mean", "sum", "none"):
        raise ValueError(f'Unsupported reduction: {loss.reduction}, available options are ["mean", "sum", "none"].')
    first = 0 if loss.include_background or not multiclass else 1
    terms = (input.shape[1] - first) * (1 if loss.batch else input.shape[0])
    ignore_index = getattr(loss, "ignore_index", None)  # MONAI 1.6.0 lacks it
    return DiceSpec(
        activation=SIGMOID if loss.sigmoid else SOFTMAX if loss.softmax and multiclass else IDENTITY,
        indices=indices,
        ignore_index=None if ignore_index is None else int(ignore_index),
        batch=bool(loss.batch),
        reduce=loss.reduction != "none",
        first_channel=first,
        smooth_nr=float(loss.smooth_nr),
        smooth_dr=float(loss.smooth_dr),
        dice_count=terms if loss.reduction == "mean" else 1,
    )


def dice_spec(loss: Any, input: Tensor, target: Tensor, to_onehot_y: bool) -> DiceSpec:
    mismatch_weight = 2.0 if loss.jaccard else 1.0
    return overlap_spec(loss, input, target, to_onehot_y, "different")._replace(
        form=dice_form(loss.squared_pred, loss.soft_label), fp_weight=mismatch_weight, fn_weight=mismatch_weight
    )


def dice_weight(loss: Any, input: Tensor, spec: DiceSpec) -> Tensor | None:
    classes = input.shape[1] - spec.first_channel
    # MONAI ignores the weight when there is only one class.
    return None if loss.class_weight is None or classes == 1 else class_weight(loss.class_weight, classes, input)


def class_weight(weight: Tensor, classes: int, input: Tensor) -> Tensor:
    if weight.dim() and weight.numel() != classes:
        raise ValueError(
            f"The length of the `weight` sequence should be the same as the number of classes: got {weight.numel()} "
            f"for {classes}. With `include_background=False`, leave out the weight of class 0."
        )
    # Reading a weight on the GPU would sync, so there the kernels check it.
    if weight.is_cpu and not torch.compiler.is_compiling() and weight.min() < 0:
        raise ValueError(f"the value/values of the `weight` should be no less than 0. Got {weight.tolist()}.")
    return weights_on_device(weight, input.device)


def per_class_losses(losses: Tensor, spec: DiceSpec) -> Tensor:
    """The unreduced losses as MONAI returns them: (batch, classes), or (classes,) with `batch=True`."""
    losses = losses[:, spec.first_channel :].contiguous()
    return losses[0] if spec.batch else losses


def per_class_losses_broadcastable(losses: Tensor, input: Tensor, spec: DiceSpec) -> Tensor:
    """`per_class_losses`, with an axis of length 1 for each spatial axis."""
    losses = per_class_losses(losses, spec)
    return losses.view(*losses.shape, *[1] * (input.dim() - 2))
