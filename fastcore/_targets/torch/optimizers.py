"""The steps of torch's Adam, AdamW and SGD. Hooks, schedulers and the layout of the state stay torch's."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fastcore import optim
from fastcore._compat import optimizers as stock
from fastcore._ops.select import select
from fastcore._ops.step import take_step
from fastcore._ops.step.spec import PLAIN_TENSOR_TYPES, GradientScaling
from fastcore._targets.compare import compare, copied_for_check, copies
from fastcore._targets.subclasses import check_unchanged
from fastcore._targets.target import Observer, Reporter, Target, Unsupported
from fastcore.optim._base import group_specs, with_step_counts_on_host

_DTYPES = (torch.float32, torch.float64)


class _Step(Target):
    part = "optimizers"
    is_repeatable = False

    def __init__(self, kind: Any, drop_in: Any, op: str) -> None:
        super().__init__(f"{kind.__module__}:{kind.__name__}.step")
        self.kind, self.group_spec, self.op = kind, drop_in._group_spec, op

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
        self._check_supported(optimizer)
        self._step(optimizer)

    def run_checked(self, reporter: Reporter, optimizer: Any, /, closure: None) -> None:
        self._check_supported(optimizer)
        spare = copied_for_check(lambda: _copy(optimizer))
        self._step(optimizer)
        with reporter.checking() as record:
            self.original(spare.result())
            record(compare(_values(optimizer), _values(spare.result())))

    def _step(self, optimizer: Any) -> None:
        found_inf = getattr(optimizer, "found_inf", None)  # GradScaler's, and the int 0 if there are no gradients
        scaling = GradientScaling(
            getattr(optimizer, "grad_scale", None), found_inf if isinstance(found_inf, Tensor) else None, 0
        )
        take_step(group_specs(optimizer, self.group_spec), optimizer.state, None, scaling)

    def _check_supported(self, optimizer: Any) -> None:
        check_unchanged(optimizer, stock.AdamW if isinstance(optimizer, stock.AdamW) else self.kind, "step")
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


class _StateDict(Observer):
    """The GPU kernel keeps Adam's step counts on the GPU. What is saved has them where torch would."""

    part = "optimizers"

    def intercept(self, reporter: Reporter, optimizer: Any, /) -> Any:
        state = self.original(optimizer)
        return with_step_counts_on_host(state) if isinstance(optimizer, stock.Adam) else state


def _copy(optimizer: Any) -> Any:
    """An optimizer with copies of the parameters that have gradients, of those gradients, and of their state."""
    params = {param: copies(param) for param in _params(optimizer)}
    for param, twin in params.items():
        twin.grad = copies(param.grad)
    spare = object.__new__(type(optimizer))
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


_Step(stock.Adam, optim.Adam, "adam")  # AdamW inherits its step
_Step(stock.SGD, optim.SGD, "sgd")
_StateDict("torch.optim.optimizer:Optimizer.state_dict")
