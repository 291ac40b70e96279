"""The losses of the Dice family, on (batch, channel, voxel) tensors.

With p the activated logit and t the label, each sample and channel has these sums:

    form      overlap      over             under
    PLAIN     p t          p (1 - t)        (1 - p) t
    SQUARED   p t          (p - t)^2        0
    SOFT      min(p, t)    max(p - t, 0)    max(t - p, 0)

Miss is a weighted sum of over and under, and Dice is 2 overlap / (2 overlap + miss). That equals MONAI's formula,
but no sum is a difference of large numbers, so both a near-perfect and a near-empty prediction keep their digits.
Two more sums serve the second term: the term itself (cross-entropy or focal loss), and the labels' mass.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from fastcore._ops.dice.spec import (
    BINARY,
    CATEGORICAL,
    FOCAL,
    IDENTITY,
    SIGMOID,
    SOFT,
    SOFTMAX,
    SQUARED,
    DiceSpec,
    Weights,
    stray_index,
)
from fastcore._ops.labels import kept, one_hot, pieces


def definition(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> Tensor:
    """The loss through ordinary autograd: differentiable to any order, in both inputs."""
    return finish(_sums(_Voxels(logits, labels, spec), weights.positive), weights, spec)[0]


def focal_map(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec) -> Tensor:
    v, first = _Voxels(logits, labels, spec._replace(activation=IDENTITY)), spec.first_term_channel
    positive, weight = (_per_channel(w, first, v.x)[:, None] for w in (weights.positive, weights.term))
    return (spec.factors[1] * weight * v.focus(positive) * v.entropy())[:, first:]


def differentiable_sums(logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec) -> Tensor:
    return _sums(_Voxels(logits, labels, spec), pos_weight).sum(0)


def sums(logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec) -> tuple[Tensor, float]:
    """The batch's (channel, 4) sums in float64, and the largest value of a mask."""
    gathered, largest = _gather(logits, labels, pos_weight, spec)
    return gathered.sum(0, dtype=torch.float64), largest


def forward(logits: Tensor, labels: Tensor, weights: Weights, spec: DiceSpec, loss: Tensor, slopes: Tensor) -> float:
    gathered, largest = _gather(logits, labels, weights.positive, spec)
    value, by_sums = finish(gathered, weights, spec)
    loss.copy_(value)
    slopes.copy_(by_sums)
    return largest


@torch.no_grad()  # a traced graph calls it with gradients on
def backward(
    logits: Tensor,
    labels: Tensor,
    pos_weight: Tensor | None,
    spec: DiceSpec,
    slopes: Tensor,
    upstream: Tensor,
    gradient: Tensor,
) -> None:
    by_sums = (slopes * upstream.unsqueeze(-1)).split(1, dim=2)
    for x, t, out in pieces(logits.shape[1], logits, labels, gradient):
        out.copy_(_gradient(_Voxels(x, t, spec), pos_weight, *by_sums))


def _gather(logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec) -> tuple[Tensor, float]:
    parts, largest = [], 0.0
    for x, t in pieces(logits.shape[1], logits, labels):
        voxels = _Voxels(x, t, spec)
        parts.append(_sums(voxels, pos_weight))
        if x.is_cpu:
            largest = max(largest, voxels.t.max().item())
    return torch.stack(parts).sum(0), largest


class _Voxels:
    """The activations and masks of a piece. 1 - p is never found by subtracting two numbers close to 1."""

    def __init__(self, logits: Tensor, labels: Tensor, spec: DiceSpec) -> None:
        self.spec = spec
        self.x = x = logits if logits.dtype == torch.float64 else logits.float()
        t = labels.to(x.dtype)
        self.keep = keep = None if spec.ignore_index is None else kept(t, spec.ignore_index)
        if spec.indices:
            t = _masks(t, keep, x.shape[1])
        if spec.activation == SOFTMAX or spec.term == CATEGORICAL:
            self.softmax = x.softmax(1)
            self.leads = self.softmax > 0.7
            self.rest = torch.where(self.leads, 0, self.softmax).sum(1, keepdim=True)
        if spec.activation == SOFTMAX:
            p, not_p = self.softmax, torch.where(self.leads, self.rest, 1 - self.softmax)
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

    def focus(self, positive: Tensor) -> Tensor:
        """The focal loss's factor on the entropy."""
        spec, t = self.spec, self.t
        alpha = (spec.alpha_negative * (1 - t) + spec.alpha_positive * t) * torch.where(t == 1, positive, 1)
        return alpha * (spec.gamma * logsigmoid(self.x * (1 - 2 * t))).exp()


def _masks(indices: Tensor, keep: Tensor | None, classes: int) -> Tensor:
    stray = ~((indices > -1) & (indices < classes))
    if keep is not None:
        stray = stray & (keep != 0)
    # Only a plain CPU tensor can be looked at without a sync or a graph break.
    traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if stray.is_cpu and type(stray) is Tensor and not traced and stray.any():
        raise stray_index(indices[stray][0].item(), classes)
    return torch.where(stray, torch.nan, one_hot(indices.detach().trunc(), classes).to(indices.dtype))


