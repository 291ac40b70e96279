"""Runs a norm layer, together with the activation after it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastcore._compat.saved_tensors import version
from fastcore._ops.memory import is_unreadable
from fastcore._ops.norm import norm
from fastcore._ops.norm.spec import LEAKY, NO_ACTIVATION, RELU, NormSpec, Parameters, Running
from fastcore._ops.select import select_if_compiled
from fastcore._ops.volume import FLOATS
from fastcore.nn._known import BATCH_NORMS, INSTANCE_NORMS
from fastcore.nn._region import current, is_dense_tensor

# Below these sizes torch's layers are faster, since a call from Python costs more than the passes that it saves. Each
# has the fewest elements on the CPU, the fewest on a CUDA device, and the fewest voxels in an image.
MIN_SIZES = {
    "instance": (1 << 15, 1 << 20, 128),
    "batch": (1 << 17, 1 << 22, 256),
    "group": (1 << 18, 1 << 20, 1024),
    "running statistics": (1 << 20, 1 << 22, 1024),
}
_LANES = 16  # of the widest vectors, which channels-last input fills with channels

_ACTIVATIONS = {type(None): NO_ACTIVATION, nn.ReLU: RELU, nn.LeakyReLU: LEAKY, nn.PReLU: LEAKY}


class Neighbours(NamedTuple):
    """What is known about the layers on either side of a norm and its activation."""

    owns_input: bool  # whether nothing else reads it, since a convolution has just made it
    owns_gradient: bool  # the same for the output's gradient
    feeds_convolution: bool  # and nothing else


def _parameters(layer: Any, activation: Any) -> Parameters:
    return Parameters(layer.weight, layer.bias, activation.weight if type(activation) is nn.PReLU else None)


def _buffers(layer: Any) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if type(layer) is nn.GroupNorm else (layer.running_mean, layer.running_var)


def unsupported_options(layer: Any, activation: Any, device: torch.device | None = None) -> str | None:
    """Why torch runs these layers whatever the input's shape is, or None. It includes what torch rejects."""
    channels = layer.num_channels if type(layer) is nn.GroupNorm else layer.num_features
    parameters, buffers = _parameters(layer, activation), _buffers(layer)
    for tensor in (*parameters, *buffers):
        if tensor is None:
            continue
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype != torch.float32:
            return "its parameters or running statistics are not plain float32 tensors"
        fits = tensor.shape == (channels,) or (tensor is parameters.slope and tensor.shape == (1,))
        if not fits or device not in (None, tensor.device) or not tensor.is_contiguous() or is_unreadable(tensor):
            return "its parameters or running statistics have an unusual shape, layout or device"
    missing = sum(buffer is None for buffer in buffers)
    if missing == 1 or (missing and getattr(layer, "track_running_stats", False)):
        return "it lacks running statistics"
    return None if layer.eps > 0 else "its eps is not positive"


def _unsupported_input(layer: Any, input: Any) -> str | None:
    if not is_dense_tensor(input) or input.dtype not in FLOATS or not (input.is_cpu or input.is_cuda):
        return "its input is not a plain float32, float16 or bfloat16 tensor on the CPU or a CUDA device"
    kind = type(layer)
    family = "instance" if kind in INSTANCE_NORMS else "group" if kind is nn.GroupNorm else "batch"
    is_fixed = family == "batch" and not layer.training and layer.track_running_stats
    on_cpu, on_cuda, voxels = MIN_SIZES["running statistics" if is_fixed else family]
    if input.numel() < (on_cpu if input.is_cpu else on_cuda) or math.prod(input.shape[2:]) < voxels:
        return "its input is small, so torch's layer is faster"
    shape, channels = input.shape, layer.num_channels if kind is nn.GroupNorm else layer.num_features
    spatial_axes = INSTANCE_NORMS.get(kind) or BATCH_NORMS.get(kind) or max(len(shape) - 2, 1)
    if len(shape) != spatial_axes + 2 or shape[1] != channels:
        return "its input is not a batch of images with the layer's channels"
    if _torch_keeps_layout(layer, input) and not input.is_contiguous():
        if input.dim() not in (4, 5) or not input.movedim(1, -1).is_contiguous():
            return "its input is neither contiguous nor channels-last"
        if input.is_cpu and channels % _LANES:
            return f"torch's layer is faster on channels-last input, unless the channels are a multiple of {_LANES}"
    return None


