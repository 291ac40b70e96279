"""Plans how a module runs: which layers feed each other and nothing else, and which of those are fused.

A plan depends only on the module's structure, and names each layer by its place in that. So it is made once for all
copies, holds no module, and cannot go stale: each call reads the structure in one short loop, and looks it up.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from fastcore._compat.module_calls import children_unless_customized
from fastcore._targets.torch.networks import elementwise, pooling, sampling, tokens  # noqa: F401
from fastcore._targets.torch.networks.convolution import (
    run_convolution,
    run_padded,
    run_sharing_input,
    run_with_shortcut,
)
from fastcore._targets.torch.networks.folding import run_folded
from fastcore._targets.torch.networks.known import CONVOLUTIONS, DROPOUTS, NORMS, PADDINGS, Known, activation_of, known
from fastcore._targets.torch.networks.norm import Neighbours, run_norm, run_norm_and_dropout
from fastcore._targets.torch.networks.shortcuts import copy_if_saved, run_dense_block, run_norm_and_sum, run_sum
from fastcore._targets.torch.networks.steps import FOREIGN, NESTED, STOCK, SUM, Step, run_steps

_SUMS = {"+": False, "+=": True}  # whether each is written in place
_CONVOLVING = (run_convolution, run_padded, run_with_shortcut)


class Chain(NamedTuple):
    parts: list[list[Step]]
    block: Known | None = None  # whose `forward` calls each part. Without one, a single part is all that it does


def _call(input: Any, layer: Any) -> Any:
    return layer(input)


def read(root: nn.Module, notes: set[str], is_bare: bool = False) -> tuple[Plan, list[Any], dict[int, int]]:
    """The plan, the modules that it refers to, and the place of each by its id. `notes` gets what upstream changed."""
    modules: list[Any] = [root]
    places: dict[int, int] = {}
    structure: list[Any] = []  # None for a module that may run any code, or the earlier place of one that is shared
    entries: dict[type, Known | None] = {}
    for place, module in enumerate(modules):
        kind = type(module)
        if kind not in entries:
            entries[kind] = entry = known(kind)
            if entry and entry.upstream.reason:
                notes.add(f"{kind.__name__} is not fused, as {entry.upstream.reason}")
                entries[kind] = None
        is_known = (entry := entries[kind]) and (not entry.is_usual or entry.is_usual(module))
        if (first := places.setdefault(id(module), place)) != place:
            structure.append(first)
        elif not is_known or (children := children_unless_customized(module)) is None:
            structure.append(None if module is not None else (type(None),))
        elif kind in DROPOUTS and (module.p == 0 or not module.training):
            structure.append((nn.Identity,))
        else:
            structure.append((kind, *children))
            modules += children.values()
    return _plan(tuple(structure), is_bare, not torch.is_grad_enabled()), modules, places


class Plan:
    """A bare plan replaces no layer. It only spares the host torch's calls around each."""

    def __init__(self, structure: tuple[Any, ...], is_bare: bool, is_predicting: bool) -> None:
        self.is_bare, self.is_predicting = is_bare, is_predicting
        self.kinds: list[Any] = []
        self.children: list[dict[str, int]] = []
        places = (entry if type(entry) is int else place for place, entry in enumerate(structure))
        next(places)
        for entry in structure:
            kind, *names = entry if type(entry) is tuple else (None,)
            self.kinds.append(kind)
            self.children.append({name: next(places) for name in names})
        self.entries: list[Any] = [kind and known(kind) for kind in self.kinds]
        # Whether no code but known `forward`s can see a tensor that is made in a call, other than its result.
        self.is_region = None not in structure and bool(self.entries[0] and self.entries[0].may_start_region)
        self.chains = [self._chain(place) for place in range(len(structure))]

    def run(self, place: int, modules: list[Any], /, *inputs: Any) -> Any:
        """What the `forward` of the module at this place does."""
        chain = self.chains[place]
        block = chain and chain.block
        if not chain or len(inputs) != (block.inputs if block else 1):
            return modules[place].forward(*inputs)
        if block and block.forward:
            parts = map(functools.partial, itertools.repeat(run_steps), chain.parts, itertools.repeat(modules))
            return block.forward(modules[place], *parts, *inputs)
        return run_steps(chain.parts[0], modules, *inputs)

    def own_steps(self) -> Iterator[Step]:
        """Those of the root module, with those of its dense layers."""
        for step in itertools.chain(*self.chains[0].parts) if self.chains[0] else ():
            yield from itertools.chain(*(_dense_layers(step) or [[step]]))

    def _chain(self, place: int) -> Chain | None:
        if not (block := self.entries[place]):
            return None
        if block.forward and (parts := self._parts(place)) and not self._convolution_inside_shortcut(place):
            return Chain([self._steps(part, block.shares_input and part is parts[0]) for part in parts], block)
        steps = self._steps([place])
        return (
            None
            if [step.layers for step in steps if step.role in (STOCK, FOREIGN, NESTED)] == [(place,)]
            else Chain([steps])
        )

    def _parts(self, place: int) -> list[list[int | str]] | None:
        """The places and the sums in each of its chains. None if it lacks one of the children."""
        found: dict[str, Any] = {**self.children[place], **{sign: sign for sign in _SUMS}}
        parts = [part.split() for part in self.entries[place].chain.split(",")]
        return (
            [[found[name] for name in part] for part in parts]
            if all(p and found.keys() >= set(p) for p in parts)
            else None
        )

    def _flatten(self, places: Sequence[int | str]) -> Iterator[Step]:
        """The layers inside any Sequentials and the like, without those that return their input."""
        for place in places:
            if isinstance(place, str):
                yield Step(functools.partial(run_sum, _SUMS[place]), (), SUM)
                continue
            kind, entry, children = self.kinds[place], self.entries[place], self.children[place]
            if (kind in CONVOLUTIONS or kind in NORMS) and not self.is_bare:
                yield Step(run_convolution if kind in CONVOLUTIONS else run_norm, (place,))
            elif kind and issubclass(kind, nn.Sequential):
                yield from self._flatten(list(children.values()))
            elif entry and not entry.forward and (parts := self._parts(place)):
                yield from self._flatten(parts[0])
            elif convolution := self._convolution_inside_shortcut(place):
                yield Step(run_with_shortcut, convolution.layers)
            elif layer := self._dense_layer(place):
                yield Step(functools.partial(run_dense_block, [layer]), (), NESTED)
            elif layers := self._joined_layers(place):
                yield Step(copy_if_saved, (), FOREIGN)
                yield Step(functools.partial(run_dense_block, layers), (), NESTED)
            elif entry and children and self.is_region:
                yield Step(functools.partial(self.run, place), (place,), NESTED)
            elif kind is not nn.Identity:
                yield Step(None, (place,), STOCK) if entry and not children else Step(_call, (place,), FOREIGN)

    def _dense_layer(self, place: int) -> list[Step] | None:
        """If the module appends to its input the result of steps of which the first is a norm: those."""
        child = self.children[place].get(self.entries[place].grows) if self.entries[place] else None
        return None if child is None else self._steps_from_norm([child])

    def _joined_layers(self, place: int) -> list[Any] | None:
        """The same for each child of a module that does the appending itself."""
        children = self.children[place].values() if self.entries[place] and self.entries[place].joins else []
        layers = [self._joined_layer(child) for child in children]
        return layers if all(layers) else None

    def _joined_layer(self, place: int) -> list[Step] | None:
        names, children = self.entries[place].when_joined.split() if self.entries[place] else [], self.children[place]
        return self._steps_from_norm([children[name] for name in names]) if children.keys() >= set(names) else None

    def _steps_from_norm(self, places: Sequence[int]) -> list[Step] | None:
        steps = self._steps(places, True)
        return steps if steps and _function(steps[0]) is run_norm else None

    def _convolution_inside_shortcut(self, place: int) -> Step | None:
        """If the module adds its input to nothing but a convolution of that, as a UNet's last does: that layer."""
        entry, children = self.entries[place], self.children[place]
        if not entry or not entry.shortcut or not children.keys() >= set(entry.shortcut.split()):
            return None
        main, shortcut = (list(self._flatten([children[name]])) for name in entry.shortcut.split())
        return main[0] if not shortcut and [step.run for step in main] == [run_convolution] else None

    def _is_dropout_between(self, *steps: Step) -> bool:
        """Whether they are a lone norm, an active dropout and an activation with a slope, as in MONAI's "NDA"."""
        if [len(step.layers) for step in steps] != [1, 1, 1] or steps[0].run is not run_norm:
            return False
        dropout, activation = (self.kinds[step.layers[0]] for step in steps[1:])
        return dropout in DROPOUTS and activation in (nn.PReLU, nn.LeakyReLU)

    def _steps(self, places: Sequence[int | str], shares_input: bool = False) -> list[Step]:
        """A norm or a sum gets its activation, and what is known of the steps on either side. Dense layers join up."""
        steps: list[Step] = []
        for step in self._flatten(places):
            last = steps[-1] if steps else Step(_call, (), FOREIGN)
            lacks_activation = len(last.layers) == (1 if last.run is run_norm else 0 if last.role is SUM else None)
            if lacks_activation and step.layers and activation_of(self.kinds[step.layers[0]]):
                steps[-1] = last._replace(layers=last.layers + step.layers)
            elif self._is_dropout_between(*steps[-2:], step):
                steps[-2:] = [Step(run_norm_and_dropout, steps[-2].layers + step.layers + last.layers)]
            elif step.run is run_convolution and last.role is STOCK and self.kinds[last.layers[0]] in PADDINGS:
                steps[-1] = Step(run_padded, last.layers + step.layers)
            elif (earlier := _dense_layers(last)) and (more := _dense_layers(step)):
                earlier += more
            else:
                steps.append(step)
        runs = [None, *(step.run for step in steps), None]
        joined: list[Step] = []
        for index, (before, step, after) in enumerate(zip(runs, steps, runs[2:], strict=False)):
            if step.run is run_norm:
                sides = before in _CONVOLVING, after in _CONVOLVING, after is run_convolution
                step = Step(functools.partial(run_norm, Neighbours(*sides, shares_input and not index)), step.layers)
            elif step.run is run_convolution and shares_input and not (index or self.is_predicting):
                step = step._replace(run=run_sharing_input)
            elif step.run is run_norm_and_dropout:
                step = step._replace(run=functools.partial(step.run, before in _CONVOLVING))
            elif step.run is run_padded:
                step = step._replace(run=functools.partial(run_padded, before in (*_CONVOLVING, run_norm)))
            elif step.role is SUM and before is run_norm and len(joined[-1].layers + step.layers) <= 2:
                step = _norm_and_sum(joined.pop(), step)
            elif step.role is SUM:
                step = step._replace(run=functools.partial(step.run, before in _CONVOLVING))
            joined.append(step)
        return self._folded(joined) if self.is_predicting else joined

    def _folded(self, steps: list[Step]) -> list[Step]:
        """A convolution and the batch norm after it become one step."""
        folded = steps[:1]
        for step in steps[1:]:
            last = folded[-1]
            is_batch_norm = _function(step) is run_norm and NORMS[self.kinds[step.layers[0]]][0] == "batch"
            if is_batch_norm and _function(last) in (run_convolution, run_padded):
                run = functools.partial(run_folded, last.run, len(last.layers), *step.run.args)
                folded[-1] = Step(run, last.layers + step.layers)
            else:
                folded.append(step)
        return folded


def _function(step: Step) -> Any:
    return getattr(step.run, "func", step.run)


def _dense_layers(step: Any) -> list[list[Step]] | None:
    return step.run.args[0] if _function(step) is run_dense_block else None


def _norm_and_sum(norm: Any, sum: Any) -> Step:
    neighbours = norm.run.args[0]._replace(shares_input=False, adds_last=len(norm.layers) == 2)
    return Step(functools.partial(run_norm_and_sum, neighbours, *sum.run.args), norm.layers + sum.layers, SUM)


_plan = functools.lru_cache(maxsize=1024)(Plan)
