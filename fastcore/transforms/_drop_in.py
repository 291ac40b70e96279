"""Makes a subclass of one of MONAI's transforms a drop-in. It takes whichever arguments the installed MONAI does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fastcore._targets.target import Target

_Class = TypeVar("_Class", bound=type)


def array_form(target: Target) -> Callable[[_Class], _Class]:
    """Its calls go to the target."""

    def decorate(kind: Any) -> Any:
        @functools.wraps(kind.__call__, updated=())
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # it can take MONAI's code into its graph, but not a target
                return super(kind, self).__call__(*args, **kwargs)
            return target(self, *args, **kwargs)

        kind._stock_class, kind.__call__ = kind.__base__, call
        return kind

    return decorate


def dictionary_form(converter: Any) -> Callable[[_Class], _Class]:
    """The array transform that MONAI's constructor makes becomes a `converter`, which adds no attributes."""

    def decorate(kind: Any) -> Any:
        @functools.wraps(kind.__init__, updated=())
        def initialize(self: Any, /, *args: Any, **kwargs: Any) -> None:
            super(kind, self).__init__(*args, **kwargs)
            if type(getattr(self, "converter", None)) is converter.__base__:
                self.converter.__class__ = converter

        kind._stock_class, kind.__init__ = kind.__base__, initialize
        return kind

    return decorate
