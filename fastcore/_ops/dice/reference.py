"""The definition of the Dice losses, on (batch, channel, voxel) tensors.

With p the activated logit and t the label, these are summed over the voxels of each sample and channel:

    form      intersection    false positives    false negatives
    PLAIN     p t             p (1 - t)          (1 - p) t
    SQUARED   p t             (p - t)^2          0
    SOFT      min(p, t)       max(p - t, 0)      max(t - p, 0)

The mismatch is fp_weight * false positives + fn_weight * false negatives, and Dice is
2 intersection / (2 intersection + mismatch). That equals MONAI's formula, but subtracts no large sums, so it stays
precise for near-perfect and for near-empty predictions.

A "sums" tensor has four numbers in its last axis: the intersection, the mismatch, the second term (cross-entropy or
focal loss) and the sum of the labels. `grad_x` means the gradient of the loss with respect to x.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from fastcore._compat.loss_modules import assert_without_sync
from fastcore._compat.tracing import in_func_transform, is_plain_eager
from fastcore._ops.dice.spec import (
    BAD_VALUES,
    BINARY,
    CATEGORICAL,
    FOCAL,
    IDENTITY,
    SIGMOID,
    SOFT,
    SOFTMAX,
    SQUARED,
    Copies,
    DiceSpec,
    Weights,
    class_index_error,
)
from fastcore._ops.labels import ignore_weights, one_hot, voxel_chunks


def definition(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> Tensor:
    """The loss through ordinary autograd: differentiable to any order, in both inputs."""
    return finalize(_sums(_recorded(logits, labels, spec), weights.positive), weights, spec)[0]


def focal_map(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> Tensor:
    v, first = _recorded(logits, labels, spec._replace(activation=IDENTITY)), spec.first_term_channel
    positive, weight = (_per_channel(w, first, v.x)[:, None] for w in (weights.positive, weights.term))
    return (spec.scales[1] * weight * v.focal_factor(positive) * v.entropy())[:, first:]


def differentiable_sums(logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec) -> Tensor:
    return _sums(_recorded(logits, labels, spec), pos_weight).sum(0)


def sums(
    logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec, copies: Copies | None = None
) -> tuple[Tensor, float]:
    """The batch's (channel, 4) sums in float64, and the largest value of a mask."""
    totals, max_label = _accumulate(logits, labels, pos_weight, spec, copies)
    return totals.sum(0, dtype=torch.float64), max_label


def forward(
    logits: Tensor,
    labels: Tensor,
    weights: Weights,
    spec: DiceSpec,
    loss: Tensor,
    sum_grads: Tensor,
    copies: Copies | None = None,
) -> float:
    """Fill `loss`, `sum_grads` and `copies`, and return the largest value in a mask, or 0 on a GPU."""
    totals, max_label = _accumulate(logits, labels, weights.positive, spec, copies)
    value, grads = finalize(totals, weights, spec)
    loss.copy_(value)
    sum_grads.copy_(grads)
    return max_label


@torch.no_grad()  # a traced graph calls it with gradients on
def backward(
    logits: Tensor,
    labels: Tensor,
    pos_weight: Tensor | None,
    spec: DiceSpec,
    sum_grads: Tensor,
    grad_output: Tensor,
    gradient: Tensor,
) -> None:
    """Fill `gradient`, which has the logits' shape. On the CPU it may be `logits` itself."""
    scaled_grads = (sum_grads * grad_output.unsqueeze(-1)).split(1, dim=2)
    for x, t, out in voxel_chunks(logits.shape[1], logits, labels, gradient):
        out.copy_(_gradient(_Activations(x, t, spec), pos_weight, *scaled_grads))


def _accumulate(
    logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec, copies: Copies | None
) -> tuple[Tensor, float]:
    if copies:
        copies.logits.copy_(logits)
        pairs = voxel_chunks(logits.shape[1], copies.labels.copy_(labels), labels)
        if copies.labels.dtype != labels.dtype and not all(torch.equal(*pair) for pair in pairs):
            copies.labels = labels.clone()
    parts, max_label = [], 0.0
    for x, t in voxel_chunks(logits.shape[1], logits, labels):
        voxels = _Activations(x, t, spec)
        parts.append(_sums(voxels, pos_weight))
        if x.is_cpu:
            max_label = max(max_label, voxels.t.max().item())
    return torch.stack(parts).sum(0), max_label


def _recorded(logits: Tensor, labels: Tensor, spec: DiceSpec) -> _Activations:
    """Activations for autograd to record. It saves copies, since the caller may overwrite its own tensors."""
    if torch.is_grad_enabled() and (logits.requires_grad or labels.requires_grad):
        logits, labels = logits.clone(), labels.clone()
    return _Activations(logits, labels, spec)


