"""The Triton kernels of a norm and its activation. fastcore/_ops/norm/reference.py defines them.

A tile is CHANNELS channels by BLOCK voxels of one sample. The tensors are contiguous if CHANNELS is 1, and
channels-last otherwise.
"""

import triton
import triton.language as tl

from fastcore.kernels._common import narrow, widen

RELU, LEAKY = tl.constexpr(1), tl.constexpr(2)

# Triton compiles anew for each pattern of divisibility, which helps only with the channels and the voxels.
_LAYER_COUNTS = ["slope_stride", "sample_stride", "group_size"]
_GROUP_COUNTS = ["samples", "groups", "group_size", "splits"]


@triton.jit
def _locate_program(channels: tl.tensor, splits: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """This program's sample, its column of channels, and which of the row's `splits` programs it is."""
    row, rows_per_sample = tl.program_id(0) // splits, tl.cdiv(channels, CHANNELS)
    channel = (row % rows_per_sample) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    return (row // rows_per_sample).to(tl.int64), channel, tl.program_id(0) % splits


@triton.jit
def _locate_tile(
    sample: tl.tensor,
    channel: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
    voxels: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The offsets of a tile's elements, and which of them exist."""
    voxel = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    if channel.shape[0] == 1:
        offsets = (sample * channels + channel) * voxels + voxel
    else:
        offsets = (sample * voxels + voxel) * channels + channel
    return offsets, (voxel < voxels) & (channel < channels)


@triton.jit
def _load(tensor: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return widen(tl.load(tensor + offsets, mask=inside, other=0.0), tl.float32)


@triton.jit
def _load_layer(
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    slope: tl.tensor,
    negative_slope: tl.tensor,
    slope_stride: tl.tensor,
    group: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
) -> tl.tuple:
    """Each channel's three statistics, and then its weight, bias and slope."""
    one = tl.full(channel.shape, 1.0, tl.float32)
    return (
        _load(statistics, group * 3, exists),
        _load(statistics, group * 3 + 1, exists),
        _load(statistics, group * 3 + 2, exists),
        one if weight is None else _load(weight, channel, exists),
        one * 0.0 if bias is None else _load(bias, channel, exists),
        one * negative_slope if slope is None else _load(slope, channel * slope_stride, exists),
    )


@triton.jit
def _normalize(x: tl.tensor, layer: tl.tuple) -> tl.tuple:
    """The input with zero mean and unit variance, and that after the weight and the bias."""
    standardized = (x - layer[0] - layer[1]) * layer[2]
    return standardized, standardized * layer[3] + layer[4]


@triton.jit
def _gate(z: tl.tensor, value: tl.tensor, layer: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Multiply by the activation's derivative at z. With z as the value, that is the activation."""
    if ACTIVATION == RELU:
        value = tl.where(z <= 0, 0.0, value)
    elif ACTIVATION == LEAKY:
        value = tl.where(z > 0, value, value * layer[5])
    return value


@triton.jit
def _locate_parts(
    index: tl.tensor, samples: tl.tensor, groups: tl.tensor, group_size: tl.tensor, splits: tl.tensor
) -> tl.tuple:
    """Where the parts of this program's group lie in a (batch, channels, splits) table, and which of them exist."""
    per_sample = group_size * splits
    offsets = ((index // per_sample).to(tl.int64) * groups + tl.program_id(0)) * per_sample + index % per_sample
    return offsets, index < samples * per_sample


@triton.jit(do_not_specialize=["splits", "blocks_per_program"])
def norm_moments_kernel(
    input: tl.tensor,  # (batch, channels, voxels)
    parts: tl.tensor,  # output: (batch, channels, splits, 4)
    channels: tl.tensor,
    voxels: tl.tensor,
    splits: tl.tensor,
    blocks_per_program: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the number of this program's voxels, an origin, and the sums of x - origin and of its square."""
    sample, channel, split = _locate_program(channels, splits, CHANNELS)
    block = split * blocks_per_program
    remaining = voxels - block.to(tl.int64) * BLOCK
    offsets, inside = _locate_tile(sample, channel, block, channels, voxels, BLOCK)
    x = _load(input, offsets, inside)
    # Subtracting the first block's mean keeps the squares small, however far the values are from zero.
    origin = tl.sum(x, 1)[:, None] / tl.minimum(remaining, BLOCK).to(tl.float32)
    total = tl.where(inside, x - origin, 0.0)
    squares = total * total
    last = tl.minimum(block + blocks_per_program, tl.cdiv(voxels, BLOCK))
    block += 1
    while block < last:
        offsets, inside = _locate_tile(sample, channel, block, channels, voxels, BLOCK)
        difference = tl.where(inside, _load(input, offsets, inside) - origin, 0.0)
        total += difference
        squares += difference * difference
        block += 1
    out, exists = parts + ((sample * channels + channel) * splits + split) * 4, channel < channels
    tl.store(out, tl.minimum(remaining, blocks_per_program * BLOCK).to(tl.float32), mask=exists)
    tl.store(out + 1, origin, mask=exists)
    tl.store(out + 2, tl.sum(total, 1)[:, None], mask=exists)
    tl.store(out + 3, tl.sum(squares, 1)[:, None], mask=exists)


@triton.jit(do_not_specialize=_GROUP_COUNTS)
def norm_statistics_kernel(
    parts: tl.tensor,  # (batch, channels, splits, 4)
    statistics: tl.tensor,  # output: (1 or batch, groups, 3)
    running_mean: tl.tensor,  # updated: (1 or batch, groups), or None
    running_var: tl.tensor,
    momentum: tl.tensor,
    eps: tl.tensor,
    samples: tl.tensor,  # that share statistics
    groups: tl.tensor,
    group_size: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Combine the parts of one group, in fp64."""
    group = tl.program_id(0).to(tl.int64)
    origin = tl.load(parts + group * group_size * splits * 4 + 1).to(tl.float64)
    counts = tl.zeros((BLOCK,), tl.float64)
    total, squares = counts, counts
    first = splits * 0
    while first < samples * group_size * splits:
        offsets, exists = _locate_parts(first + tl.arange(0, BLOCK), samples, groups, group_size, splits)
        part_count = _load(parts, offsets * 4, exists).to(tl.float64)
        offset = _load(parts, offsets * 4 + 1, exists).to(tl.float64) - origin
        part_total = _load(parts, offsets * 4 + 2, exists).to(tl.float64)
        moved = part_total + part_count * offset
        counts += part_count
        total += moved
        squares += _load(parts, offsets * 4 + 3, exists).to(tl.float64) + offset * (part_total + moved)
        first += BLOCK
    count = tl.sum(counts, 0)
    mean = tl.sum(total, 0) / count
    variance = tl.sum(squares, 0) / count - mean * mean
    variance = tl.where(variance < 0, 0.0, variance)
    mean += origin
    centre = mean.to(tl.float32)
    tl.store(statistics + group * 3, centre)
    tl.store(statistics + group * 3 + 1, (mean - centre.to(tl.float64)).to(tl.float32))
    tl.store(statistics + group * 3 + 2, (1.0 / tl.sqrt(variance + eps)).to(tl.float32))
    if running_mean is not None:
        unbiased = (variance * count / (count - 1)).to(tl.float32)
        tl.store(running_mean + group, (1 - momentum) * tl.load(running_mean + group) + momentum * centre)
        tl.store(running_var + group, (1 - momentum) * tl.load(running_var + group) + momentum * unbiased)


@triton.jit(do_not_specialize=["channels"])
def norm_fixed_statistics_kernel(
    running_mean: tl.tensor,  # (channels,)
    running_var: tl.tensor,  # (channels,)
    statistics: tl.tensor,  # output: (1, channels, 3)
    channels: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Make the running statistics the ones to normalize with."""
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = channel < channels
    inverse_std = 1.0 / tl.sqrt(tl.load(running_var + channel, mask=exists, other=1.0).to(tl.float64) + eps)
    tl.store(statistics + channel * 3, _load(running_mean, channel, exists), mask=exists)
    tl.store(statistics + channel * 3 + 1, 0.0, mask=exists)
    tl.store(statistics + channel * 3 + 2, inverse_std.to(tl.float32), mask=exists)


@triton.jit(do_not_specialize=["blocks", *_LAYER_COUNTS])
def norm_forward_kernel(
    input: tl.tensor,  # (batch, channels, voxels)
    output: tl.tensor,  # (batch, channels, voxels)
    channels: tl.tensor,
    voxels: tl.tensor,
    blocks: tl.tensor,
    statistics: tl.tensor,  # (1 or batch, groups, 3)
    weight: tl.tensor,  # (channels,), or None
    bias: tl.tensor,  # (channels,), or None
    slope: tl.tensor,  # (1 or channels,), or None for `negative_slope`
    negative_slope: tl.tensor,
    slope_stride: tl.tensor,
    sample_stride: tl.tensor,  # in groups
    group_size: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalize and activate one tile."""
    sample, channel, block = _locate_program(channels, blocks, CHANNELS)
    group, exists = sample * sample_stride + channel // group_size, channel < channels
    layer = _load_layer(statistics, weight, bias, slope, negative_slope, slope_stride, group, channel, exists)
    offsets, inside = _locate_tile(sample, channel, block, channels, voxels, BLOCK)
    _, z = _normalize(_load(input, offsets, inside), layer)
    tl.store(output + offsets, narrow(_gate(z, z, layer, ACTIVATION), output.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["parts_stride", "splits", "blocks_per_program", *_LAYER_COUNTS])
def norm_gradient_sums_kernel(
    input: tl.tensor,  # (batch, channels, voxels)
    grad_output: tl.tensor,  # (batch, channels, voxels)
    parts: tl.tensor,  # output: (3, batch, channels, splits)
    parts_stride: tl.tensor,
    channels: tl.tensor,
    voxels: tl.tensor,
    splits: tl.tensor,
    blocks_per_program: tl.tensor,
    statistics: tl.tensor,  # from here on, as in norm_forward_kernel
    weight: tl.tensor,
    bias: tl.tensor,
    slope: tl.tensor,
    negative_slope: tl.tensor,
    slope_stride: tl.tensor,
    sample_stride: tl.tensor,
    group_size: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write this program's share of the gradients of the weight, the bias and the slope."""
    sample, channel, split = _locate_program(channels, splits, CHANNELS)
    group, exists = sample * sample_stride + channel // group_size, channel < channels
    layer = _load_layer(statistics, weight, bias, slope, negative_slope, slope_stride, group, channel, exists)
    grad_weight = tl.zeros((CHANNELS, BLOCK), tl.float32)
    grad_bias, grad_slope = grad_weight, grad_weight
    block = split * blocks_per_program
    last = tl.minimum(block + blocks_per_program, tl.cdiv(voxels, BLOCK))
    while block < last:
        offsets, inside = _locate_tile(sample, channel, block, channels, voxels, BLOCK)
        standardized, z = _normalize(_load(input, offsets, inside), layer)
        gradient = _load(grad_output, offsets, inside)  # zero outside, so nothing is added there
        grad_z = _gate(z, gradient, layer, ACTIVATION)
        grad_weight += grad_z * standardized
        grad_bias += grad_z
        if slope is not None:
            grad_slope += tl.where(z > 0, 0.0, gradient * z)
        block += 1
    out = parts + (sample * channels + channel) * splits + split
    tl.store(out, tl.sum(grad_weight, 1)[:, None], mask=exists)
    tl.store(out + parts_stride, tl.sum(grad_bias, 1)[:, None], mask=exists)
    tl.store(out + parts_stride + parts_stride, tl.sum(grad_slope, 1)[:, None], mask=exists)


@triton.jit(do_not_specialize=["parts_stride", *_GROUP_COUNTS])
def norm_gradient_means_kernel(
    parts: tl.tensor,  # (3, batch, channels, splits)
    parts_stride: tl.tensor,
    weight: tl.tensor,  # (channels,), or None
    means: tl.tensor,  # output: (1 or batch, groups, 2)
    count: tl.tensor,  # of the values that share statistics
    samples: tl.tensor,
    groups: tl.tensor,
    group_size: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Average over one group the standardized input's gradient: times that input, and as it is."""
    products = tl.zeros((BLOCK,), tl.float64)
    total = products
    first = splits * 0
    while first < samples * group_size * splits:
        offsets, exists = _locate_parts(first + tl.arange(0, BLOCK), samples, groups, group_size, splits)
        factor = 1.0 if weight is None else _load(weight, offsets // splits % (groups * group_size), exists)
        products += _load(parts, offsets, exists).to(tl.float64) * factor
        total += _load(parts + parts_stride, offsets, exists).to(tl.float64) * factor
        first += BLOCK
    out = means + tl.program_id(0).to(tl.int64) * 2
    tl.store(out, (tl.sum(products, 0) / count).to(tl.float32))
    tl.store(out + 1, (tl.sum(total, 0) / count).to(tl.float32))


@triton.jit(do_not_specialize=["blocks", *_LAYER_COUNTS])
def norm_backward_kernel(
    input: tl.tensor,  # (batch, channels, voxels)
    grad_output: tl.tensor,  # (batch, channels, voxels)
    grad_input: tl.tensor,  # output: (batch, channels, voxels)
    means: tl.tensor,  # (1 or batch, groups, 2), or None if the statistics are fixed
    channels: tl.tensor,
    voxels: tl.tensor,
    blocks: tl.tensor,
    statistics: tl.tensor,  # from here on, as in norm_forward_kernel
    weight: tl.tensor,
    bias: tl.tensor,
    slope: tl.tensor,
    negative_slope: tl.tensor,
    slope_stride: tl.tensor,
    sample_stride: tl.tensor,
    group_size: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute one tile of the input's gradient."""
    sample, channel, block = _locate_program(channels, blocks, CHANNELS)
    group, exists = sample * sample_stride + channel // group_size, channel < channels
    layer = _load_layer(statistics, weight, bias, slope, negative_slope, slope_stride, group, channel, exists)
    offsets, inside = _locate_tile(sample, channel, block, channels, voxels, BLOCK)
    standardized, z = _normalize(_load(input, offsets, inside), layer)
    gradient = _gate(z, _load(grad_output, offsets, inside), layer, ACTIVATION) * layer[3]
    if means is not None:
        gradient -= standardized * _load(means, group * 2, exists) + _load(means, group * 2 + 1, exists)
    tl.store(grad_input + offsets, narrow(gradient * layer[2], grad_input.dtype.element_ty), mask=inside)
