"""torch's cross-entropy and its binary form, over images and volumes: the Dice op's second term, without the first."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from fastcore._compat.torch_patch_points import cross_entropy_kernel
from fastcore._compat.tracing import never_compile
from fastcore._ops.dice import dice_loss, why_no_kernel
from fastcore._ops.dice.modules import weights_on_device
from fastcore._ops.dice.spec import BINARY, CATEGORICAL, SIGMOID, SOFTMAX, DiceSpec, Weights
from fastcore._ops.select import cpu_implementation
from fastcore._targets.compare import compare, isolated, value_and_gradient
from fastcore._targets.target import Reporter, Target, Unsupported
from fastcore._targets.torch.networks.state import is_dense
from fastcore._tree import as_plain_tensor

MIN_LOGITS, MIN_VOXELS, MAX_CLASSES = 1 << 16, 256, 256  # the op's vectors run along a channel's voxels


class _Entropy(Target):
    part = "losses"

    def describe(self, logits: Tensor, labels: Tensor, options: Any) -> tuple[Tensor, Weights, DiceSpec]:
        """The labels as the op reads them, its weights, and its spec for the mean."""
        raise NotImplementedError

    def hook(self, call: Callable[..., Any]) -> Any:
        original = self.original

        def sieve(input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            """A classifier's loss takes only microseconds. torch hands a subclass its turn, and then calls again."""
            is_ours = isinstance(input, Tensor) and not has_torch_function_variadic(input, target) and input.ndim > 2
            return (call if is_ours else original)(input, target, *args, **kwargs)

        return self._hook_of(sieve)

    def _hook_of(self, sieve: Callable[..., Any]) -> Any:
        never_compile(sieve)
        sieve.__qualname__ = self.original.__qualname__  # which an error about the arguments names
        return SimpleNamespace(call=sieve)

    def intercept(self, reporter: Reporter, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_large = input.is_cpu and is_dense(input) and input.numel() >= MIN_LOGITS
        return (reporter.replace if is_large else self.original)(input, *args, **kwargs)

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.original)

    def run(self, reporter: Reporter, /, input: Tensor, target: Any, *args: Any, **kwargs: Any) -> Tensor:
        given = self._signature.bind(input, target, *args, **kwargs)
        given.apply_defaults()
        options = SimpleNamespace(**given.arguments)
        if (options.size_average, options.reduce) != (None, None) or options.reduction not in ("mean", "sum"):
            raise Unsupported("its reduction is neither the mean nor the sum, or is set in the old way")
        is_half = input.dtype in (torch.float16, torch.bfloat16) and torch.is_autocast_enabled("cpu")
        if not (input.dtype == torch.float32 or is_half) or not (is_dense(target) and target.is_cpu):
            raise Unsupported("it is replaced only for float32, or under autocast, on the CPU")
        if input.shape[1] > MAX_CLASSES or math.prod(input.shape[2:]) < MIN_VOXELS:
            raise Unsupported("torch's code is as fast with so many classes, or so few voxels")
        logits, labels = as_plain_tensor(input), as_plain_tensor(target)
        if (reason := why_no_kernel(logits, labels)) or not cpu_implementation("dice"):
            raise Unsupported(reason or "the cpp backend is not in use")
        labels, weights, spec = self.describe(logits, labels, options)
        if options.reduction == "sum":
            spec = spec._replace(term_count=1, weighted_mean=False)
        return dice_loss(logits, labels, weights, spec._replace(first_channel=logits.shape[1], term_scale=1.0))[0]

    def run_checked(self, reporter: Reporter, /, input: Tensor, target: Any, *args: Any, **kwargs: Any) -> Tensor:
        result = self.run(reporter, input, target, *args, **kwargs)

        def results(forward: Callable[..., Tensor]) -> dict[str, Any]:
            tensors = as_plain_tensor(input), as_plain_tensor(target)
            return value_and_gradient(lambda *pair: forward(*pair, *args, **kwargs), *tensors)

        with reporter.checking() as record, isolated():
            found = reporter.timed("ours", results, functools.partial(self.run, reporter))
            record(compare(found, reporter.timed("stock", results, self.original)))
        return result


class _Categorical(_Entropy):
    def hook(self, call: Callable[..., Any]) -> Any:
        hook = super().hook(call)
        if self.upstream.reason:
            return hook
        others, (kernel, mean) = hook.call, cross_entropy_kernel()

        def sieve(
            input: Any,
            target: Any,
            weight: Any = None,
            size_average: Any = None,
            ignore_index: Any = -100,
            reduce: Any = None,
            reduction: Any = "mean",
            label_smoothing: Any = 0.0,
        ) -> Any:
            """A classifier's scores go straight to torch's kernel, which makes up for the time that the patch takes."""
            is_usual = size_average is reduce is None and reduction == "mean" and type(input) is Tensor
            if is_usual and not has_torch_function_variadic(input, target, weight) and input.ndim == 2:
                return kernel(input, target, weight, mean, ignore_index, label_smoothing)
            return others(input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)

        return self._hook_of(sieve)

    def describe(self, logits: Tensor, labels: Tensor, options: Any) -> tuple[Tensor, Weights, DiceSpec]:
        classes, are_indices = logits.shape[1], labels.dtype == torch.int64
        if are_indices and labels.shape == (len(logits), *logits.shape[2:]):
            low, high = map(int, labels.aminmax())
            if low < 0 or high >= classes or low <= options.ignore_index <= high:
                raise Unsupported("some voxels are ignored, or have no class")
        elif labels.dtype != torch.float32 or labels.shape != logits.shape or options.ignore_index >= 0:
            raise Unsupported("its target is neither int64 indices nor float32 probabilities")
        elif logits.detach().amin() == -math.inf:
            raise Unsupported("a logit is minus infinity, which torch turns into NaN where its probability is zero")
        if not 0 <= options.label_smoothing <= 1 or classes == 1:
            raise Unsupported("it has one class, or label_smoothing is out of range")
        weight = _weights(options.weight, [(classes,)])
        is_weighted = are_indices and weight is not None  # torch then divides by the voxels' total weight
        spec = DiceSpec(
            SOFTMAX,
            indices=are_indices,
            term=CATEGORICAL,
            weighted_mean=is_weighted,
            smoothing=float(options.label_smoothing),
            term_count=1 if is_weighted else logits.numel() // classes,
        )
        return labels.unsqueeze(1) if are_indices else labels, Weights(term=weight), spec


class _Binary(_Entropy):
    def describe(self, logits: Tensor, labels: Tensor, options: Any) -> tuple[Tensor, Weights, DiceSpec]:
        if labels.dtype != torch.float32 or labels.shape != logits.shape:
            raise Unsupported("its target is not float32, in the input's shape")
        per_class = (logits.shape[1], *[1] * (logits.dim() - 2))
        shapes = [(), (1,), per_class, (1, *per_class)]
        weights = Weights(None, _weights(options.weight, shapes), _weights(options.pos_weight, shapes))
        return labels, weights, DiceSpec(SIGMOID, term=BINARY, term_count=logits.numel())


def _weights(given: Any, shapes: list[tuple[int, ...]]) -> Tensor | None:
    if given is None:
        return None
    is_plain = type(given) is Tensor and is_dense(given) and given.is_cpu and given.dtype == torch.float32
    if not is_plain or given.requires_grad or given.shape not in shapes:
        raise Unsupported("its weights need a gradient, or are not one float32 for each class")
    return weights_on_device(given, given.device)


_Categorical("torch.nn.functional:cross_entropy")
_Binary("torch.nn.functional:binary_cross_entropy_with_logits")
