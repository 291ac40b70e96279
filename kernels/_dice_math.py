"""Device functions with the maths of the Dice family. fastcore/_ops/dice/reference.py defines it."""

import triton
import triton.language as tl

from fastcore.kernels._volume import across, kept

IDENTITY, SIGMOID, SOFTMAX = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
SQUARED, SOFT = tl.constexpr(1), tl.constexpr(2)
BINARY, CATEGORICAL, FOCAL = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
LEADS = tl.constexpr(0.7)  # at most one class is above it; for the others, 1 - p loses no digits


@triton.jit
def _sigmoid(x: tl.tensor) -> tuple:
    """e^-|x|, p and 1 - p, without ever subtracting two numbers close to 1."""
    e = tl.exp(-tl.abs(x))
    large = 1 / (1 + e)
    small = e * large
    return e, tl.where(x < 0, small, large), tl.where(x < 0, large, small)


@triton.jit
def _log1p(u: tl.tensor) -> tl.tensor:
    """log(1 + u) on [0, 1], to 2e-7 relative however small u is: the fit in csrc/simd/vec.h."""
    high = 0.191060051 + u * (-0.136632423 + u * (0.0782259104 + u * (-0.0295052133 + u * 0.00523268791)))
    return u * (0.99999997 + u * (-0.499994931 + u * (0.333190968 + u * (-0.248429818 + u * high))))


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@triton.jit
def _softmax(x: tl.tensor, real: tl.tensor) -> tuple:
    """p, each voxel's 1 - p of its top class, and -log p."""
    x = tl.where(real, x, -float("inf"))
    below = tl.max(x, 0)[None, :] - x
    e = tl.exp(-below)
    total = across(e)
    beyond_one = tl.where(total < 1.5, across(tl.where(below != 0, e, 0.0)), total - 1)
    inverse = 1 / total
    return e * inverse, beyond_one * inverse, below + tl.where(total < 2, _log1p(beyond_one), tl.log(total))


@triton.jit
def masks(
    labels: tl.tensor, c: tl.tensor, channels: tl.tensor, ignore_index: tl.tensor, INDICES: tl.constexpr
) -> tuple:
    """One mask per class, NaN where an index names no class; and each voxel's share."""
    keep = 1.0 if ignore_index is None else kept(labels, c, channels, ignore_index)
    if INDICES:
        valid = (labels > -1) & (labels < channels)
        index = tl.where(valid, labels, 0.0).to(tl.int32)
        t = tl.where(index == c.to(tl.int32), 1.0, 0.0) + tl.where(tl.where(valid, 0.0, keep) == 0, 0.0, float("nan"))
    else:
        t = labels
    return t, keep


@triton.jit
def _guess(
    x: tl.tensor, t: tl.tensor, keep: tl.tensor, real: tl.tensor, ACTIVATION: tl.constexpr, IGNORING: tl.constexpr
) -> tuple:
    """The Dice term's p, 1 - p, t and p - t."""
    if ACTIVATION == SOFTMAX:
        p, rest, _surprise = _softmax(x, real)
        not_p = tl.where(p > LEADS, rest, 1 - p)
    elif ACTIVATION == SIGMOID:
        _e, p, not_p = _sigmoid(x)
    else:
        p, not_p = x, 1 - x
    error = x - t if ACTIVATION == IDENTITY else p * (1 - t) - not_p * t
    if IGNORING:
        p, not_p, t, error = p * keep, not_p * keep + (1 - keep), t * keep, error * keep
    return p, not_p, t, error


@triton.jit
def _entropy(x: tl.tensor, t: tl.tensor, positive: tl.tensor) -> tl.tensor:
    return (1 - t + positive) * _log1p(tl.exp(-tl.abs(x))) + x * tl.where(x < 0, -positive, 1 - t)


@triton.jit
def _focus(x: tl.tensor, t: tl.tensor, pos_weight: tl.tensor, numbers: tl.tuple) -> tuple:
    """The focal loss's factor on the entropy, and the slope of its negative logarithm."""
    gamma, negative, positive = numbers[4], numbers[5], numbers[6]
    side = 2 * t - 1
    e, right, _wrong = _sigmoid(x * side)
    alpha = tl.where(t == 1, positive * pos_weight, negative + (positive - negative) * t)
    return alpha * tl.exp(-gamma * (_log1p(e) + tl.maximum(x * side, 0.0))), gamma * side * right


