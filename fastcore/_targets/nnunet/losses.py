"""nnU-Net's Dice plus cross-entropy, for classes and for regions, on the Dice op."""

from __future__ import annotations

import functools
import pkgutil
from typing import Any

import torch
from torch import Tensor, nn

from fastcore._compat.loss_modules import has_global_hooks, has_hooks, runs_users_code
from fastcore._compat.modules import compiled_original
from fastcore._ops.dice import dice_loss, why_no_kernel
from fastcore._ops.dice.distributed import sync_dice_loss
from fastcore._ops.dice.spec import BINARY, CATEGORICAL, SIGMOID, SOFTMAX, DiceSpec, Weights
from fastcore._ops.select import select
from fastcore._targets.compare import compare, isolated, value_and_gradient
from fastcore._targets.subclasses import check_unchanged
from fastcore._targets.target import Reporter, Target, Unsupported

_LOSSES = "nnunetv2.training.loss"
_DICE_CLASSES = (f"{_LOSSES}.dice:MemoryEfficientSoftDiceLoss", f"{_LOSSES}.dice:SoftDiceLoss")
_CROSS_ENTROPY = f"{_LOSSES}.robust_ce_loss:RobustCrossEntropyLoss"
_SOFTMAX = "nnunetv2.utilities.helpers:softmax_helper_dim1"
_SMALLEST_DENOMINATOR = 1e-8  # nnU-Net raises a smaller one to this
_CERTAIN = 1e4  # a logit whose probability is exactly 0 or 1, and which float16 holds

_stock = functools.cache(pkgutil.resolve_name)


class CompoundLoss(Target):
    """An ignored voxel is given logits and a label that agree with certainty, so that it adds nothing to any sum."""

    part = "losses"

    def prepare(self, loss: Any, dice: Any, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, DiceSpec]:
        """The op's inputs, and the fields of its spec that depend on the kind of loss."""
        raise NotImplementedError

    def name(self, loss: Any, /, *args: Any, **kwargs: Any) -> str | None:
        return type(loss).__name__

    def run(self, reporter: Reporter, loss: Any, /, net_output: Tensor, target: Tensor) -> Tensor:
        check_unchanged(loss, _stock(self.path.removesuffix(".forward")), "forward")
        _check_tensors(net_output, target)
        dice: Any = compiled_original(loss.dc) or loss.dc  # on a GPU, the trainer compiles it
        if type(dice) not in map(_stock, _DICE_CLASSES):
            raise Unsupported(f"the Dice term is a {type(dice).__name__}")
        if has_global_hooks() or any(map(runs_users_code, (dice, loss.ce))) or has_hooks(loss.dc):
            raise Unsupported("hooks, which must see the loss's parts")
        if dice.smooth < _SMALLEST_DENOMINATOR or getattr(dice, "clip_tp", None) is not None:
            raise Unsupported("clip_tp, or a smooth below 1e-8")
        if not all(isinstance(weight, int | float) and weight for weight in (loss.weight_dice, loss.weight_ce)):
            raise Unsupported("a term's weight is 0, or is not a number")
        first_channel, (samples, channels) = int(not dice.do_bg), net_output.shape[:2]
        if channels == first_channel:
            raise Unsupported("no channel but the background")
        logits, labels, spec = self.prepare(loss, dice, net_output, target)
        spec = spec._replace(
            batch=bool(dice.batch_dice),
            first_channel=first_channel,
            smooth_nr=float(dice.smooth),
            smooth_dr=float(dice.smooth),
            dice_scale=float(loss.weight_dice),
            dice_count=(channels - first_channel) * (1 if dice.batch_dice else samples),
            term_scale=float(loss.weight_ce),
        )
        op = sync_dice_loss if dice.batch_dice and dice.ddp else dice_loss
        return op(logits, labels, Weights(), spec)[0] - loss.weight_dice  # minus the score, and not one minus it

    def run_checked(self, reporter: Reporter, loss: Any, /, net_output: Tensor, target: Tensor) -> Tensor:
        result = self.run(reporter, loss, net_output, target)
        with reporter.checking() as record, isolated(net_output):
            ours, stock = functools.partial(self.run, reporter, loss), functools.partial(self.original, loss)
            found = reporter.timed("ours", value_and_gradient, ours, net_output, target)
            expected = reporter.timed("stock", value_and_gradient, stock, net_output, target)
            for each in (found, expected):  # the terms have opposite signs, so their sum is no measure of rounding
                each["loss"] = each["loss"] + loss.weight_dice
            record(compare(found, expected))
        return result