def _per_channel(weights: Tensor | None, first: int, like: Tensor) -> Tensor:
    """A weight for each channel of `like`: zero before `first`."""
    count = like.shape[1] - first
    return pad(like.new_ones(count) if weights is None else weights.to(like.dtype).expand(count), (first, 0))


def _sums(v: _Voxels, pos_weight: Tensor | None) -> Tensor:
    spec, p, t = v.spec, v.p, v.t
    if spec.form == SQUARED:
        overlap, miss = p * t, spec.over_weight * v.error.square()
    elif spec.form == SOFT:
        # MONAI takes the sizes of p and t, which matters only where one is negative.
        excess, apart = torch.where((p > 0) & (t > 0), v.error, p.abs() - t.abs()), v.error.abs()
        smaller = torch.where(excess > 0, t.abs(), torch.where(excess < 0, p.abs(), (p.abs() + t.abs()) / 2))
        overlap = torch.where(p.sign() * t.sign() > 0, smaller, (p.abs() + t.abs() - apart) / 2)
        miss = spec.over_weight / 2 * (apart + excess) + spec.under_weight / 2 * (apart - excess)
    else:
        overlap, miss = p * t, spec.over_weight * p * (1 - t) + spec.under_weight * v.not_p * t

    positive = _per_channel(pos_weight, spec.first_term_channel, t)[:, None]
    if spec.term == CATEGORICAL:
        smooth = v.smooth_labels()
        log_p = torch.where(v.leads, (-v.rest.clamp(max=0.5)).log1p(), v.x.log_softmax(1))
        term = -smooth * torch.where((smooth == 0) & log_p.isinf(), 0, log_p)  # a logit of -inf may rule a class out
    elif spec.term == FOCAL:
        term = v.focus(positive) * v.entropy()
    else:
        term = v.entropy(positive) if spec.term == BINARY else t[:, :, :0]
    return torch.stack([overlap.sum(2), miss.sum(2), term.sum(2), t.sum(2)], dim=2)


def finish(sums: Tensor, weights: Weights, spec: DiceSpec) -> tuple[Tensor, Tensor]:
    """The loss, and the slopes of each row and channel's loss with respect to its overlap, miss and term."""
    overlap, miss, term, mass = (sums.sum(0, keepdim=True) if spec.batch else sums).unbind(2)
    channel = torch.arange(sums.shape[1], device=sums.device)
    counted = channel >= spec.first_channel
    term_weight = _per_channel(weights.term, spec.first_term_channel, sums)
    by_term = spec.factors[1] * term_weight / ((term_weight * mass).sum() if spec.by_mass else 1)

    hit = torch.where(counted, 2 * overlap + spec.smooth_nr, 0)
    lost = torch.where(counted, miss + (spec.smooth_dr - spec.smooth_nr), 0)
    whole = torch.where(counted, 2 * overlap + miss + spec.smooth_dr, 1)
    by_whole = spec.factors[0] * _per_channel(weights.dice, spec.first_channel, sums) / whole
    losses = by_whole * lost + by_term * torch.where(channel >= spec.first_term_channel, term, 0)
    slopes = torch.stack([by_whole * -2 * lost / whole, by_whole * hit / whole, by_term.expand_as(term)], dim=2)
    return losses.sum() if spec.reduce else losses, slopes


def _gradient(v: _Voxels, pos_weight: Tensor | None, by_overlap: Tensor, by_miss: Tensor, by_term: Tensor) -> Tensor:
    spec, x, t = v.spec, v.x, v.t
    by_over, by_under = by_miss * spec.over_weight, by_miss * spec.under_weight
    if spec.form == SQUARED:
        by_p = by_overlap * t + 2 * by_over * v.error
    elif spec.form == SOFT:
        size, side = v.p.sign(), v.error.sign()
        by_p = (by_overlap - by_under) * (size - side) / 2 + by_over * (size + side) / 2
    else:
        by_p = (by_overlap - by_under) * t + by_over * (1 - t)
    if v.keep is not None:
        by_p = by_p * v.keep

    p, not_p = v.activated
    by_x = by_p * p * not_p if spec.activation == SIGMOID else by_p if spec.activation == IDENTITY else 0
    by_log_p = by_p * p if spec.activation == SOFTMAX else 0
    positive = _per_channel(pos_weight, spec.first_term_channel, t)[:, None]
    if spec.term == BINARY:
        by_x = by_x + by_term * ((1 - t) * x.sigmoid() - positive * t * (-x).sigmoid())
    elif spec.term == FOCAL:
        side, error = 2 * t - 1, (1 - t) * x.sigmoid() - t * (-x).sigmoid()
        by_x = by_x + by_term * v.focus(positive) * (error - spec.gamma * side * (side * x).sigmoid() * v.entropy())
    elif spec.term == CATEGORICAL:
        by_log_p = by_log_p - by_term * v.smooth_labels()
    if isinstance(by_log_p, Tensor):
        # It is h - p sum(h). For a leading class that would cancel, so it is (1 - p) sum(h) less the others' h.
        pull, others = by_log_p.sum(1, keepdim=True), torch.where(v.leads, 0, by_log_p).sum(1, keepdim=True)
        by_x = by_x + torch.where(v.leads, v.rest * pull - others, by_log_p - v.softmax * pull)
    return torch.as_tensor(by_x)
