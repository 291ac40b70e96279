"""Plans how a module runs: which layers feed each other and nothing else, and which of those are fused.

A plan depends only on the module's structure, and names each layer by its place in that. So it is made once for all
copies, holds no module, and cannot go stale: each call reads the structure in one short loop, and looks it up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastcore._compat.module_calls import children_unless_customized
from fastcore._targets.torch.networks import elementwise, pooling, sampling, tokens  # noqa: F401
from fastcore._targets.torch.networks.convolution import run_convolution, run_with_shortcut
from fastcore._targets.torch.networks.known import CONVOLUTIONS, DROPOUTS, NORMS, Known, activation_of, known
from fastcore._targets.torch.networks.norm import Neighbours, run_norm


class Step(NamedTuple):
    run: Callable[..., Tensor]  # takes the input, and then the layers
    layers: tuple[int, ...]
    is_ours: bool = True


class Chain(NamedTuple):
    parts: list[list[Step]]
    block: Known | None = None  # whose `forward` calls each part. Without one, a single part is all that it does


def _call(input: Any, layer: Any) -> Any:
    return layer(input)


def _forward(input: Any, layer: Any) -> Any:
    return layer.forward(input)


def read(root: nn.Module, notes: set[str]) -> tuple[Plan, list[Any], dict[int, int]]:
    """The plan, the modules that it refers to, and the place of each by its id. `notes` gets what upstream changed."""
    modules: list[Any] = [root]
    places: dict[int, int] = {}
    structure: list[Any] = []  # None for a module that may run any code, or the earlier place of one that is shared
    is_known: dict[type, bool] = {}
    for place, module in enumerate(modules):
        kind = type(module)
        if kind not in is_known:
            entry = known(kind)
            is_known[kind] = entry is not None and not entry.upstream.reason
            if entry and entry.upstream.reason:
                notes.add(f"{kind.__name__} is not fused, as {entry.upstream.reason}")
        if (first := places.setdefault(id(module), place)) != place:
            structure.append(first)
        elif not is_known[kind] or (children := children_unless_customized(module)) is None:
            structure.append(None if module is not None else (type(None),))
        elif kind in DROPOUTS and (module.p == 0 or not module.training):
            structure.append((nn.Identity,))
        else:
            structure.append((kind, *children))
            modules += children.values()
    return _plan(tuple(structure)), modules, places


class Plan:
    def __init__(self, structure: tuple[Any, ...]) -> None:
        self.kinds: list[Any] = []
        self.children: list[dict[str, int]] = []
        places = (entry if type(entry) is int else place for place, entry in enumerate(structure))
        next(places)
        for entry in structure:
            kind, *names = entry if type(entry) is tuple else (None,)
            self.kinds.append(kind)
            self.children.append({name: next(places) for name in names})
        self.chains = [self._chain(place) for place in range(len(structure))]
        # Whether no code but known `forward`s can see a tensor that is made in a call, other than its result.
        root = self.kinds[0] and known(self.kinds[0])
        self.is_region = None not in structure and bool(root and root.may_start_region)

    def _chain(self, place: int) -> Chain | None:
        kind, children = self.kinds[place], self.children[place]
        block = kind and known(kind)
        if not block:
            return None
        if block.forward and children.keys() >= set(block.chain.replace(",", " ").split()):
            parts = ([children[name] for name in part.split()] for part in block.chain.split(","))
            return Chain([*map(self._steps, parts)], block)
        steps = self._steps([place])
        return None if [step.layers for step in steps if not step.is_ours] == [(place,)] else Chain([steps])

    def _flatten(self, places: Sequence[int]) -> Iterator[Step]:
        """The layers inside any Sequentials, without those that return their input."""
        for place in places:
            kind, children = self.kinds[place], self.children[place]
            if kind in CONVOLUTIONS or kind in NORMS:
                yield Step(run_convolution if kind in CONVOLUTIONS else run_norm, (place,))
            elif kind and issubclass(kind, nn.Sequential):
                yield from self._flatten(list(children.values()))
            elif convolution := self._convolution_inside_shortcut(place):
                yield Step(run_with_shortcut, convolution.layers)
            elif kind is not nn.Identity:
                yield Step(_forward if kind and known(kind) and not children else _call, (place,), False)

    def _convolution_inside_shortcut(self, place: int) -> Step | None:
        """If the module adds its input to nothing but a convolution of that, as a UNet's last does: that layer."""
        entry, children = self.kinds[place] and known(self.kinds[place]), self.children[place]
        if not entry or not entry.shortcut or not children.keys() >= set(entry.shortcut.split()):
            return None
        main, shortcut = (list(self._flatten([children[name]])) for name in entry.shortcut.split())
        return main[0] if not shortcut and [step.run for step in main] == [run_convolution] else None

    def _steps(self, places: Sequence[int]) -> list[Step]:
        """A norm's step gets its activation, and what is known of the steps on either side."""
        steps: list[Step] = []
        for step in self._flatten(places):
            follows_norm = steps and steps[-1].run is run_norm and len(steps[-1].layers) == 1
            if follows_norm and activation_of(self.kinds[step.layers[0]]):
                steps[-1] = Step(run_norm, steps[-1].layers + step.layers)
            else:
                steps.append(step)
        runs, convolving = [None, *(step.run for step in steps), None], (run_convolution, run_with_shortcut)
        for index, (before, run, after) in enumerate(zip(runs, runs[1:], runs[2:], strict=False)):
            if run is run_norm:
                neighbours = Neighbours(before in convolving, after in convolving, after is run_convolution)
                steps[index] = Step(functools.partial(run_norm, neighbours), steps[index].layers)
        return steps


_plan = functools.lru_cache(maxsize=1024)(Plan)
