"""The per-voxel maths of the Dice losses, as Triton device functions on (CHANNELS, BLOCK) tiles.

fastcore/_ops/dice/reference.py defines it. x is a logit and t a label. `valid` is false for the channels that pad a
tile, and `keep` is each voxel's weight under `ignore_index`.

`coefficients` holds fp_weight, fn_weight, label_scale, label_offset, gamma, alpha_negative and alpha_positive.
Label smoothing turns t into label_scale * t + label_offset.
"""

import triton
import triton.language as tl

from fastcore.kernels._volume import ignore_weights, sum_channels

IDENTITY, SIGMOID, SOFTMAX = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
SQUARED, SOFT = tl.constexpr(1), tl.constexpr(2)
BINARY, CATEGORICAL, FOCAL = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
DOMINANT = tl.constexpr(0.7)  # at most one class is above it; for the others, 1 - p keeps its precision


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
def _softmax(x: tl.tensor, valid: tl.tensor) -> tuple:
    """p, each voxel's 1 - p of its top class, and -log p."""
    x = tl.where(valid, x, -float("inf"))
    max_minus_x = tl.max(x, 0)[None, :] - x
    e = tl.exp(-max_minus_x)
    total = sum_channels(e)
    total_minus_one = tl.where(total < 1.5, sum_channels(tl.where(max_minus_x != 0, e, 0.0)), total - 1)
    inverse = 1 / total
    return (
        e * inverse,
        total_minus_one * inverse,
        max_minus_x + tl.where(total < 2, _log1p(total_minus_one), tl.log(total)),
    )


@triton.jit
def label_masks(
    labels: tl.tensor, c: tl.tensor, channels: tl.tensor, ignore_index: tl.tensor, INDICES: tl.constexpr
) -> tuple:
    """One mask per class; each voxel's weight under `ignore_index`; and NaN where an index is out of range, else 0."""
    keep = 1.0 if ignore_index is None else ignore_weights(labels, c, channels, ignore_index)
    if INDICES:
        valid = (labels > -1) & (labels < channels)
        index = tl.where(valid, labels, 0.0).to(tl.int32)
        stray = tl.where(tl.where(valid, 0.0, keep) == 0, 0.0, float("nan"))
        t = tl.where(index == c.to(tl.int32), 1.0, 0.0) + stray
    else:
        t, stray = labels, 0.0
    return t, keep, stray


@triton.jit
def _prediction(
    x: tl.tensor, t: tl.tensor, keep: tl.tensor, valid: tl.tensor, ACTIVATION: tl.constexpr, IGNORING: tl.constexpr
) -> tuple:
    """The Dice term's p, 1 - p, t and p - t."""
    if ACTIVATION == SOFTMAX:
        p, top_not_p, _neg_log_p = _softmax(x, valid)
        not_p = tl.where(p > DOMINANT, top_not_p, 1 - p)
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
def _focal_factor(x: tl.tensor, t: tl.tensor, pos_weight: tl.tensor, coefficients: tl.tuple) -> tuple:
    """The factor that turns binary cross-entropy into focal loss, and the derivative of its negative logarithm."""
    gamma, negative, positive = coefficients[4], coefficients[5], coefficients[6]
    label_sign = 2 * t - 1
    e, p_correct, _p_wrong = _sigmoid(x * label_sign)
    alpha = tl.where(t == 1, positive * pos_weight, negative + (positive - negative) * t)
    return alpha * tl.exp(-gamma * (_log1p(e) + tl.maximum(x * label_sign, 0.0))), gamma * label_sign * p_correct


