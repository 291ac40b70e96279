"""Routes a step of Adam or SGD to a backend.

A backend's `step(groups, state, schedule, scaling, device)` updates every parameter that has a gradient. If there is a
schedule, it takes the rates from it and advances it. A compiled backend treats a parameter, its gradient and its
moments as flat arrays. If state is missing, or their types, dtypes, devices or strides do not allow that, it changes
nothing and returns False. It does the same where parameters overlap in memory and it cannot update them in order. So
the usual step inspects no tensor in Python, and `_general_step` handles the others.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastcore._ops.select import implementation, select
from fastcore._ops.step.overlap import disjoint_parts, has_overlaps
from fastcore._ops.step.schedule import Schedule
from fastcore._ops.step.spec import DTYPES, PLAIN_TENSOR_TYPES, GradientScaling, Group, State


def take_step(groups: list[Group], state: State, schedule: Schedule | None, scaling: GradientScaling) -> Tensor | None:
    """Take one step. Returns the gradients' norm if `scaling.max_norm` is set."""
    op = "adam" if groups and groups[0].adam else "sgd"
    first = next((p for group in groups for p in group.params if p.grad is not None), None)
    if scaling.max_norm:
        scaling = scaling._replace(
            norm=torch.zeros((), dtype=torch.float32, device="cpu" if first is None else first.device)
        )
    if first is not None and not any(group.differentiable for group in groups):
        backend = select(op, first.device)
        if backend != "reference" and implementation(op, backend).step(groups, state, schedule, scaling, first.device):
            return scaling.norm
    with torch.set_grad_enabled(any(group.differentiable for group in groups)):
        _general_step(op, groups, state, schedule, scaling)
    return scaling.norm


def _general_step(
    op: str, groups: list[Group], state: State, schedule: Schedule | None, scaling: GradientScaling
) -> None:
    groups = [group._replace(params=[p for p in group.params if p.grad is not None]) for group in groups]
    fallback_reason = _fallback_reason(groups)
    backends = {
        device: select(op, device, fallback_reason) for device in {p.device for group in groups for p in group.params}
    }
    overlaps = has_overlaps([param for group in groups for param in group.params])
    if len(backends) == 1 and not overlaps:
        ((device, backend),) = backends.items()
        _step_on_device(op, backend, device, groups, state, schedule, scaling)
        return
    # The step takes several calls, which cannot share a norm or a schedule's position. So the host handles both.
    if not implementation(op, "reference").rescale_gradients(groups, scaling):
        return
    if schedule:
        schedule.seek(schedule.position)
        groups = [group._replace(lr=rate) for group, rate in zip(groups, schedule.rates(), strict=True)]
    for part in _parts_without_overlaps(groups, state) if overlaps else [groups]:
        for device, backend in backends.items():
            local = [group._replace(params=[p for p in group.params if p.device == device]) for group in part]
            if any(group.params for group in local):
                _step_on_device(op, backend, device, local, state, None, GradientScaling())
    if schedule:
        schedule.seek(schedule.position + 1)


def _parts_without_overlaps(groups: list[Group], state: State) -> Iterator[list[Group]]:
    """Split each group so that no two parameters of a part share memory. Step each part before the next."""
    for group in groups:
        # torch's SGD reads all of a group's buffers before it updates any, so each entry starts a missing one anew.
        unstarted = {p for p in group.params if not group.adam and state.get(p, {}).get("momentum_buffer") is None}
        for params in disjoint_parts(group.params):
            for param in unstarted.intersection(params):
                state.get(param, {}).pop("momentum_buffer", None)
            yield [group._replace(params=params)]


def _fallback_reason(groups: list[Group]) -> str | None:
    fallback_reason = "differentiable=True" if any(group.differentiable for group in groups) else None
    for group in groups:
        for param in group.params:
            grad: Any = param.grad
            if grad.layout != torch.strided:
                if group.adam:
                    raise RuntimeError(
                        "Adam does not support sparse gradients; use torch.optim.SparseAdam for those parameters"
                    )
                fallback_reason = "sparse gradients"
            elif type(param) not in PLAIN_TENSOR_TYPES:
                fallback_reason = f"{type(param).__name__} parameters"
            elif param.dtype not in DTYPES:
                fallback_reason = f"{param.dtype} parameters"
    return fallback_reason