@triton.jit
def summands(
    x: tl.tensor,
    t: tl.tensor,
    keep: tl.tensor,
    real: tl.tensor,
    pos_weight: tl.tensor,
    numbers: tl.tuple,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    TERM: tl.constexpr,
    IGNORING: tl.constexpr,
) -> tuple:
    """Each element's overlap, miss and term. `numbers` is laid out by fastcore/_ops/dice/cuda.py."""
    p, not_p, t, error = _guess(x, t, keep, real, ACTIVATION, IGNORING)
    if FORM == SOFT:
        excess = tl.where((p >= 0) & (t >= 0), error, tl.abs(p) - tl.abs(t))
        overlap = tl.where((p < 0) == (t < 0), tl.minimum(tl.abs(p), tl.abs(t)), 0.0)
        miss = 0.5 * numbers[0] * (tl.abs(error) + excess) + 0.5 * numbers[1] * (tl.abs(error) - excess)
    else:
        overlap = p * t
        miss = numbers[0] * error * error if FORM == SQUARED else numbers[0] * p * (1 - t) + numbers[1] * not_p * t
    if TERM == CATEGORICAL:
        smooth = numbers[2] * t + numbers[3]
        term = smooth * tl.where(smooth != 0, _softmax(x, real)[2], 0.0)  # a logit of -inf may rule a class out
    elif TERM == FOCAL:
        term = _focus(x, t, pos_weight, numbers)[0] * _entropy(x, t, t)
    else:
        term = _entropy(x, t, pos_weight * t) if TERM == BINARY else tl.zeros_like(x)
    return overlap, miss, term


@triton.jit
def gradient_of(
    x: tl.tensor,
    t: tl.tensor,
    keep: tl.tensor,
    real: tl.tensor,
    pos_weight: tl.tensor,
    numbers: tl.tuple,
    slopes: tl.tuple,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    TERM: tl.constexpr,
    IGNORING: tl.constexpr,
) -> tl.tensor:
    by_overlap, by_over, by_under, by_term = slopes[0], slopes[1] * numbers[0], slopes[1] * numbers[1], slopes[2]
    p, _not_p, t, error = _guess(x, t, keep, real, ACTIVATION, IGNORING)
    if FORM == SOFT:
        size, side = _sign(p), _sign(error)
        by_p = 0.5 * (by_overlap - by_under) * (size - side) + 0.5 * by_over * (size + side)
    elif FORM == SQUARED:
        by_p = by_overlap * t + 2 * by_over * error
    else:
        by_p = (by_overlap - by_under) * t + by_over * (1 - t)
    if IGNORING:
        by_p *= keep

    # The compiler merges these activations with those in _guess, and drops any that go unused.
    _e, yes, no = _sigmoid(x)
    by_x = by_p * (yes * no) if ACTIVATION == SIGMOID else by_p if ACTIVATION == IDENTITY else tl.zeros_like(x)
    if TERM == BINARY:
        by_x += by_term * ((1 - t) * yes - pos_weight * t * no)
    elif TERM == FOCAL:
        focus, slope = _focus(x, t, pos_weight, numbers)
        by_x += by_term * focus * ((1 - t) * yes - t * no - slope * _entropy(x, t, t))
    if ACTIVATION == SOFTMAX or TERM == CATEGORICAL:
        q, rest, _surprise = _softmax(x, real)
        by_log_q = by_p * q if ACTIVATION == SOFTMAX else tl.zeros_like(x)
        if TERM == CATEGORICAL:
            by_log_q -= by_term * (numbers[2] * t + numbers[3])
        by_log_q = tl.where(real, by_log_q, 0.0)
        pull, others = across(by_log_q), across(tl.where(q > LEADS, 0.0, by_log_q))
        by_x += tl.where(q > LEADS, rest * pull - others, by_log_q - q * pull)
    return by_x
