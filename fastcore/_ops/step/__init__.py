"""The step of Adam and SGD: what a backend is given, and the routing of a step to one.

A backend's `step(groups, state, schedule, guard, device)` updates every parameter that has a gradient, taking the
rates from the schedule, if there is one, and advancing it. A compiled backend walks a parameter and its companions
as flat arrays. If state is missing, or their types, dtypes, devices or strides do not allow that, it changes nothing
and returns False. So the usual step looks at no tensor in Python, and `_unusual_step` sees to the others.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastcore._backends.schedule import Schedule
from fastcore._ops.select import implementation, select
from fastcore._ops.step.spec import DTYPES, PLAIN, Group, Guard, State


def take_step(groups: list[Group], state: State, schedule: Schedule | None, guard: Guard) -> Tensor | None:
    """Step, and return the gradients' norm if the guard has a `max_norm`."""
    op = "adam" if groups[0].adam else "sgd"
    first = next((p for group in groups for p in group.params if p.grad is not None), None)
    if guard.max_norm:
        guard = guard._replace(
            norm=torch.zeros((), dtype=torch.float32, device="cpu" if first is None else first.device)
        )
    if first is not None and not any(group.differentiable for group in groups):
        backend = select(op, first.device)
        if backend != "reference" and implementation(op, backend).step(groups, state, schedule, guard, first.device):
            return guard.norm
    with torch.set_grad_enabled(any(group.differentiable for group in groups)):
        _unusual_step(op, groups, state, schedule, guard)
    return guard.norm


def _unusual_step(op: str, groups: list[Group], state: State, schedule: Schedule | None, guard: Guard) -> None:
    groups = [group._replace(params=[p for p in group.params if p.grad is not None]) for group in groups]
    fallback_reason = _fallback_reason(groups)
    backends = {
        device: select(op, device, fallback_reason) for device in {p.device for group in groups for p in group.params}
    }
    if len(backends) == 1:
        ((device, backend),) = backends.items()
        _run(op, backend, device, groups, state, schedule, guard)
        return
    # Several devices cannot share a counter or a norm, so the host sees to both.
    if not implementation(op, "reference").apply_guard(groups, guard):
        return
    if schedule:
        schedule.seek(schedule.position)
        groups = [group._replace(lr=rate) for group, rate in zip(groups, schedule.rates(), strict=True)]
    for device, backend in backends.items():
        local = [group._replace(params=[p for p in group.params if p.device == device]) for group in groups]
        _run(op, backend, device, local, state, None, Guard())
    if schedule:
        schedule.seek(schedule.position + 1)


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
            elif type(param) not in PLAIN:
                fallback_reason = f"{type(param).__name__} parameters"
            elif param.dtype not in DTYPES:
                fallback_reason = f"{param.dtype} parameters"
    return fallback_reason


def _run(
    op: str,
    backend: str,
    device: torch.device,
    groups: list[Group],
    state: State,
    schedule: Schedule | None,
    guard: Guard,
) -> None:
    step = implementation(op, backend).step
    if backend == "reference":
        step(groups, state, schedule, guard, device)
        return
    # The backend gets stand-ins that it cannot refuse, and the optimizer's state changes only once it is done.
    flat = {param: _flatten(param) for group in groups for param in group.params}
    own = {flat[p]: _flat_state(group, flat[p], state.get(p, {})) for group in groups for p in group.params}
    if not step([g._replace(params=[flat[p] for p in g.params]) for g in groups], own, schedule, guard, device):
        raise RuntimeError(f"the {backend} backend refused an optimizer state; 'step' must be a single number")
    # A skipped step leaves no new state. On a GPU that is worth a sync only where zeros would not do as well.
    can_look = backend != "cuda" or any(g.dampening and "fresh" in own[flat[p]] for g in groups for p in g.params)
    if guard.found_inf is not None and can_look and guard.found_inf.item():
        return
    for param, stand_in in flat.items():
        own[stand_in].pop("fresh", None)
        if own[stand_in]:
            state[param].update(own[stand_in])
        if stand_in.data_ptr() != param.data_ptr():
            param.copy_(stand_in)
        grad, used = (t.grad for t in (param, stand_in))
        if (
            grad is not None
            and used is not None
            and used is not grad
            and (guard.max_norm or guard.grad_scale is not None)
        ):
            grad.copy_(used)


def _flatten(param: Tensor) -> Tensor:
    """The parameter without gaps, with a plain gradient in its layout. It shares memory and version if it can."""
    flat = _like(param, param.detach(), "parameter")
    grad: Any = param.grad
    flat.grad = _like(flat, grad if type(grad) in PLAIN else grad.as_subclass(Tensor), "gradient")
    return flat


def _flat_state(group: Group, param: Tensor, old: dict[str, Any]) -> dict[str, Any]:
    new: dict[str, Any] = {}
    if group.adam:
        new["step"] = torch.as_tensor(old["step"]).to(param.device, torch.float32) if "step" in old else _zero(param)
    for key in group.moments:
        new[key] = torch.zeros_like(param) if old.get(key) is None else _like(param, old[key], key)
        if old.get(key) is None and not group.adam:
            new["fresh"] = True  # SGD's first momentum is the gradient itself, undamped
    return new


def _zero(param: Tensor) -> Tensor:
    return param.new_zeros((), dtype=torch.float32)


def _like(param: Tensor, tensor: Tensor, name: str) -> Tensor:
    """`tensor` as a plain one with the dtype, device and axis order of `param`, and with no gaps."""
    if tensor.shape != param.shape:
        raise shape_mismatch(param, tensor, name)
    strides = torch.empty_like(param, device="meta").stride()
    if type(tensor) in PLAIN and (tensor.dtype, tensor.device, tensor.stride()) == (param.dtype, param.device, strides):
        return tensor
    return param.new_empty_strided(param.shape, strides).copy_(tensor)


def shape_mismatch(param: Tensor, tensor: Tensor, name: str) -> ValueError:
    return ValueError(
        f"a parameter has shape {tuple(param.shape)} but its {name} has shape {tuple(tensor.shape)}; "
        "the optimizer's state belongs to another model"
    )
