"""Takes torch's norms in the dispatcher, and runs the norm layers of a plan together with their activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcore._compat.dispatch import call_taking_ops
from fastcore._compat.saved_tensors import version
from fastcore._ops.convolution.table import SMALL
from fastcore._ops.layouts import has_contiguous_samples
from fastcore._ops.memory import is_unreadable
from fastcore._ops.norm import deferred_norm, native_norm, norm, reference
from fastcore._ops.norm.spec import ELU, NO_ACTIVATION, NormSpec, Parameters, Running
from fastcore._ops.select import cpu_implementation, select_if_compiled
from fastcore._ops.transposition import contiguous
from fastcore._ops.volume import FLOATS
from fastcore._targets.compare import copies
from fastcore._targets.torch.networks.check import checked
from fastcore._targets.torch.networks.known import NORMS, activation_of
from fastcore._targets.torch.networks.state import current, is_plain, takes
from fastcore._tree import as_plain_tensor

# Below these sizes torch's layers are faster, since a call from Python costs more than the passes that it saves. Each
# has the fewest elements on the CPU, and the fewest voxels in an image.
MIN_SIZES = {
    "instance": (1 << 15, 128),
    "batch": (1 << 16, 64),
    "group": (1 << 17, 256),
    "running statistics": (1 << 20, 1024),
    "running statistics, activated": (1 << 17, 256),
}
# On a GPU, fusing saves the activation's five passes, forward and backward, and costs the host about 0.15 ms more than
# torch's layers. At 2 TB/s the two are equal for an activation's input of this many bytes.
MIN_CUDA_BYTES = 1 << 26
# The CPU's loops take a channel of all samples at once, so these need only that many values in it.
_OVER_BATCH, _MIN_BATCH_VOXELS = ("batch", "running statistics, activated"), 128
_LANES = 16  # of the widest vectors, which channels-last input fills with channels


class Neighbours(NamedTuple):
    """What is known about the layers on either side of a norm and its activation."""

    owns_input: bool  # whether nothing else reads it, since a convolution has just made it
    owns_gradient: bool  # the same for the output's gradient
    feeds_convolution: bool  # and nothing else
    shares_input: bool = False  # with a shortcut, which takes it from `passed_on`
    adds_last: bool = False  # whether a shortcut is added after the activation, and not before it


@takes("native_batch_norm")
def _batch_norm(input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *options: Any) -> Any:
    training, momentum, eps = options
    if input.dim() < 3 or (mean is None and not training):
        return None
    # torch runs an instance norm as the batch norm of one sample, which has the channels of all.
    family = "running statistics" if not training else "instance" if input.shape[0] == 1 else "batch"
    spec = NormSpec(input.shape[1], True, not training, eps)
    return _run_op(family, input, spec, Parameters(weight, bias), Running(mean, var, momentum))


@takes("native_group_norm")
def _group_norm(input: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    *sizes, groups, eps = options
    if sizes != [*input.shape[:2], math.prod(input.shape[2:])] or groups < 1 or sizes[1] % groups:
        return None
    return _run_op("group", input, NormSpec(groups, False, False, eps), Parameters(weight, bias), Running())


def _run_op(family: str, input: Tensor, spec: NormSpec, parameters: Parameters, running: Running) -> Any:
    reason: str | None = "only a norm in float32 on the CPU is replaced under hooks, checkpoints and other code"
    if input.is_cpu and input.dtype == torch.float32:
        reason = _why_not_input(family, input, True) or why_not_state(
            input.shape[1], parameters, running, spec.eps, input
        )
    backend = _backend(reason, input)
    return backend and _run(native_norm, as_plain_tensor(input), spec, parameters, running, backend)


def _why_not_input(family: str, input: Tensor, keeps_layout: bool) -> str | None:
    (elements, fewest), voxels = MIN_SIZES[family], input.shape[2:].numel()
    if input.is_cpu and input.numel() < elements:
        return SMALL
    if voxels < fewest:
        is_batched = input.is_cpu and family in _OVER_BATCH and input.stride(1) == voxels > 1
        if not is_batched or input.shape[0] * voxels < _MIN_BATCH_VOXELS:
            return SMALL
    if input.shape[1] == input.stride(1) == 1:
        return "its input has one channel and is channels-last, so only torch knows its output's strides"
    if keeps_layout and not input.is_contiguous() and not (input.is_cpu and has_contiguous_samples(input)):
        if input.dim() not in (4, 5) or not input.movedim(1, -1).is_contiguous():
            return "its input is neither contiguous nor channels-last"
        if input.is_cpu and input.shape[1] % _LANES:
            return f"torch's layer is faster on channels-last input, unless the channels are a multiple of {_LANES}"
    return None


def why_not_state(channels: int, parameters: Parameters, running: Running, eps: float, input: Any = None) -> str | None:
    """Why torch runs a norm whatever the input's shape is, or None. It includes what torch rejects."""
    shape, device = (channels,), None if input is None else input.device
    for tensor in (*parameters, running.mean, running.var):
        if tensor is None:
            continue
        if not is_plain(tensor) or tensor.dtype != torch.float32:
            return "its parameters or running statistics are not plain float32 tensors"
        fits = tensor.shape == shape or (tensor is parameters.slope and tensor.shape == (1,))
        is_elsewhere = device is not None and tensor.device != device
        if not fits or is_elsewhere or not tensor.is_contiguous() or is_unreadable(tensor):
            return "its parameters or running statistics have an unusual shape, layout or device"
    if (running.mean is None) != (running.var is None) or any(t is not None and t.requires_grad for t in running[:2]):
        return "its running statistics are incomplete, or need gradients"
    return None if eps > 0 else "its eps is not positive"