def _step_on_device(
    op: str,
    backend: str,
    device: torch.device,
    groups: list[Group],
    state: State,
    schedule: Schedule | None,
    scaling: GradientScaling,
) -> None:
    step = implementation(op, backend).step
    if backend == "reference":
        step(groups, state, schedule, scaling, device)
        return
    # The backend works on dense views or copies, which it cannot refuse. The optimizer's state changes only afterwards.
    dense = {param: _dense_param(param) for group in groups for param in group.params}
    dense_state = {dense[p]: _dense_state(group, dense[p], state.get(p, {})) for group in groups for p in group.params}
    dense_groups = [group._replace(params=[dense[p] for p in group.params]) for group in groups]
    if not step(dense_groups, dense_state, schedule, scaling, device):
        raise RuntimeError(f"the {backend} backend refused an optimizer state; 'step' must be a single number")
    # A skipped step should leave no new state. On a GPU, finding out takes a sync, so zeros are stored instead. They
    # give the same next step, except under SGD's dampening, which spares the first gradient.
    starts_damped_momentum = any(g.dampening and "fresh" in dense_state[p] for g in dense_groups for p in g.params)
    if scaling.found_inf is not None and (backend != "cuda" or starts_damped_momentum) and scaling.found_inf.item():
        return
    for param, dense_param in dense.items():
        dense_state[dense_param].pop("fresh", None)
        if dense_state[dense_param]:
            state[param].update(dense_state[dense_param])
        if dense_param.data_ptr() != param.data_ptr():
            param.copy_(dense_param)
        grad, dense_grad = param.grad, dense_param.grad
        if scaling.rescales and grad is not None and dense_grad is not None and dense_grad is not grad:
            grad.copy_(dense_grad)


def _dense_param(param: Tensor) -> Tensor:
    """The parameter as a dense tensor, with its gradient in the same layout. It is a view if that is possible."""
    dense = _dense_like(param, param.detach(), "parameter")
    grad: Any = param.grad
    dense.grad = _dense_like(dense, grad if type(grad) in PLAIN_TENSOR_TYPES else grad.as_subclass(Tensor), "gradient")
    return dense


def _dense_state(group: Group, param: Tensor, old: dict[str, Any]) -> dict[str, Any]:
    """A parameter's state in the parameter's layout, with zeros for what is missing."""
    new: dict[str, Any] = {}
    if group.adam and "step" in old:
        new["step"] = torch.as_tensor(old["step"]).to(param.device, torch.float32)
    elif group.adam:
        new["step"] = param.new_zeros((), dtype=torch.float32)
    for key in group.moments:
        new[key] = torch.zeros_like(param) if old.get(key) is None else _dense_like(param, old[key], key)
        if old.get(key) is None and not group.adam:
            new["fresh"] = True  # tells the backend that SGD's momentum starts as the gradient itself, undamped
    return new


def _dense_like(param: Tensor, tensor: Tensor, name: str) -> Tensor:
    """`tensor` as a plain, dense tensor with the dtype, device and axis order of `param`."""
    if tensor.shape != param.shape:
        raise shape_mismatch(param, tensor, name)
    strides = torch.empty_like(param, device="meta").stride()
    has_layout = (tensor.dtype, tensor.device, tensor.stride()) == (param.dtype, param.device, strides)
    if type(tensor) in PLAIN_TENSOR_TYPES and has_layout:
        return tensor
    return param.new_empty_strided(param.shape, strides).copy_(tensor)


def shape_mismatch(param: Tensor, tensor: Tensor, name: str) -> ValueError:
    return ValueError(
        f"a parameter has shape {tuple(param.shape)} but its {name} has shape {tuple(tensor.shape)}; "
        "the optimizer's state belongs to another model"
    )