@triton.jit
def voxel_terms(
    x: tl.tensor,
    t: tl.tensor,
    keep: tl.tensor,
    valid: tl.tensor,
    pos_weight: tl.tensor,
    coefficients: tl.tuple,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    TERM: tl.constexpr,
    IGNORING: tl.constexpr,
) -> tuple:
    """What each element adds to the intersection, the mismatch and the second term."""
    fp_weight, fn_weight = coefficients[0], coefficients[1]
    label_scale, label_offset = coefficients[2], coefficients[3]
    p, not_p, t, error = _prediction(x, t, keep, valid, ACTIVATION, IGNORING)
    if FORM == SOFT:
        excess = tl.where((p >= 0) & (t >= 0), error, tl.abs(p) - tl.abs(t))
        intersection = tl.where((p < 0) == (t < 0), tl.minimum(tl.abs(p), tl.abs(t)), 0.0)
        mismatch = 0.5 * fp_weight * (tl.abs(error) + excess) + 0.5 * fn_weight * (tl.abs(error) - excess)
    else:
        intersection = p * t
        mismatch = fp_weight * error * error if FORM == SQUARED else fp_weight * p * (1 - t) + fn_weight * not_p * t
    if TERM == CATEGORICAL:
        smooth = label_scale * t + label_offset
        term = smooth * tl.where(smooth != 0, _softmax(x, valid)[2], 0.0)  # a logit of -inf may rule a class out
    elif TERM == FOCAL:
        term = _focal_factor(x, t, pos_weight, coefficients)[0] * _entropy(x, t, t)
    else:
        term = _entropy(x, t, pos_weight * t) if TERM == BINARY else tl.zeros_like(x)
    return intersection, mismatch, term


@triton.jit
def voxel_gradient(
    x: tl.tensor,
    t: tl.tensor,
    keep: tl.tensor,
    valid: tl.tensor,
    pos_weight: tl.tensor,
    coefficients: tl.tuple,
    sum_grads: tl.tuple,
    ACTIVATION: tl.constexpr,
    FORM: tl.constexpr,
    TERM: tl.constexpr,
    IGNORING: tl.constexpr,
) -> tl.tensor:
    """The gradient of each logit, from the loss's gradient with respect to the three sums of its channel."""
    fp_weight, fn_weight = coefficients[0], coefficients[1]
    label_scale, label_offset = coefficients[2], coefficients[3]
    grad_intersection, grad_fp, grad_fn, grad_term = (
        sum_grads[0],
        sum_grads[1] * fp_weight,
        sum_grads[1] * fn_weight,
        sum_grads[2],
    )
    p, _not_p, t, error = _prediction(x, t, keep, valid, ACTIVATION, IGNORING)
    if FORM == SOFT:
        sign_p, sign_error = _sign(p), _sign(error)
        grad_p = 0.5 * (grad_intersection - grad_fn) * (sign_p - sign_error) + 0.5 * grad_fp * (sign_p + sign_error)
    elif FORM == SQUARED:
        grad_p = grad_intersection * t + 2 * grad_fp * error
    else:
        grad_p = (grad_intersection - grad_fn) * t + grad_fp * (1 - t)
    if IGNORING:
        grad_p *= keep

    # The compiler merges these activations with those in _prediction, and drops any that go unused.
    _e, sigmoid, not_sigmoid = _sigmoid(x)
    grad_x = (
        grad_p * (sigmoid * not_sigmoid)
        if ACTIVATION == SIGMOID
        else grad_p
        if ACTIVATION == IDENTITY
        else tl.zeros_like(x)
    )
    if TERM == BINARY:
        grad_x += grad_term * ((1 - t) * sigmoid - pos_weight * t * not_sigmoid)
    elif TERM == FOCAL:
        focal_factor, slope = _focal_factor(x, t, pos_weight, coefficients)
        grad_focal = grad_term * focal_factor * ((1 - t) * sigmoid - t * not_sigmoid - slope * _entropy(x, t, t))
        grad_x += tl.where(grad_term != 0, grad_focal, 0.0)  # a background that is left out need not be finite
    if ACTIVATION == SOFTMAX or TERM == CATEGORICAL:
        q, top_not_p, _neg_log_p = _softmax(x, valid)
        grad_log_q = grad_p * q if ACTIVATION == SOFTMAX else tl.zeros_like(x)
        if TERM == CATEGORICAL:
            grad_log_q -= grad_term * (label_scale * t + label_offset)
        grad_log_q = tl.where(valid, grad_log_q, 0.0)
        total, others = sum_channels(grad_log_q), sum_channels(tl.where(q > DOMINANT, 0.0, grad_log_q))
        grad_x += tl.where(q > DOMINANT, top_not_p * total - others, grad_log_q - q * total)
    return grad_x