def _backend(reason: str | None, input: Any) -> str | None:
    backend = None if reason else select_if_compiled("norm", input.device)
    current.call.note("norm", bool(backend), reason or (f"{backend} backend" if backend else "no compiled backend"))
    return backend


def _run(
    op: Callable[..., Any],
    input: Tensor,
    spec: NormSpec,
    parameters: Parameters,
    running: Running,
    backend: str,
    *shortcut: Any,
) -> Any:
    if not current.call.checker:
        return op(input, spec, parameters, running, backend, *shortcut)

    def stock(input: Tensor, weight: Any, bias: Any, slope: Any, addend: Any, mean: Any, var: Any) -> Tensor:
        if spec.over_batch or mean is not None:
            function = F.batch_norm if spec.over_batch else F.instance_norm
            output = function(input, mean, var, weight, bias, not spec.fixed, running.momentum, spec.eps)
        else:
            output = F.group_norm(input, spec.groups, weight, bias, spec.eps)
        if addend is None or spec.adds_last:
            return reference.activate(output, spec, slope) + (0 if addend is None else addend)
        return reference.activate(output + addend, spec, slope)

    # In float32, torch's own output for a constant input is amplified rounding error.
    run = functools.partial(op, input, spec, parameters, running, backend, *shortcut)
    return checked(
        current.call, run, stock, (input, *parameters, *(shortcut or [None]), *running[:2]), torch.float64, 1.0
    )


def state_of(layer: Any, activation: Any) -> tuple[int, Parameters, Running, float]:
    """The arguments of `why_not_state`."""
    parameters = Parameters(layer.weight, layer.bias, activation.weight if type(activation) is nn.PReLU else None)
    if isinstance(layer, nn.GroupNorm):
        return layer.num_channels, parameters, Running(), layer.eps
    running = Running(layer.running_mean, layer.running_var, layer.momentum or 0.0)
    return layer.num_features, parameters, running, layer.eps


def fusion_of(activation: Any, is_on_cpu: bool) -> tuple[int, float] | None:
    """An activation layer's fields of `NormSpec`, or None if the norm's kernels do not have it."""
    fields = (NO_ACTIVATION, 0.0) if activation is None else activation_of(type(activation))(activation)
    return fields if fields and (fields[0] < ELU or (is_on_cpu and cpu_implementation("norm"))) else None


