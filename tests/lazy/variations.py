"""Variations of the cases: an option that is spelt otherwise or changed later, and an input of another type."""

import copy
import enum
import inspect
import sys
from unittest import mock

import numpy as np
import torch
from monai import transforms as T

from fastcore._tree import as_plain_tensor, leaves
from fastcore.transforms import Compose
from tests.lazy.harness import assert_matches, forget_drawn_matrices
from tests.patch.comparing import patched

NOT_OPTIONS = {"keys", "transforms", "transform", "allow_missing_keys", "lazy", "reader", "R"}


def spellings(name, value):
    """Other ways to write an option, as JSON, YAML, a command line or NumPy would give it."""
    if "dtype" in name and not isinstance(value, tuple):
        text = "float32" if value is None else str(T.utils.get_equivalent_dtype(value, torch.Tensor))[6:]
        return {"name": text, "torch's name": f"torch.{text}", "torch's": getattr(torch, text), "None": None}
    if isinstance(value, bool):
        return {"'True'": "True", "'False'": "False", "int": 1, "NumPy": np.True_, "None": None, "0": 0}
    if isinstance(value, int):
        return {"float": float(value), "NumPy": np.int64(value), "text": str(value), "list": [value]}
    if isinstance(value, float):
        return {"int": round(value) or 1, "NumPy": np.float32(value), "text": str(value), "None": None}
    if isinstance(value, str):
        text = value.value if isinstance(value, enum.Enum) else value
        return {"text": text, "capitals": text.upper(), "None": None}
    if isinstance(value, tuple) and value and all(type(each) in (int, float) for each in value):
        return {
            "list": list(value),
            "array": np.array(value),
            "floats": list(map(float, value)),
            "NumPy": list(np.array(value)),
            "text": list(map(str, value)),
        }
    if isinstance(value, tuple):
        return {"list": list(value), "text": [str(each) for each in value]}
    return {"'None'": "None", "False": False, "'True'": "True"} if value is None else {}


class Constructors:
    """Stands for `monai.transforms` in a case. It lists the arguments, defaults included, and may replace one."""

    def __init__(self, replaced):
        self.replaced, self.arguments = replaced, {}

    def __getattr__(self, class_name):
        def construct(*args, **kwargs):
            kind = getattr(T, class_name)
            bound = inspect.signature(kind).bind(*args, **kwargs)
            bound.apply_defaults()
            rest = bound.signature.parameters.values()
            nested = [bound.arguments[each.name] for each in rest if each.kind is each.VAR_KEYWORD]
            for arguments in (bound.arguments, *nested):
                for name in arguments.keys() - NOT_OPTIONS:
                    self.arguments[class_name, name] = arguments[name]
                    arguments[name] = self.replaced.get((class_name, name), arguments[name])
            return kind(*bound.args, **bound.kwargs)

        return construct


def built_with(case, rank, replaced):
    constructors = Constructors(replaced)
    with mock.patch.object(sys.modules[case.build.__module__], "T", constructors):
        return case.transforms(rank), constructors.arguments


def respelt(case, rank):
    """(key, transforms) for each spelling of each option that MONAI's constructor takes."""
    for option, value in sorted(built_with(case, rank, {})[1].items()):
        for label, spelling in spellings(option[1], value).items():
            key = (option[0].removesuffix("d"), option[1], type(value).__name__, label)
            yield key, lambda replaced={option: spelling}: built_with(case, rank, replaced)[0]


def other_values(name, value):
    if "dtype" in name:
        changed = [np.float64, np.float16]
        return [(each,) * len(value) for each in changed] if isinstance(value, tuple) else changed
    if isinstance(value, (bool, np.bool_)):
        return [not value]
    if isinstance(value, (int, float)):
        return [0, 1] if name == "prob" else [value + 1, 0]
    if isinstance(value, str):
        return {"mode": ["nearest", "edge"], "padding_mode": ["zeros", "reflect"], "method": ["end"]}.get(name, [])
    if isinstance(value, tuple) and value:
        columns = [other_values(name, each) for each in value]
        return [*zip(*columns, strict=False), *([(None,) * len(value)] if name in ("mode", "align_corners") else [])]
    return [True if name == "align_corners" else 7] if value is None and "key" not in name else []


