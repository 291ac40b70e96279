"""The Triton kernels of Adam and SGD, which update many tensors in one launch.

They read four tables. fastcore/_ops/step/tables.py builds the first three. The kernels give the columns by number,
because Triton checks each global constant that a kernel names again at every launch.

`blocks` (int32) has a row per program: its parameter's row in `table`, and its block within that parameter.

`table` (int64) has a row per parameter:

    0 to 5  the addresses of the parameter, its gradient, three moments and its step count; 0 for any that it lacks
    6       its length
    7       its parameter group
    8       whether SGD's momentum starts with this step

`settings` (fp64) starts with the eight fields of the schedule's `Curve` and the clipping norm. Then it has a row per
parameter group:

    0       the learning rate, or the base rate under a schedule
    1, 2    for a learning rate that is a tensor on the device: its address, and whether it is fp64
    3, 4    beta1 (or SGD's momentum) and beta2
    5, 6    their logarithms
    7       eps
    8       the gradient's sign: -1 to maximize
    9, 10   L2 weight decay, and decoupled weight decay
    11      the gradient's weight in the first moment
    12      nesterov

`scalars` (fp64) has a row per parameter, which `step_scalars_kernel` writes and `step_update_kernel` reads:

    0 to 3  the gradient's scale (from unscaling and clipping), sign, L2 decay and weight in the first moment
    4       the learning rate; for Adam, over 1 - beta1^step
    5, 6    Adam's beta2 and 1 - beta2, or SGD's momentum and nesterov
    7 to 9  Adam's 1 / sqrt(1 - beta2^step), eps, and 1 - lr * decoupled decay
"""

import math

import torch
import triton
import triton.language as tl

from fastcore.kernels._common import narrow, widen

COLUMNS = tl.constexpr(9)  # of `table`
HEADER = tl.constexpr(9)  # the length of the header of `settings`
SETTINGS = tl.constexpr(13)  # the columns of `settings`
SCALARS = tl.constexpr(10)  # the columns of `scalars`
WIDTH = tl.constexpr(128)  # tensors that `step_scalars_kernel` handles at a time
PI = tl.constexpr(math.pi)

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float64: tl.float64}