def run_norm(neighbours: Neighbours, input: Any, layer: Any, activation: Any = None, shortcut: Any = None) -> Tensor:
    """Run a norm layer, and the activation unless it is None. A shortcut must have passed `takes_shortcut`."""
    (family, spatial_axes), reason = NORMS[type(layer)], None
    if not is_plain(input):
        return _run_stock(True, input, layer, activation)
    if input.is_cuda and (0 if activation is None else input.nbytes) < MIN_CUDA_BYTES:
        _backend("on a GPU, it has no activation to fuse with" if activation is None else SMALL, input)
        return _run_stock(False, input, layer, activation)
    is_fixed = family == "batch" and not layer.training and layer.track_running_stats
    sizes = family if not is_fixed else "running statistics" if activation is None else "running statistics, activated"
    if input.numel() < MIN_SIZES[sizes][0] and shortcut is None and input.is_cpu and input.is_contiguous():
        current.call.note("norm", False, SMALL)  # early, since a small layer feels each call
        output = call_taking_ops(False, layer.forward, input)
        return output if activation is None else activation.forward(output)
    if not (fusion := fusion_of(activation, input.is_cpu)):
        return activation.forward(run_norm(Neighbours(neighbours.owns_input, False, False), input, layer))
    # torch's other norms give channels-last input a contiguous output, which the caller may view.
    keeps_layout = family == "batch" or (family == "group" and input.is_cpu and not _is_saved_as_a_copy(input))
    if input.dtype not in FLOATS or not (input.is_cpu or input.is_cuda):
        reason = "its input is not a float32, float16 or bfloat16 tensor on the CPU or a CUDA device"
    elif input.dim() != (spatial_axes or max(input.dim() - 2, 1)) + 2:
        reason = "its input is not a batch of images"
    elif not (reason := _why_not_input(sizes, input, keeps_layout)):
        channels, parameters, running, eps = state_of(layer, activation)
        reason = why_not_state(channels, parameters, running, eps, input)
        if channels != input.shape[1] or (running.mean is None and getattr(layer, "track_running_stats", False)):
            reason = "it has other channels than its input, or lacks running statistics"
    if not (backend := _backend(reason, input)):
        if shortcut is None:  # torch is slow on the first channels of a dense block's buffer
            is_apart = neighbours.shares_input and input.dim() > 2 and input.numel() and has_contiguous_samples(input)
            return _run_stock(False, input.contiguous() if is_apart else input, layer, activation)
        if neighbours.adds_last:
            return _run_stock(False, input, layer, activation) + shortcut
        output = _run_stock(False, input, layer, None).add_(shortcut)
        return output if activation is None else activation.forward(output)
    call, has_gradients = current.call, False
    for tensor in (input, shortcut, *parameters) if torch.is_grad_enabled() else ():
        has_gradients = has_gradients or (tensor is not None and tensor.requires_grad)
    passes_input = neighbours.shares_input and has_gradients and input.requires_grad and backend == "cpp"
    grouping, running = _statistics(family, layer, running)
    spec = NormSpec(
        *grouping,
        eps,
        *fusion,
        _output_dtype(family, activation, neighbours.feeds_convolution, input.device.type),
        may_overwrite_input=neighbours.owns_input and not has_gradients,
        may_overwrite_gradient=neighbours.owns_gradient,
        saves_weight=family != "instance",
        adds_last=neighbours.adds_last,
        passes_input=passes_input and input.dtype == torch.float32 and (input.is_contiguous() or keeps_layout),
    )
    input, source = input if keeps_layout else contiguous(input), input
    # Without a graph of its own, it could not keep its input for the gradient of the convolution's weight.
    may_defer = neighbours.feeds_convolution and call.region and (has_gradients or not torch.is_grad_enabled())
    if may_defer and backend == "cpp" and _is_prologue(input, spec):
        if call.checker:  # on the side, since the convolution's check takes the norm's output as given
            spare = running if running.mean is None else Running(*copies(list(running)))
            _run(norm, input, spec._replace(may_overwrite_input=False), parameters, spare, backend, None)
        output, prologue = deferred_norm(input, spec, parameters, running)
        call.deferred_norm = input, prologue
    else:
        output = _run(norm, input, spec, parameters, running, backend, shortcut)
    if spec.passes_input:
        output, call.passed_input = output[0], (source, output[1])
    # For these torch saves one more tensor. Fusing alone then saves memory, so nothing is recomputed. Nor is an
    # exponential, which costs too much.
    keeps_input = type(activation) is nn.PReLU or (type(activation) is nn.LeakyReLU and not activation.inplace)
    if call.region and output.requires_grad and not keeps_input and spec.activation < ELU and shortcut is None:
        call.norm_output = output, version(output)
    return output


