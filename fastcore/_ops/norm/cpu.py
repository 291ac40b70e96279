"""The norm in csrc/norm.cpp, whose loops read and write one dtype."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fastcore._ops.buffers import empty_like
from fastcore._ops.norm.spec import NormSpec, Parameters, Running, empty_statistics
from fastcore._ops.select import extension, threads


def measure(input: Tensor, spec: NormSpec, running: Running) -> Tensor:
    statistics = empty_statistics(input, spec)
    extension().norm_measure(input, statistics, spec, *running, threads())
    return statistics


def normalize(
    input: Tensor, statistics: Tensor, spec: NormSpec, parameters: Parameters, shortcut: Tensor | None = None
) -> Tensor:
    if spec.dtype not in (None, input.dtype):
        return normalize(input.float(), statistics, spec._replace(dtype=None), parameters).to(spec.dtype)
    output = input if spec.may_overwrite_input else empty_like(input)
    extension().norm_normalize(input, statistics, spec, parameters, shortcut, spec.adds_last, output, threads())
    return output


def coefficients(input: Tensor, statistics: Tensor, spec: NormSpec, parameters: Parameters) -> Tensor:
    table = statistics.new_empty((statistics.shape[0], 4, input.shape[1]))
    extension().norm_coefficients(input, statistics, spec, parameters, table)
    return table


def normalize_into(output: Tensor, input: Tensor, statistics: Tensor, spec: NormSpec, parameters: Parameters) -> None:
    extension().norm_normalize(input, statistics, spec, parameters, None, False, output, threads())


def backward(
    input: Tensor,
    statistics: Tensor,
    spec: NormSpec,
    parameters: Parameters,
    grad_output: Tensor,
    needed: Sequence[bool],
    shortcut: Tensor | None = None,
    sum: tuple[Tensor, ...] = (),
) -> list[Tensor | None]:
    """If a shortcut was added before the activation, `sum` has the output, and room for the sum's gradient."""
    if grad_output.dtype != input.dtype:
        input, grad_output = input.float(), grad_output.float()  # autograd casts the gradient back
    gradients: list[Tensor | None] = [None] * 4
    for index, source in enumerate((input, *parameters)):
        if needed[index] and source is not None:
            gradients[index] = grad_output if index == 0 and spec.may_overwrite_gradient else empty_like(source)
    tensors = grad_output, shortcut, tuple(gradients), sum
    extension().norm_backward(input, statistics, spec, parameters, *tensors, threads())
    return gradients