def _torch_keeps_layout(layer: Any, input: Tensor) -> bool:
    """Whether torch's layer gives channels-last input a channels-last output, and not a contiguous one."""
    return type(layer) in BATCH_NORMS or (type(layer) is nn.GroupNorm and input.is_cpu)


def _statistics(layer: Any) -> tuple[tuple[int, bool, bool], Running]:
    """NormSpec's first fields, and the running statistics to read or update. It counts the batch, as torch does."""
    if type(layer) is nn.GroupNorm:
        return (layer.num_groups, False, False), Running()
    running = Running(layer.running_mean, layer.running_var, layer.momentum or 0.0)
    if type(layer) in INSTANCE_NORMS:
        fixed = not layer.training and layer.track_running_stats
        return (layer.num_features, fixed, fixed), running
    if not layer.training:
        return (layer.num_features, True, layer.running_mean is not None), running
    if not layer.track_running_stats:
        return (layer.num_features, True, False), Running()
    if layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        if layer.momentum is None:
            running = running._replace(momentum=1 / float(layer.num_batches_tracked))
    return (layer.num_features, True, False), running


def _output_dtype(layer: Any, activation: Any, feeds_convolution: bool, device_type: str) -> torch.dtype | None:
    """What autocast would give torch's layers, or cast their output to straight away. None is the input's dtype."""
    if not torch.is_autocast_enabled(device_type):
        return None
    if feeds_convolution or type(activation) is nn.PReLU:
        return torch.get_autocast_dtype(device_type)
    return torch.float32 if type(layer) is nn.GroupNorm and device_type == "cuda" else None


def _keeps_its_input(activation: Any) -> bool:
    """Whether torch saves one more tensor for it. Fusing alone then saves memory, so nothing is recomputed."""
    return type(activation) is nn.PReLU or (type(activation) is nn.LeakyReLU and not activation.inplace)


def run_norm(layer: Any, activation: Any, known: tuple[bool, bool, bool], input: Any) -> Tensor:
    """Run the norm, and the activation unless it is None. `known` has the fields of `Neighbours`."""
    reason = _unsupported_input(layer, input) or unsupported_options(layer, activation, input.device)
    backend = None if reason else select_if_compiled("norm", input.device)
    if current.note:
        current.note(layer, backend is not None, reason or (f"{backend} backend" if backend else "no compiled backend"))
    if backend is None:
        output = layer.forward(input)
        return output if activation is None else activation.forward(output)
    neighbours = Neighbours(*known)
    grouping, running = _statistics(layer)
    dtype = _output_dtype(layer, activation, neighbours.feeds_convolution, input.device.type)
    spec = NormSpec(
        *grouping,
        layer.eps,
        _ACTIVATIONS[type(activation)],
        getattr(activation, "negative_slope", 0.0),
        dtype,
        may_overwrite_input=neighbours.owns_input and not torch.is_grad_enabled(),
        may_overwrite_gradient=neighbours.owns_gradient,
    )
    region = current.region
    if not input.is_contiguous() and not _torch_keeps_layout(layer, input):
        # The caller may view the result, since torch's would be contiguous. In a region that is left to its end.
        if region and not (input.is_cpu and input.shape[1] % _LANES):
            region.is_channels_last = True
        else:
            input = input.contiguous()
    output = norm(input, spec, _parameters(layer, activation), running, backend)
    if region and output.requires_grad and not _keeps_its_input(activation):
        region.norm_output, region.norm_output_version = output, version(output)
    return output
