"""The steps of torch's Adam, AdamW and SGD. Hooks, schedulers and the layout of the state stay torch's."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import Adam
from torch.optim.adamw import AdamW
from torch.optim.sgd import SGD

from fastcore._ops.select import select
from fastcore._ops.step import take_step
from fastcore._ops.step.schedule import Schedule
from fastcore._ops.step.spec import PLAIN_TENSOR_TYPES, GradientScaling, Group
from fastcore._targets.compare import compare, copied_for_check, copies
from fastcore._targets.subclasses import check_unchanged
from fastcore._targets.target import Observer, Reporter, Target, Unsupported

_DTYPES = (torch.float32, torch.float64)


class Step(Target):
    """The drop-ins call `step`. It takes more than the patch does: half precision, clipping and fused schedules."""

    part = "optimizers"
    is_repeatable = False
    kind: type
    op: str
    moments: tuple[str, ...]  # the keys of a parameter's state whose tensors have the parameter's shape

    def group(self, group: dict[str, Any], checked_extents: bytearray) -> Group:
        """A parameter group in the form that the step's backends read."""
        raise NotImplementedError

    def step(self, optimizer: Any, schedule: Schedule | None = None, max_norm: float = 0) -> Tensor | None:
        """Update the parameters. With `max_norm`, clip their gradients first, and return the norm before that."""
        # GradScaler sets these two if the optimizer has fused=True. Without gradients, `found_inf` is the int 0.
        grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        if found_inf is not None and not isinstance(found_inf, Tensor):
            found_inf = None
        checked_extents = vars(optimizer).setdefault("_checked_extents", bytearray())
        groups = [self.group(group, checked_extents) for group in optimizer.param_groups]
        return take_step(groups, optimizer.state, schedule, GradientScaling(grad_scale, found_inf, max_norm))

    def intercept(self, reporter: Reporter, optimizer: Any, /, closure: Any = None) -> Any:
        if closure is None:
            return reporter.replace(optimizer, closure)
        with torch.enable_grad():  # first, since its gradients decide whether torch's code runs
            loss = closure()
        reporter.replace(optimizer, None)
        return loss

    def name(self, optimizer: Any, /, closure: None) -> str:
        return type(optimizer).__name__

    def run(self, reporter: Reporter, optimizer: Any, /, closure: None) -> None:
        self.check_supported(optimizer)
        self.step(optimizer)

    def run_checked(self, reporter: Reporter, optimizer: Any, /, closure: None) -> None:
        self.check_supported(optimizer)
        spare = copied_for_check(lambda: _copy(optimizer))
        reporter.timed("ours", self.step, optimizer)
        with reporter.checking() as record:
            reporter.timed("stock", self.original, spare.result())
            record(compare(_values(optimizer), _values(spare.result())))

    def check_supported(self, optimizer: Any) -> None:
        check_unchanged(optimizer, AdamW if isinstance(optimizer, AdamW) else self.kind, "step")
        if torch.get_default_dtype() != torch.float32:
            raise Unsupported("the default dtype is not float32")
        first = None
        for group in optimizer.param_groups:
            if group["differentiable"]:
                raise Unsupported("differentiable=True")
            for param in group["params"]:
                if (grad := param.grad) is None:
                    continue
                if param.dtype not in _DTYPES or type(param) not in PLAIN_TENSOR_TYPES:
                    raise Unsupported(f"{param.dtype} parameters of type {type(param).__name__}")
                if grad.layout is not torch.strided:
                    raise Unsupported("sparse gradients")
                first = param if first is None else first
        if first is not None and select(self.op, first.device) == "reference":
            raise Unsupported(f"no compiled kernel runs on {first.device.type}")
        if first is not None and first.is_cuda and self.kind is SGD and optimizer.defaults["fused"]:
            raise Unsupported("torch's fused SGD launches one kernel, where fastcore's launches two")


class _Adam(Step):
    kind, op, moments = Adam, "adam", ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def group(self, group: dict[str, Any], checked_extents: bytearray) -> Group:
        beta1, beta2 = group["betas"]
        return Group(
            group["params"],
            self.moments if group["amsgrad"] else self.moments[:2],
            group["lr"],
            adam=True,
            maximize=bool(group["maximize"]),
            decoupled=bool(group["decoupled_weight_decay"]),
            beta1=beta1,
            beta2=beta2,
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            checked_extents=checked_extents,
            foreach=group["foreach"],
            capturable=group["capturable"],
            differentiable=group["differentiable"],
        )


class _SGD(Step):
    kind, op, moments = SGD, "sgd", ("momentum_buffer",)

    def group(self, group: dict[str, Any], checked_extents: bytearray) -> Group:
        return Group(
            group["params"],
            self.moments if group["momentum"] != 0 else (),
            group["lr"],
            adam=False,
            maximize=bool(group["maximize"]),
            nesterov=bool(group["nesterov"]),
            beta1=group["momentum"],
            weight_decay=group["weight_decay"],
            dampening=group["dampening"],
            checked_extents=checked_extents,
            foreach=group["foreach"],
            differentiable=group["differentiable"],
        )


class _StateDict(Observer):
    """The GPU kernel keeps Adam's step counts on the GPU. What is saved has them where torch would."""

    part = "optimizers"

    def intercept(self, reporter: Reporter, optimizer: Any, /) -> Any:
        state = self.original(optimizer)
        return with_step_counts_on_host(state) if isinstance(optimizer, Adam) else state


def with_step_counts_on_host(state: dict[str, Any]) -> dict[str, Any]:
    """The kernels keep step counts on the GPU. Unless it is capturable or fused, torch would sync on each."""
    for group in state["param_groups"]:
        for index in () if group.get("capturable") or group.get("fused") else group["params"]:
            entries = state["state"].get(index, {})
            if isinstance(entries.get("step"), Tensor) and entries["step"].is_cuda:
                state["state"][index] = entries | {"step": entries["step"].cpu()}
    return state


def _copy(optimizer: Any) -> Any:
    """An optimizer with copies of the parameters that have gradients, of those gradients, and of their state."""
    params = {param: copies(param) for param in _params(optimizer)}
    for param, twin in params.items():
        twin.grad = copies(param.grad)
    spare = object.__new__(type(optimizer))  # `copy.copy` would keep only what torch pickles
    vars(spare).update(vars(optimizer))
    spare.param_groups = [
        group | {"params": [params[param] for param in group["params"] if param in params]}
        for group in optimizer.param_groups
    ]
    spare.state = defaultdict(dict, {twin: copies(optimizer.state.get(param, {})) for param, twin in params.items()})
    return spare


def _params(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]


def _values(optimizer: Any) -> list[dict[str, Any]]:
    return [{"parameter": param.data, **optimizer.state.get(param, {})} for param in _params(optimizer)]


ADAM_STEP = _Adam("torch.optim.adam:Adam.step")  # AdamW inherits it
SGD_STEP = _SGD("torch.optim.sgd:SGD.step")
_StateDict("torch.optim.optimizer:Optimizer.state_dict")
