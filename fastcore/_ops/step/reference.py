"""The step through torch's own unfused Adam and SGD, in fp32 for plain parameters of half precision."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fastcore._ops.step.schedule import Schedule
from fastcore._ops.step.spec import PLAIN_TENSOR_TYPES, GradientScaling, Group, State


def step(
    groups: list[Group], state: State, schedule: Schedule | None, scaling: GradientScaling, device: torch.device
) -> bool:
    """Update every parameter of the groups. Each must have a gradient, and be listed once."""
    if not rescale_gradients(groups, scaling):
        return True
    rates = schedule.rates() if schedule else [group.lr for group in groups]
    for group, rate in zip(groups, rates, strict=True):
        if group.adam:
            _init_adam_state(group, state)
        stored: list[list[Any]] = [group.params, *([state[p].get(key) for p in group.params] for key in group.moments)]
        upcast = [list(map(_half_to_float, row)) for row in stored]
        grads = [_half_to_float(p.grad) for p in group.params]
        (_adam if group.adam else _sgd)(group, state, rate, grads, *upcast)
        for key, olds, news in zip((None, *group.moments), stored, upcast, strict=True):
            for param, old, new in zip(group.params, olds, news, strict=True):
                if old is None and key:
                    state[param][key] = new.to(param.dtype)
                elif new is not old:
                    old.copy_(new)
    if schedule:
        schedule.seek(schedule.position + 1)
    return True


def rescale_gradients(groups: list[Group], scaling: GradientScaling) -> bool:
    """Unscale and clip the gradients in place. Returns whether the step goes ahead."""
    params = dict.fromkeys(p for group in groups for p in group.params)  # one that is listed twice counts once
    grads = [p.grad for p in params if p.grad is not None]
    factor = None if scaling.grad_scale is None else scaling.grad_scale.double().reciprocal().float().reshape(())
    if scaling.norm is not None and grads:
        values = (_half_to_float(g.coalesce().values() if g.is_sparse else g) for g in grads)
        norms = [torch.linalg.vector_norm(v if factor is None else v * factor.to(v.device)) for v in values]
        full_norms = (norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms)  # for DTensors
        total = torch.linalg.vector_norm(torch.stack([norm.to(scaling.norm.device) for norm in full_norms]))
        scaling.norm.copy_(total.detach())
        clip = (scaling.max_norm / (total + 1e-6)).clamp(max=1)
        factor = clip if factor is None else clip * factor.to(clip.device)
    if scaling.found_inf is not None and scaling.found_inf.item():
        return False
    if factor is not None:
        for grad in grads:
            grad.mul_(factor.to(grad.device))
    return True


def _half_to_float(tensor: Any) -> Any:
    return (
        tensor.float()
        if type(tensor) in PLAIN_TENSOR_TYPES and tensor.dtype in (torch.float16, torch.bfloat16)
        else tensor
    )


def _init_adam_state(group: Group, state: State) -> None:
    for param in group.params:
        entries = state[param]
        if "step" not in entries:
            entries["step"] = torch.zeros((), dtype=torch.float32, device=param.device if group.capturable else "cpu")
        entries.update({key: torch.zeros_like(param) for key in group.moments if key not in entries})


def _adam(
    group: Group, state: State, rate: Any, grads: list[Tensor], params: list[Tensor], *moments: list[Any]
) -> None:
    adam(
        params,
        grads,
        moments[0],
        moments[1],
        list(moments[2]) if len(moments) > 2 else [],  # torch replaces its items with views
        [state[p]["step"] for p in group.params],
        foreach=group.foreach,
        capturable=group.capturable and not any(p.is_cpu for p in params),
        differentiable=group.differentiable,
        has_complex=any(p.is_complex() for p in params),
        decoupled_weight_decay=group.decoupled,
        amsgrad=len(moments) > 2,
        beta1=group.beta1,
        beta2=group.beta2,
        lr=rate,
        weight_decay=group.weight_decay,
        eps=group.eps,
        maximize=group.maximize,
    )


def _sgd(group: Group, state: State, rate: Any, grads: list[Tensor], params: list[Tensor], *moments: list[Any]) -> None:
    sgd(
        params,
        grads,
        moments[0] if moments else [],  # torch fills in those that are None
        has_sparse_grad=any(grad.is_sparse for grad in grads),
        foreach=group.foreach,
        weight_decay=group.weight_decay,
        momentum=group.beta1,  # type: ignore[arg-type]
        lr=rate,
        dampening=group.dampening,
        nesterov=group.nesterov,
        maximize=group.maximize,
    )