def _check_tensors(logits: Tensor, target: Tensor) -> None:
    if not {type(logits), type(target)} <= {Tensor, nn.Parameter}:
        raise Unsupported(f"it was given a {type(logits).__name__} and a {type(target).__name__}")
    is_half = logits.dtype in (torch.float16, torch.bfloat16) and torch.is_autocast_enabled(logits.device.type)
    if logits.dtype != torch.float32 and not is_half:
        raise Unsupported(f"{logits.dtype} logits outside autocast")
    if logits.dim() < 3 or not logits.numel() or target.shape[2:] != logits.shape[2:] or len(target) != len(logits):
        raise Unsupported("logits and a target that are empty, or differ in shape")
    if select("dice", logits.device, reason := why_no_kernel(logits, target)) == "reference":
        raise Unsupported(reason or f"no compiled kernel runs on {logits.device.type}")


class DiceAndCrossEntropy(CompoundLoss):
    def prepare(self, loss: Any, dice: Any, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, DiceSpec]:
        ce, ignored, classes = loss.ce, loss.ignore_label, logits.shape[1]
        if type(ce) is not _stock(_CROSS_ENTROPY) or dice.apply_nonlin is not _stock(_SOFTMAX):
            raise Unsupported("the cross-entropy or the softmax has been exchanged")
        if ce.weight is not None or ce.label_smoothing or ce.reduction != "mean":
            raise Unsupported("the cross-entropy has weights, label smoothing or another reduction")
        if ce.ignore_index != ignored and (ignored is not None or 0 <= ce.ignore_index < classes):
            raise Unsupported("the cross-entropy ignores a class of its own")
        if target.shape[1] != 1 or classes == 1:
            raise Unsupported("a target that is not one channel of class indices")
        count = target.numel()
        if ignored is not None:
            if dice.do_bg:
                raise Unsupported("an ignore label together with do_bg=True")
            is_kept = target != ignored
            is_foreground = torch.arange(classes, device=logits.device).view(-1, *[1] * (logits.dim() - 2)) > 0
            logits = torch.where(is_kept, logits, (is_foreground * -_CERTAIN).to(logits.dtype))
            target, count = target * is_kept, max(int(is_kept.count_nonzero()), 1)
        return logits, target, DiceSpec(SOFTMAX, indices=True, term=CATEGORICAL, term_count=count)


class DiceAndBinaryCrossEntropy(CompoundLoss):
    def prepare(self, loss: Any, dice: Any, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, DiceSpec]:
        ce, has_mask = loss.ce, bool(loss.use_ignore_label)
        if type(ce) is not nn.BCEWithLogitsLoss or dice.apply_nonlin is not torch.sigmoid:
            raise Unsupported("the cross-entropy or the sigmoid has been exchanged")
        if ce.weight is not None or ce.pos_weight is not None or ce.reduction != ("none" if has_mask else "mean"):
            raise Unsupported("the cross-entropy has weights or another reduction")
        if target.shape[1] != logits.shape[1] + has_mask:
            raise Unsupported("a target that is not one mask for each region")
        count = logits.numel()
        if has_mask:
            if logits.is_cuda:
                raise Unsupported("with an ignore label, counting the other voxels would wait for the GPU")
            is_kept = target[:, -1:] != 1
            logits, target = torch.where(is_kept, logits, -_CERTAIN), target[:, :-1] * is_kept
            count = max(int(is_kept.count_nonzero()), 1)  # here nnU-Net adds up the regions, and does not average them
        return logits, target, DiceSpec(SIGMOID, term=BINARY, term_count=count)


DICE_AND_CE = DiceAndCrossEntropy(f"{_LOSSES}.compound_losses:DC_and_CE_loss.forward", *_DICE_CLASSES, _CROSS_ENTROPY)
DICE_AND_BCE = DiceAndBinaryCrossEntropy(f"{_LOSSES}.compound_losses:DC_and_BCE_loss.forward", *_DICE_CLASSES)