@triton.jit
def _scheduled_lr(curve: tl.tensor, base: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The learning rate at step `position`. fastcore/_ops/step/curve.py defines it."""
    period, growth, steps = (tl.load(curve), tl.load(curve + 1), position - tl.load(curve + 2))
    if growth == 1:
        steps -= period * tl.floor(steps / period)
    while (growth > 1) & (steps >= period):
        steps -= period
        period *= growth
    low = tl.load(curve + 3) + tl.load(curve + 4) * base
    height = (1 + tl.cos(tl.full((), PI, tl.float64) * steps / period)) / 2
    warmup, start = tl.load(curve + 6), tl.load(curve + 7)
    warmup_lr = base * (start + (1 - start) * position / tl.maximum(warmup, 1.0))
    return tl.where(
        (warmup > 0) & (position < warmup), warmup_lr, tl.maximum(tl.load(curve + 5), low + (base - low) * height)
    )


@triton.jit
def _group_lr(setting: tl.tensor) -> tl.tensor:
    address, double = tl.load(setting + 1).to(tl.int64), tl.load(setting + 2) != 0
    wide = tl.load(address.to(tl.pointer_type(tl.float64)), mask=double, other=0.0)
    single = tl.load(address.to(tl.pointer_type(tl.float32)), mask=(address != 0) & ~double, other=0.0)
    return tl.load(setting) + wide + single


@triton.jit
def _inverse_scale(scale: tl.tensor) -> tl.tensor:
    return tl.full((), 1.0, tl.float64) if scale is None else 1 / tl.load(scale).to(tl.float64)


@triton.jit
def _clip_factor(parts: tl.tensor, count: tl.tensor, max_norm: tl.tensor, norm_out: tl.tensor) -> tl.tensor:
    """Add up the squares in a fixed order, store the norm, and return the factor that clips it."""
    squares = tl.zeros((8 * WIDTH,), tl.float64)
    first = count * 0
    while first < count:
        i = first + tl.arange(0, 8 * WIDTH)
        squares += tl.load(parts + i, mask=i < count, other=0.0)
        first += 8 * WIDTH
    norm = tl.sqrt(tl.sum(squares))
    tl.store(norm_out, norm)
    factor = max_norm / (norm + tl.full((), 1e-6, tl.float64))
    return tl.where(factor > 1, 1.0, factor)


@triton.jit(do_not_specialize=["tensors", "groups", "count"])
def step_scalars_kernel(
    table: tl.tensor,
    settings: tl.tensor,
    scalars: tl.tensor,
    counter: tl.tensor,  # (1 + groups,): the schedule's position and learning rates, or None
    scale: tl.tensor,  # GradScaler's scale, or None
    found_inf: tl.tensor,
    parts: tl.tensor,  # (count,): partial sums from `grad_norm_kernel`, or None
    norm: tl.tensor,  # output: the gradients' norm before clipping, or None
    tensors: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    ADAM: tl.constexpr,
) -> None:
    """Write `scalars`, and advance each step count and the schedule unless `found_inf`. It is one program."""
    taken = 1.0 if found_inf is None else tl.where(tl.load(found_inf) == 0, 1.0, 0.0)
    grad_scale = _inverse_scale(scale)
    if parts is not None:
        grad_scale *= _clip_factor(parts, count, tl.load(settings + HEADER - 1), norm)
    if counter is not None:
        position = tl.load(counter)
    first = tl.program_id(0)
    while first < tensors:
        valid = first + tl.arange(0, WIDTH) < tensors
        i = tl.minimum(first + tl.arange(0, WIDTH), tensors - 1)
        setting = settings + HEADER + tl.load(table + i * COLUMNS + 7) * SETTINGS
        lr = _group_lr(setting) if counter is None else _scheduled_lr(settings, tl.load(setting), position)
        out = scalars + i * SCALARS
        tl.store(out, tl.zeros_like(lr) + grad_scale, mask=valid)
        tl.store(out + 1, tl.load(setting + 8), mask=valid)
        tl.store(out + 2, tl.load(setting + 9), mask=valid)
        tl.store(out + 3, tl.where(tl.load(table + i * COLUMNS + 8) != 0, 1.0, tl.load(setting + 11)), mask=valid)
        if ADAM:
            steps = tl.load(table + i * COLUMNS + 5).to(tl.pointer_type(tl.float32))
            step = tl.load(steps, mask=valid, other=0.0)
            tl.store(steps, step + taken, mask=valid)
            tl.store(out + 4, lr / (1 - tl.exp(tl.load(setting + 5) * (step + 1))), mask=valid)
            tl.store(out + 5, tl.load(setting + 4), mask=valid)
            tl.store(out + 6, 1 - tl.load(setting + 4), mask=valid)
            tl.store(out + 7, 1 / tl.sqrt(1 - tl.exp(tl.load(setting + 6) * (step + 1))), mask=valid)
            tl.store(out + 8, tl.load(setting + 7), mask=valid)
            tl.store(out + 9, 1 - lr * tl.load(setting + 10), mask=valid)
        else:
            tl.store(out + 4, lr, mask=valid)
            tl.store(out + 5, tl.load(setting + 3), mask=valid)
            tl.store(out + 6, tl.load(setting + 12), mask=valid)
        first += WIDTH
    if counter is not None:
        tl.debug_barrier()  # every warp has read the position
        tl.store(counter, position + taken)
        first = tl.program_id(0)
        while first < groups:
            group = tl.minimum(first + tl.arange(0, WIDTH), groups - 1)
            base = tl.load(settings + HEADER + group * SETTINGS)
            tl.store(counter + 1 + group, _scheduled_lr(settings, base, position + taken))
            first += WIDTH


@triton.jit
def _locate_block(table: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """This program's parameter, its row in `table`, its elements, and whether they are a full, aligned block."""
    program = tl.program_id(0).to(tl.int64)
    tensor = tl.load(blocks + 2 * program)
    start = tl.load(blocks + 2 * program + 1).to(tl.int64) * BLOCK
    row = table + tensor * COLUMNS
    addresses = tl.load(row) | tl.load(row + 1) | tl.load(row + 2) | tl.load(row + 3) | tl.load(row + 4)
    return (tensor, row, start + tl.arange(0, BLOCK), (start + BLOCK <= tl.load(row + 6)) & (addresses % 16 == 0))


@triton.jit
def _pointers(entry: tl.tensor, i: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    base = tl.load(entry).to(tl.pointer_type(DTYPE))
    if mask is None:
        base = tl.multiple_of(base, 16)
    return base + i


@triton.jit(do_not_specialize=["first"])
def grad_norm_kernel(
    table: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
    first: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the sum of squares of one block of one unscaled gradient."""
    WIDE: tl.constexpr = tl.float64 if tl.float64 == DTYPE else tl.float32
    _tensor, row, i, is_full = _locate_block(table, blocks, BLOCK)
    if is_full:
        grad = widen(tl.load(_pointers(row + 1, i, None, DTYPE)), WIDE)
    else:
        inside = i < tl.load(row + 6)
        grad = tl.where(inside, widen(tl.load(_pointers(row + 1, i, inside, DTYPE), mask=inside), WIDE), 0.0)
    grad *= _inverse_scale(scale).to(WIDE)
    tl.store(parts + first + tl.program_id(0), tl.sum(grad * grad))


@triton.jit
def _update_block(
    row: tl.tensor, scalars: tl.tensor, i: tl.tensor, mask: tl.tensor, ADAM: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    WIDE: tl.constexpr = tl.float64 if tl.float64 == DTYPE else tl.float32
    grad_scale, sign, decay = (tl.load(scalars).to(WIDE), tl.load(scalars + 1).to(WIDE), tl.load(scalars + 2).to(WIDE))
    grad_weight, lr, beta = (
        tl.load(scalars + 3).to(WIDE),
        tl.load(scalars + 4).to(WIDE),
        tl.load(scalars + 5).to(WIDE),
    )
    params, grads = _pointers(row, i, mask, DTYPE), _pointers(row + 1, i, mask, DTYPE)
    first_moments = _pointers(row + 2, i, mask, DTYPE)
    param = widen(tl.load(params, mask=mask), WIDE)
    unscaled = grad_scale * widen(tl.load(grads, mask=mask), WIDE)
    grad = tl.where(decay != 0, sign * unscaled + decay * param, sign * unscaled)
    if ADAM:
        one_minus_beta2, inverse_sqrt_bias2 = (tl.load(scalars + 6).to(WIDE), tl.load(scalars + 7).to(WIDE))
        eps, param_scale = tl.load(scalars + 8).to(WIDE), tl.load(scalars + 9).to(WIDE)
        squares = _pointers(row + 3, i, mask, DTYPE)
        mean = widen(tl.load(first_moments, mask=mask), WIDE)
        second = beta * widen(tl.load(squares, mask=mask), WIDE) + one_minus_beta2 * grad * grad
        mean += grad_weight * (grad - mean)
        tl.store(first_moments, narrow(mean, DTYPE), mask=mask)
        tl.store(squares, narrow(second, DTYPE), mask=mask)
        if tl.load(row + 4) != 0:
            max_second_moments = _pointers(row + 4, i, mask, DTYPE)
            max_second = widen(tl.load(max_second_moments, mask=mask), WIDE)
            second = tl.where(max_second > second, max_second, second)
            tl.store(max_second_moments, narrow(second, DTYPE), mask=mask)
        param = param_scale * param - lr * mean / (tl.sqrt(second) * inverse_sqrt_bias2 + eps)
    else:
        if tl.load(row + 2) != 0:
            velocity = beta * widen(tl.load(first_moments, mask=mask), WIDE) + grad_weight * grad
            tl.store(first_moments, narrow(velocity, DTYPE), mask=mask)
            grad = tl.where(tl.load(scalars + 6) != 0, grad + beta * velocity, velocity)
        param -= lr * grad
    tl.store(params, narrow(param, DTYPE), mask=mask)
    if grad_scale != 1:
        tl.store(grads, narrow(unscaled, DTYPE), mask=mask)


@triton.jit
def step_update_kernel(
    table: tl.tensor,
    scalars: tl.tensor,
    blocks: tl.tensor,
    found_inf: tl.tensor,
    ADAM: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Update one block of one tensor."""
    if found_inf is not None:  # noqa: SIM102 (this test is made when compiling, and the next when running)
        if tl.load(found_inf) != 0:
            return
    tensor, row, i, is_full = _locate_block(table, blocks, BLOCK)
    if is_full:
        _update_block(row, scalars + tensor * SCALARS, i, None, ADAM, DTYPE)
    else:
        _update_block(row, scalars + tensor * SCALARS, i, i < tl.load(row + 6), ADAM, DTYPE)