def fuses_across(dropout: Any, is_on_cpu: bool) -> bool:
    return is_on_cpu and not (dropout.inplace or torch.is_autocast_enabled("cpu"))


def run_norm_and_dropout(owns_input: bool, input: Any, layer: Any, activation: Any, dropout: Any) -> Tensor:
    """`activation(dropout(layer(input)))`. A mask is never negative, so a leaky activation may come before it.

    ReLU may not: it would let an infinite gradient meet the mask's zeros.
    """
    if is_plain(input) and fuses_across(dropout, input.is_cpu):
        return dropout.forward(run_norm(Neighbours(owns_input, True, False), input, layer, activation))
    return activation.forward(dropout.forward(run_norm(Neighbours(owns_input, False, False), input, layer)))


def _is_saved_as_a_copy(input: Tensor) -> bool:
    """By the group norm of torch before 2.14, so that the program may change the input before the backward pass."""
    return not input.is_contiguous() and torch.is_grad_enabled() and input.dim() > 1 and has_contiguous_samples(input)


def _is_prologue(input: Tensor, spec: NormSpec) -> bool:
    is_plain_float = input.dtype == torch.float32 and spec.dtype is None and not is_unreadable(input)
    return is_plain_float and spec.activation < ELU and input.stride(1) > 1 and has_contiguous_samples(input)


def takes_shortcut(input: Any, shortcut: Any) -> bool:
    """Whether the loops that normalize this input can add the shortcut."""
    return (
        type(input) is type(shortcut) is Tensor
        and is_plain(shortcut)
        and input.is_cpu
        and shortcut.is_cpu
        and input.dtype == shortcut.dtype == torch.float32
        and input.shape == shortcut.shape
        and input.is_contiguous()
        and input.stride() == shortcut.stride()
        and not (torch.is_autocast_enabled("cpu") or is_unreadable(shortcut))
        and cpu_implementation("norm") is not None
    )


def _run_stock(takes_ops: bool, input: Any, layer: Any, activation: Any) -> Tensor:
    output = call_taking_ops(takes_ops, layer.forward, input)
    return output if activation is None else activation.forward(output)


def _statistics(family: str, layer: Any, running: Running) -> tuple[tuple[int, bool, bool], Running]:
    """NormSpec's first fields, and the running statistics to read or update. It counts the batch, as torch does."""
    if family == "group":
        return (layer.num_groups, False, False), running
    if family == "instance":
        fixed = not layer.training and layer.track_running_stats
        return (layer.num_features, fixed, fixed), running
    if not layer.training:
        return (layer.num_features, True, running.mean is not None), running
    if not layer.track_running_stats:
        return (layer.num_features, True, False), Running()
    if layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        if layer.momentum is None:
            running = running._replace(momentum=1 / float(layer.num_batches_tracked))
    return (layer.num_features, True, False), running


def _output_dtype(family: str, activation: Any, feeds_convolution: bool, device_type: str) -> torch.dtype | None:
    """What autocast would give torch's layers, or cast their output to straight away. None is the input's dtype."""
    if not torch.is_autocast_enabled(device_type):
        return None
    if feeds_convolution or type(activation) is nn.PReLU:
        return torch.get_autocast_dtype(device_type)
    return torch.float32 if family == "group" and device_type == "cuda" else None
