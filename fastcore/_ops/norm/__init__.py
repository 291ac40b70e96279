"""Instance, group and batch norm, fused with an activation that spec.py lists.

Each backend has three functions on contiguous or channels-last (batch, channel, ...) tensors, which reference.py
defines. `measure` finds the statistics, `normalize` applies them and the activation, and `backward` computes the
gradients from the input and the statistics. So nothing else of the input's size is saved.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcore._ops import buffers
from fastcore._ops.layouts import has_contiguous_samples
from fastcore._ops.memory import is_unreadable, kernel_gradient, readable
from fastcore._ops.norm import reference
from fastcore._ops.norm.spec import NO_ACTIVATION, RELU, NormSpec, Parameters, Prologue, Running
from fastcore._ops.select import implementation, select
from fastcore._ops.transposition import contiguous, with_strides
from fastcore._ops.volume import FLOATS
from fastcore._tree import as_plain_tensor


def norm(
    input: Tensor,
    spec: NormSpec,
    parameters: Parameters,
    running: Running,
    backend: str | None = None,
    shortcut: Tensor | None = None,
) -> Any:
    """Normalize and activate a plain float32, float16 or bfloat16 tensor that is not empty, in eager mode.

    The output is channels-last if the input is, and contiguous otherwise. A shortcut has the output's dtype and layout.
    If it comes before an activation, the gradient needs a ReLU or a LeakyReLU whose slope is a positive constant.
    """
    input, statistics, kernels = _measured(input, spec, running, backend)
    if spec.may_overwrite_input or not torch.is_grad_enabled():
        return _normalized(kernels, input, statistics, spec, parameters, shortcut)
    return _with_graph(input, statistics, kernels, spec, parameters, shortcut, False)


def deferred_norm(input: Tensor, spec: NormSpec, parameters: Parameters, running: Running) -> tuple[Any, Prologue]:
    """`norm` in C++, for float32 with contiguous samples and an activation up to `LEAKY`, without its last pass.

    The output is a stand-in with no values, which has the graph. If no graph is needed, it is the input.
    """
    input, statistics, kernels = _measured(input, spec, running, "cpp")
    coefficients, is_relu = kernels.coefficients(input, statistics, spec, parameters), spec.activation == RELU

    def apply(values: Tensor) -> Tensor:
        with torch.no_grad():
            return kernels.normalize(values, statistics, spec, parameters)

    if spec.may_overwrite_input or not torch.is_grad_enabled():
        return input, Prologue(coefficients, is_relu, lambda: input, apply)
    result = _with_graph(input, statistics, kernels, spec, parameters, None, True)
    node = (result[0] if spec.passes_input else result).grad_fn
    # As the convolution gets them now, whatever is edited before the backward pass.
    weight, bias = node.affine
    parameters = Parameters(weight, bias, None if parameters.slope is None else parameters.slope.detach().clone())
    return result, Prologue(coefficients, is_relu, lambda: _saved(node)[0], apply)


def _with_graph(
    input: Tensor, statistics: Tensor, kernels: Any, spec: NormSpec, parameters: Parameters, shortcut: Any, defers: bool
) -> Any:
    # The backward pass computes the output again, for which the weight and the bias must be those of now.
    weight, bias, slope = parameters
    saved = (None, None, weight if spec.saves_weight else None, None, None)
    weight, bias = weight if weight is None else weight.clone(), bias if bias is None else bias.clone()
    return _NormFunction.apply(input, weight, bias, slope, shortcut, (spec, statistics, kernels, saved, defers))


def _normalized(kernels: Any, *arguments: Any) -> Tensor:
    """The last argument is the shortcut."""
    return kernels.normalize(*(arguments[:-1] if arguments[-1] is None else arguments))


def native_norm(
    input: Tensor, spec: NormSpec, parameters: Parameters, running: Running, backend: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """For float32 without an activation: the results of `torch.native_batch_norm`, or of `torch.native_group_norm`.

    It saves the same tensors as they do, so that activation checkpointing may recompute either with the other.
    """
    input, statistics, kernels = _measured(input, spec, running, backend)
    moments = statistics[0, : 0 if spec.fixed else None] if spec.over_batch else statistics
    mean, inverse_std = moments[..., 0].contiguous(), moments[..., 2].contiguous()
    saved = (running.mean, running.var, parameters.weight, mean, inverse_std)
    return _NormFunction.apply(input, *parameters, None, (spec, statistics, kernels, saved, False)), mean, inverse_std


def _measured(input: Tensor, spec: NormSpec, running: Running, backend: str | None) -> tuple[Tensor, Tensor, Any]:
    """The input as the kernels take it, its statistics, and the kernels."""
    if input.dtype not in FLOATS:
        raise TypeError(f"the input must be float32, float16 or bfloat16; got {input.dtype}")
    if is_unreadable(input):
        input = input.clone()
    backend = backend or select("norm", input.device)
    is_planar = input.is_contiguous() or (backend == "cpp" and has_contiguous_samples(input))
    if not is_planar and not input.movedim(1, -1).is_contiguous():
        input = contiguous(input)
    kernels = implementation("norm", backend)
    return input, kernels.measure(input.detach(), spec, running), kernels


def recomputation(output: Tensor) -> Callable[[], Tensor] | None:
    """If `norm` returned this tensor, a function that computes it again in the backward pass from what `norm` saved.

    It takes one pass over the input, so the next layer need not save the tensor. The tensor must not have been changed.
    """
    node: Any = output.grad_fn
    return functools.partial(_recomputed, node) if isinstance(getattr(node, "spec", None), NormSpec) else None


def unpack_again(output: Tensor) -> None:
    """After a look at what `deferred_norm` saved, so that the backward pass still notices a later change to that."""
    node: Any = output.grad_fn
    if node:
        node.unpacked = None


def _recomputed(node: Any) -> Tensor:
    input, parameters, *_ = _saved(node)
    with torch.no_grad():
        return node.kernels.normalize(input, node.statistics, node.spec, parameters)


def _saved(node: Any) -> tuple[Tensor, Parameters, Tensor | None, Tensor | None]:
    """The input and the parameters, laid out as in the forward pass; and any saved weight and output."""
    node.unpacked = node.unpacked or node.saved_tensors  # once in a pass, since an offloading hook may then free them
    input, _, _, current_weight, _, _, slope, output = node.unpacked
    weight, bias = node.affine
    parameters = Parameters(weight, bias, slope if slope is None else slope.contiguous())
    return _laid_out(as_plain_tensor(input), node.strides), parameters, current_weight, output


def _laid_out(tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    """The tensor, or a copy with these strides or in C order. Gradients can have any, as can what hooks unpack."""
    if strides is None:
        return contiguous(readable(tensor))
    return readable(tensor) if tensor.stride() == strides else with_strides(tensor, strides)


class _NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Any, bias: Any, slope: Any, shortcut: Any, rest: Any) -> Any:
        spec, ctx.statistics, ctx.kernels, saved, defers = rest
        if defers:
            output = input.new_empty_strided(input.shape, [0] * input.dim())
        else:
            output = _normalized(ctx.kernels, input, ctx.statistics, spec, Parameters(weight, bias, slope), shortcut)
        ctx.spec, ctx.strides, ctx.affine = spec, input.stride(), (weight, bias)
        ctx.output_strides, ctx.unpacked = None if defers else output.stride(), None
        # The shortcut is not saved, so only the output tells on which side of the activation's kink a sum was.
        is_gated = shortcut is not None and not spec.adds_last and spec.activation != NO_ACTIVATION
        ctx.save_for_backward(input, *saved, slope, output if is_gated else None)
        return (output, input) if spec.passes_input else output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, passed: Tensor | None = None) -> tuple[Tensor | None, ...]:
        (input, parameters, current, output), kernels, spec = _saved(ctx), ctx.kernels, ctx.spec
        ctx.unpacked = None
        needed, weight, edit = ctx.needs_input_grad[:4], parameters.weight, None
        # After an edit through `.data`, torch's input gradient has the new weight. On a GPU, looking would be a sync.
        if needed[0] and current is not None and weight is not None and input.is_cpu and not current.equal(weight):
            edit = current / weight
        plain = kernel_gradient(upstream)
        if output is not None and (edit is not None or plain is None):
            upstream, spec, output = _gated(upstream, output, spec), spec._replace(activation=NO_ACTIVATION), None
            plain = kernel_gradient(upstream)
        if plain is None:
            kernels = reference
        grad_output = _plain(upstream) if plain is None else _laid_out(plain, ctx.output_strides)
        backward = functools.partial(kernels.backward, input, ctx.statistics, spec, parameters)
        of_sum = upstream
        if output is not None:
            of_sum = buffers.empty_like(grad_output)
            gradients = backward(grad_output, needed, None, (_laid_out(_plain(output), ctx.output_strides), of_sum))
        elif edit is not None:
            scaled = grad_output * edit.nan_to_num(0, 0, 0).view(-1, *[1] * (input.dim() - 2))
            gradients = [backward(scaled, (True, False, False, False))[0], *backward(grad_output, needed)[1:]]
        elif passed is not None and plain is not None and (addend := _addend(passed, grad_output)) is not None:
            gradients, passed = backward(grad_output, needed, addend), None
        else:
            gradients = backward(grad_output, needed)
        if passed is not None:
            gradients[0] = gradients[0] + passed
        return *gradients, of_sum if ctx.needs_input_grad[4] else None, None


def _plain(gradient: Tensor) -> Tensor:
    return as_plain_tensor(gradient) if type(gradient).__torch_dispatch__ is Tensor.__torch_dispatch__ else gradient


def _gated(upstream: Tensor, output: Tensor, spec: NormSpec) -> Tensor:
    if spec.activation == RELU:
        return torch.ops.aten.threshold_backward.default(upstream, output, 0)
    return torch.ops.aten.leaky_relu_backward.default(upstream, output, spec.negative_slope, True)


def _addend(passed: Tensor, grad_output: Tensor) -> Tensor | None:
    """The gradient of the input that was passed on, if the loops can add it as it is."""
    plain = kernel_gradient(passed)
    fits = plain is not None and plain.dtype == grad_output.dtype and grad_output.is_contiguous()
    return readable(plain) if plain is not None and fits and has_contiguous_samples(plain) else None