class _Activations:
    """The probabilities `p` and `not_p`, the masks `t`, and `error` = p - t, for one chunk of voxels.

    To keep its precision, 1 - p is never computed by subtracting two numbers close to 1. Under a softmax, at most one
    class of a voxel is `dominant`, and its 1 - p is the sum of the others' p, `top_not_p`.
    """

    def __init__(self, logits: Tensor, labels: Tensor, spec: DiceSpec) -> None:
        self.spec = spec
        self.x = x = logits if logits.dtype == torch.float64 else logits.float()
        t = labels.to(x.dtype)
        self.keep = keep = None if spec.ignore_index is None else ignore_weights(t, spec.ignore_index)
        if spec.indices:
            t = _one_hot_masks(t, keep, x.shape[1])
        if spec.activation == SOFTMAX or spec.term == CATEGORICAL:
            self.softmax = x.softmax(1)
            self.dominant = self.softmax > 0.7
            self.top_not_p = torch.where(self.dominant, 0, self.softmax).sum(1, keepdim=True)
        if spec.activation == SOFTMAX:
            p, not_p = self.softmax, torch.where(self.dominant, self.top_not_p, 1 - self.softmax)
        else:
            p, not_p = (x.sigmoid(), (-x).sigmoid()) if spec.activation == SIGMOID else (x, 1 - x)
        self.activated = p, not_p
        self.error = x - t if spec.activation == IDENTITY else p * (1 - t) - not_p * t
        if keep is not None:
            p, not_p, t, self.error = p * keep, not_p * keep + (1 - keep), t * keep, self.error * keep
        self.p, self.not_p, self.t = p, not_p, t

    def smooth_labels(self) -> Tensor:
        return (1 - self.spec.smoothing) * self.t + self.spec.smoothing / self.t.shape[1]

    def entropy(self, positive: Tensor | float = 1.0) -> Tensor:
        return -(positive * self.t * logsigmoid(self.x) + (1 - self.t) * logsigmoid(-self.x))

    def focal_factor(self, positive: Tensor) -> Tensor:
        """The factor that turns binary cross-entropy into focal loss."""
        spec, t = self.spec, self.t
        alpha = (spec.alpha_negative * (1 - t) + spec.alpha_positive * t) * torch.where(t == 1, positive, 1)
        return alpha * (spec.gamma * logsigmoid(self.x * (1 - 2 * t))).exp()


def _one_hot_masks(indices: Tensor, keep: Tensor | None, classes: int) -> Tensor:
    """One mask per class. An invalid index stops the program, but for giving NaN under torch.func."""
    invalid = ~((indices > -1) & (indices < classes))
    if keep is not None:
        invalid = invalid & (keep != 0)
    # Only a plain CPU tensor can be read without a GPU sync or a graph break.
    if invalid.is_cpu and is_plain_eager(invalid):
        if invalid.any():
            raise class_index_error(indices[invalid][0].item(), classes)
    elif not in_func_transform():
        assert_without_sync(~invalid.any(), BAD_VALUES)
    return torch.where(invalid, torch.nan, one_hot(indices.detach().trunc(), classes).to(indices.dtype))


def _per_channel(weights: Tensor | None, first: int, like: Tensor) -> Tensor:
    """A weight for each channel of `like`: zero before `first`."""
    count = like.shape[1] - first
    return pad(like.new_ones(count) if weights is None else weights.to(like.dtype).expand(count), (first, 0))


def _sums(v: _Activations, pos_weight: Tensor | None) -> Tensor:
    spec, p, t = v.spec, v.p, v.t
    if spec.form == SQUARED:
        intersection, mismatch = p * t, spec.fp_weight * v.error.square()
    elif spec.form == SOFT:
        # MONAI uses |p| and |t|, which matters only where one is negative.
        excess, distance = torch.where((p > 0) & (t > 0), v.error, p.abs() - t.abs()), v.error.abs()
        smaller = torch.where(excess > 0, t.abs(), torch.where(excess < 0, p.abs(), (p.abs() + t.abs()) / 2))
        intersection = torch.where(p.sign() * t.sign() > 0, smaller, (p.abs() + t.abs() - distance) / 2)
        mismatch = spec.fp_weight / 2 * (distance + excess) + spec.fn_weight / 2 * (distance - excess)
    else:
        intersection, mismatch = p * t, spec.fp_weight * p * (1 - t) + spec.fn_weight * v.not_p * t

    positive = _per_channel(pos_weight, spec.first_term_channel, t)[:, None]
    if spec.term == CATEGORICAL:
        smooth = v.smooth_labels()
        log_p = torch.where(v.dominant, (-v.top_not_p.clamp(max=0.5)).log1p(), v.x.log_softmax(1))
        term = -smooth * torch.where((smooth == 0) & log_p.isinf(), 0, log_p)  # a logit of -inf may rule a class out
    elif spec.term == FOCAL:
        term = v.focal_factor(positive) * v.entropy()
    else:
        term = v.entropy(positive) if spec.term == BINARY else t[:, :, :0]
    return torch.stack([intersection.sum(2), mismatch.sum(2), term.sum(2), t.sum(2)], dim=2)