def attributes(transform, path=()):
    for name, value in vars(transform).items():
        if isinstance(value, T.Transform) and not isinstance(value, T.Compose):
            yield from attributes(value, (*path, name))
        elif name not in (*NOT_OPTIONS, "device") and not name.startswith("_"):
            yield path, name, value


def changed_later(case, rank):
    """The same for each public attribute, of a transform or of its parts, that is set after construction."""

    def build(index, path, name, value):
        owner = (transforms := case.transforms(rank))[index]
        for part in path:
            owner = getattr(owner, part)
        setattr(owner, name, value)
        return transforms

    for index, transform in enumerate(case.transforms(rank)):
        for path, name, old in attributes(transform):
            for value in other_values(name, old):
                key = (type(transform).__name__.removesuffix("d"), name, repr(value), name == "prob" and path)
                yield key, lambda change=(index, path, name, value): build(*change)


def drawn_state(transform):
    """The numbers that the user's code could read from a transform and its parts, and how far it has drawn."""
    state = [transform.R.get_state()[2]] if isinstance(transform, T.Randomizable) else []
    for _, value in sorted(vars(transform).items()):
        if isinstance(value, T.Transform):
            state += drawn_state(value)
        for leaf in leaves(value):
            if isinstance(leaf, (int, float, np.number, np.bool_)):
                state.append(leaf)
            elif isinstance(leaf, (np.ndarray, torch.Tensor)):
                state += leaf.ravel()[:5].tolist()
            elif isinstance(leaf, slice):
                state += [leaf.start or 0, leaf.stop or 0]
    return state


def images_in(tree):
    arrays = [leaf for leaf in leaves(tree) if isinstance(leaf, (torch.Tensor, np.ndarray)) and leaf.ndim > 2]
    return [as_plain_tensor(each) if isinstance(each, torch.Tensor) else each for each in arrays]


def memory_of(image):
    while isinstance(image, np.ndarray) and image.base is not None:
        image = image.base
    return image.untyped_storage().data_ptr() if isinstance(image, torch.Tensor) else image.ctypes.data


def outcome(compose, items):
    """The results, what was drawn, and which of their images lie in an input's memory. Or the error's first cause."""
    forget_drawn_matrices(compose.set_random_state(1))
    inputs = copy.deepcopy(items)
    given = images_in(inputs)  # held, so that no result gets their addresses
    try:
        results = [compose(item) for item in inputs]
    except Exception as error:
        while error.__cause__:
            error = error.__cause__
        return error
    shared = {index for index, image in enumerate(images_in(results)) if memory_of(image) in map(memory_of, given)}
    return results, [number for each in compose.transforms for number in drawn_state(each)], shared


def difference(transforms, items, atol, ties):
    """What tells fastcore's outcome from MONAI's, if anything does. `atol` is for values of up to 1."""
    ours, theirs = (outcome(kind(transforms), items) for kind in (Compose, T.Compose))
    if isinstance(ours, Exception) != isinstance(theirs, Exception):
        return f"only fastcore raises {ours!r:.200}" if isinstance(ours, Exception) else f"MONAI raises {theirs!r:.200}"
    if isinstance(ours, Exception):
        if len(str(ours)) > 1000 > len(str(theirs)):
            return f"the message is a dump: {ours!r:.200}"
        if repr(ours) != repr(theirs):  # a drop-in may have its own words, but the patch may not
            ours = patched(lambda: outcome(T.Compose(transforms), items))[0]
        return None if repr(ours) == repr(theirs) else f"the patch gives {ours!r:.200}, and MONAI {theirs!r:.200}"
    largest = max((float(abs(image * 1).max()) for image in images_in(theirs[0]) if 0 not in image.shape), default=1)
    try:
        assert_matches(ours[0], theirs[0], atol * (largest if 1 < largest < 1e30 else 1), ties)
        np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-5, atol=1e-6, err_msg="what was drawn")
        assert ours[2] <= theirs[2], "a write into a result would change the input, which it would not in MONAI"
    except AssertionError as error:
        return " ".join(str(error).split())[:200]
    return None
