"""Triton kernels of Adam and SGD, over many tensors at once. They read these tables:

table     int64, per tensor: the addresses of its parameter, gradient, three moments and step, or 0 for those that it
          lacks; its length; its group; whether SGD's momentum starts now
settings  fp64: the schedule's Curve; the largest norm; and per group: the rate (the base, under a schedule), or its
          address and whether it is fp64; beta1 (SGD's momentum); beta2; their logarithms; eps; sign; coupled decay;
          decoupled decay; the gradient's share in the first moment; nesterov
blocks    int32, per program: its tensor's row in `table`, and its block within that tensor
scalars   fp64, per tensor: the constants of this step, which `prepare` writes and `update` reads
"""

import math

import torch
import triton
import triton.language as tl

from fastcore.kernels._common import narrow, widen

COLUMNS = tl.constexpr(9)
HEADER = tl.constexpr(9)
SETTINGS = tl.constexpr(13)
SCALARS = tl.constexpr(10)
WIDTH = tl.constexpr(128)
PI = tl.constexpr(math.pi)

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float64: tl.float64}


@triton.jit
def _scheduled(curve: tl.tensor, base: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Curve.rate in fastcore/_backends/curve.py."""
    period, growth, steps = tl.load(curve), tl.load(curve + 1), position - tl.load(curve + 2)
    if growth == 1:
        steps -= period * tl.floor(steps / period)
    while (growth > 1) & (steps >= period):
        steps -= period
        period *= growth
    low = tl.load(curve + 3) + tl.load(curve + 4) * base
    height = (1 + tl.cos(tl.full((), PI, tl.float64) * steps / period)) / 2
    warmup, start = tl.load(curve + 6), tl.load(curve + 7)
    warming = base * (start + (1 - start) * position / tl.maximum(warmup, 1.0))
    return tl.where(
        (warmup > 0) & (position < warmup), warming, tl.maximum(tl.load(curve + 5), low + (base - low) * height)
    )


@triton.jit
def _given_rate(setting: tl.tensor) -> tl.tensor:
    address, double = tl.load(setting + 1).to(tl.int64), tl.load(setting + 2) != 0
    wide = tl.load(address.to(tl.pointer_type(tl.float64)), mask=double, other=0.0)
    single = tl.load(address.to(tl.pointer_type(tl.float32)), mask=(address != 0) & ~double, other=0.0)
    return tl.load(setting) + wide + single


@triton.jit
def _unscale(scale: tl.tensor) -> tl.tensor:
    return tl.full((), 1.0, tl.float64) if scale is None else 1 / tl.load(scale).to(tl.float64)


@triton.jit
def _clip(parts: tl.tensor, count: tl.tensor, max_norm: tl.tensor, norm_out: tl.tensor) -> tl.tensor:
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
def prepare(
    table: tl.tensor,
    settings: tl.tensor,
    scalars: tl.tensor,
    counter: tl.tensor,
    scale: tl.tensor,
    found_inf: tl.tensor,
    parts: tl.tensor,
    norm: tl.tensor,
    tensors: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    ADAM: tl.constexpr,
) -> None:
    """Count the step for every tensor and for the schedule, unless it is skipped, and write `scalars`. One program."""
    taken = 1.0 if found_inf is None else tl.where(tl.load(found_inf) == 0, 1.0, 0.0)
    factor = _unscale(scale)
    if parts is not None:
        factor *= _clip(parts, count, tl.load(settings + HEADER - 1), norm)
    if counter is not None:
        position = tl.load(counter)
    first = tl.program_id(0)
    while first < tensors:
        real = first + tl.arange(0, WIDTH) < tensors
        i = tl.minimum(first + tl.arange(0, WIDTH), tensors - 1)
        setting = settings + HEADER + tl.load(table + i * COLUMNS + 7) * SETTINGS
        rate = _given_rate(setting) if counter is None else _scheduled(settings, tl.load(setting), position)
        out = scalars + i * SCALARS
        tl.store(out, tl.zeros_like(rate) + factor, mask=real)
        tl.store(out + 1, tl.load(setting + 8), mask=real)
        tl.store(out + 2, tl.load(setting + 9), mask=real)
        tl.store(out + 3, tl.where(tl.load(table + i * COLUMNS + 8) != 0, 1.0, tl.load(setting + 11)), mask=real)
        if ADAM:
            steps = tl.load(table + i * COLUMNS + 5).to(tl.pointer_type(tl.float32))
            step = tl.load(steps, mask=real, other=0.0)
            tl.store(steps, step + taken, mask=real)
            tl.store(out + 4, rate / (1 - tl.exp(tl.load(setting + 5) * (step + 1))), mask=real)
            tl.store(out + 5, tl.load(setting + 4), mask=real)
            tl.store(out + 6, 1 - tl.load(setting + 4), mask=real)
            tl.store(out + 7, 1 / tl.sqrt(1 - tl.exp(tl.load(setting + 6) * (step + 1))), mask=real)
            tl.store(out + 8, tl.load(setting + 7), mask=real)
            tl.store(out + 9, 1 - rate * tl.load(setting + 10), mask=real)
        else:
            tl.store(out + 4, rate, mask=real)
            tl.store(out + 5, tl.load(setting + 3), mask=real)
            tl.store(out + 6, tl.load(setting + 12), mask=real)
        first += WIDTH
    if counter is not None:
        tl.debug_barrier()  # every warp has read the position
        tl.store(counter, position + taken)
        first = tl.program_id(0)
        while first < groups:
            group = tl.minimum(first + tl.arange(0, WIDTH), groups - 1)
            base = tl.load(settings + HEADER + group * SETTINGS)
            tl.store(counter + 1 + group, _scheduled(settings, base, position + taken))
            first += WIDTH


@triton.jit
def _block(table: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """This program's tensor, its row, its elements, and whether they can be loaded 128 bits at a time."""
    program = tl.program_id(0).to(tl.int64)
    tensor = tl.load(blocks + 2 * program)
    start = tl.load(blocks + 2 * program + 1).to(tl.int64) * BLOCK
    row = table + tensor * COLUMNS
    addresses = tl.load(row) | tl.load(row + 1) | tl.load(row + 2) | tl.load(row + 3) | tl.load(row + 4)
    return tensor, row, start + tl.arange(0, BLOCK), (start + BLOCK <= tl.load(row + 6)) & (addresses % 16 == 0)


@triton.jit
def _pointers(entry: tl.tensor, i: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    base = tl.load(entry).to(tl.pointer_type(DTYPE))
    if mask is None:
        base = tl.multiple_of(base, 16)
    return base + i


@triton.jit(do_not_specialize=["first"])
def square(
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
    _tensor, row, i, whole = _block(table, blocks, BLOCK)
    if whole:
        grad = widen(tl.load(_pointers(row + 1, i, None, DTYPE)), WIDE)
    else:
        inside = i < tl.load(row + 6)
        grad = tl.where(inside, widen(tl.load(_pointers(row + 1, i, inside, DTYPE), mask=inside), WIDE), 0.0)
    grad *= _unscale(scale).to(WIDE)
    tl.store(parts + first + tl.program_id(0), tl.sum(grad * grad))


@triton.jit
def _update_block(
    row: tl.tensor, own: tl.tensor, i: tl.tensor, mask: tl.tensor, ADAM: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    WIDE: tl.constexpr = tl.float64 if tl.float64 == DTYPE else tl.float32
    factor, sign, decay = tl.load(own).to(WIDE), tl.load(own + 1).to(WIDE), tl.load(own + 2).to(WIDE)
    share, rate, beta = tl.load(own + 3).to(WIDE), tl.load(own + 4).to(WIDE), tl.load(own + 5).to(WIDE)
    params, grads = _pointers(row, i, mask, DTYPE), _pointers(row + 1, i, mask, DTYPE)
    firsts = _pointers(row + 2, i, mask, DTYPE)
    param = widen(tl.load(params, mask=mask), WIDE)
    unscaled = factor * widen(tl.load(grads, mask=mask), WIDE)
    grad = tl.where(decay != 0, sign * unscaled + decay * param, sign * unscaled)
    if ADAM:
        rest2, inverse_root = tl.load(own + 6).to(WIDE), tl.load(own + 7).to(WIDE)
        eps, shrink = tl.load(own + 8).to(WIDE), tl.load(own + 9).to(WIDE)
        squares = _pointers(row + 3, i, mask, DTYPE)
        mean = widen(tl.load(firsts, mask=mask), WIDE)
        second = beta * widen(tl.load(squares, mask=mask), WIDE) + rest2 * grad * grad
        mean += share * (grad - mean)
        tl.store(firsts, narrow(mean, DTYPE), mask=mask)
        tl.store(squares, narrow(second, DTYPE), mask=mask)
        if tl.load(row + 4) != 0:
            peaks = _pointers(row + 4, i, mask, DTYPE)
            peak = widen(tl.load(peaks, mask=mask), WIDE)
            second = tl.where(peak > second, peak, second)
            tl.store(peaks, narrow(second, DTYPE), mask=mask)
        param = shrink * param - rate * mean / (tl.sqrt(second) * inverse_root + eps)
    else:
        if tl.load(row + 2) != 0:
            velocity = beta * widen(tl.load(firsts, mask=mask), WIDE) + share * grad
            tl.store(firsts, narrow(velocity, DTYPE), mask=mask)
            grad = tl.where(tl.load(own + 6) != 0, grad + beta * velocity, velocity)
        param -= rate * grad
    tl.store(params, narrow(param, DTYPE), mask=mask)
    if factor != 1:
        tl.store(grads, narrow(unscaled, DTYPE), mask=mask)


@triton.jit
def update(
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
    tensor, row, i, whole = _block(table, blocks, BLOCK)
    if whole:
        _update_block(row, scalars + tensor * SCALARS, i, None, ADAM, DTYPE)
    else:
        _update_block(row, scalars + tensor * SCALARS, i, i < tl.load(row + 6), ADAM, DTYPE)