def finalize(sums: Tensor, weights: Weights, spec: DiceSpec) -> tuple[Tensor, Tensor]:
    """From (batch, channel, 4) sums: the loss, and its gradient with respect to the first three sums."""
    intersection, mismatch, term, label_sum = (sums.sum(0, keepdim=True) if spec.batch else sums).unbind(2)
    channel = torch.arange(sums.shape[1], device=sums.device)
    counted = channel >= spec.first_channel
    term_weight = _per_channel(weights.term, spec.first_term_channel, sums)
    grad_term = spec.scales[1] * term_weight / ((term_weight * label_sum).sum() if spec.weighted_mean else 1)

    matched = torch.where(counted, 2 * intersection + spec.smooth_nr, 0)
    numerator = torch.where(counted, mismatch + (spec.smooth_dr - spec.smooth_nr), 0)
    denominator = torch.where(counted, 2 * intersection + mismatch + spec.smooth_dr, 1)
    ratio_scale = spec.scales[0] * _per_channel(weights.dice, spec.first_channel, sums) / denominator
    losses = ratio_scale * numerator + grad_term * torch.where(channel >= spec.first_term_channel, term, 0)
    sum_grads = torch.stack(
        [ratio_scale * -2 * numerator / denominator, ratio_scale * matched / denominator, grad_term.expand_as(term)],
        dim=2,
    )
    return losses.sum() if spec.reduce else losses, sum_grads


def _gradient(
    v: _Activations, pos_weight: Tensor | None, grad_intersection: Tensor, grad_mismatch: Tensor, grad_term: Tensor
) -> Tensor:
    spec, x, t = v.spec, v.x, v.t
    grad_fp, grad_fn = grad_mismatch * spec.fp_weight, grad_mismatch * spec.fn_weight
    if spec.form == SQUARED:
        grad_p = grad_intersection * t + 2 * grad_fp * v.error
    elif spec.form == SOFT:
        sign_p, sign_error = v.p.sign(), v.error.sign()
        grad_p = (grad_intersection - grad_fn) * (sign_p - sign_error) / 2 + grad_fp * (sign_p + sign_error) / 2
    else:
        grad_p = (grad_intersection - grad_fn) * t + grad_fp * (1 - t)
    if v.keep is not None:
        grad_p = grad_p * v.keep

    p, not_p = v.activated
    grad_x = grad_p * p * not_p if spec.activation == SIGMOID else grad_p if spec.activation == IDENTITY else 0
    grad_log_p = grad_p * p if spec.activation == SOFTMAX else 0
    positive = _per_channel(pos_weight, spec.first_term_channel, t)[:, None]
    if spec.term == BINARY:
        grad_x = grad_x + grad_term * ((1 - t) * x.sigmoid() - positive * t * (-x).sigmoid())
    elif spec.term == FOCAL:
        label_sign, error = 2 * t - 1, (1 - t) * x.sigmoid() - t * (-x).sigmoid()
        slope = error - spec.gamma * label_sign * (label_sign * x).sigmoid() * v.entropy()
        # A background that is left out need not be finite.
        grad_x = grad_x + torch.where(grad_term != 0, grad_term * v.focal_factor(positive) * slope, 0)
    elif spec.term == CATEGORICAL:
        grad_log_p = grad_log_p - grad_term * v.smooth_labels()
    if isinstance(grad_log_p, Tensor):
        # With h = grad_log_p, the gradient through a softmax is h - p sum(h). For a dominant class the two terms would
        # cancel, so there it is (1 - p) sum(h) minus the other classes' h.
        total, others = grad_log_p.sum(1, keepdim=True), torch.where(v.dominant, 0, grad_log_p).sum(1, keepdim=True)
        grad_x = grad_x + torch.where(v.dominant, v.top_not_p * total - others, grad_log_p - v.softmax * total)
    return torch.as_tensor(grad_x)
