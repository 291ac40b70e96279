"""Turns the named segments of a 3D Slicer or DICOM segmentation into one label map."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections.abc import Iterable

import numpy as np

from fastcore.cli.common.errors import UserError
from fastcore.cli.scans.header import Header, Layer, Segment
from fastcore.cli.scans.labels import Labels
from fastcore.cli.scans.values import label_values, narrowest_dtype


def segment_names(header: Header) -> dict[int, str]:
    """By the file's own numbers, the names that someone chose: all but an editor's "Segment_1" and so on."""
    return {each.number: each.name for each in header.segments if each.number and not _is_unnamed(each)}


def name_key(name: str) -> str:
    """The same for "Left kidney" and "left_kidney"."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def label_map(header: Header, layers: Iterable[Layer], labels: Labels | None) -> np.ndarray:
    """Of shape (x, y, z). A segment takes the value that `labels` gives its name, and else keeps its own number."""
    declared = _declared(labels) if labels else {}
    segments = {(each.layer, each.stored): each for each in header.segments}
    merged = np.zeros(header.shape, np.uint8, order="F")
    found: dict[Segment, tuple[int, tuple[int, ...]]] = {}  # its value, and the values that may lie inside it
    for layer in layers:
        stored = [value for value in label_values(layer.values) if value]
        if not stored:
            continue
        present = [segments.get((layer.number, value), Segment("", layer.number, value, value)) for value in stored]
        found |= {each: declared.get(name_key(each.name), (each.number, ())) for each in present}
        values = np.array([found[each][0] for each in present])
        merged = merged.astype(np.promote_types(merged.dtype, narrowest_dtype(values.min(), values.max())), copy=False)
        inside, target = layer.values.T != 0, merged[layer.place].T  # transposed, they are contiguous
        old, new = target[inside], values.astype(merged.dtype)[np.searchsorted(stored, layer.values.T[inside])]
        new = np.where(new == 0, old, new)
        clashes = (old != 0) & (old != new)
        for below in label_values(old[clashes]) if clashes.any() else ():
            for above in label_values(new[clashes & (old == below)]):
                new[(old == below) & (new == above)] = _inner(header, found, below, above)
        target[inside] = new
    if declared:
        _check_unmatched(header, found, declared)
    return merged


def _declared(labels: Labels) -> dict[str, tuple[int, tuple[int, ...]]]:
    """By name, a region's own value, which no region inside it has, and all its values."""
    declared: dict[str, tuple[int, tuple[int, ...]]] = {"background": (0, ())}
    if labels.ignored is not None:
        declared["ignore"] = labels.ignored, ()
    for region, name in labels.regions.items():
        inner = [other for other in labels.regions if set(other) < set(region)] if len(region) > 1 else []
        own = set(region).difference(*inner) or set(region)
        declared[name_key(name)] = min(own & set(labels.preferred) or own), region
    declared.pop("", None)
    return declared


def _inner(header: Header, found: dict[Segment, tuple[int, tuple[int, ...]]], *values: int) -> int:
    """Of two values for one voxel, the one that is declared to lie inside the other."""
    names, regions = ({value: (each.name, region)[n] for each, (value, region) in found.items()} for n in (0, 1))
    for inner, outer in (values, values[::-1]):
        if inner in regions[outer]:
            return inner
    raise UserError(
        f"{header.path} has the overlapping segments {names[values[0]]!r} and {names[values[1]]!r}, but a voxel has "
        'one value; if one lies inside the other, say so in dataset.json, as in {"liver": [1, 2], "tumour": 2}'
    )


def _check_unmatched(
    header: Header, found: Iterable[Segment], declared: dict[str, tuple[int, tuple[int, ...]]]
) -> None:
    """A segment with another name keeps its number only if the file numbers the others as the classes are."""
    unmatched = [each for each in found if name_key(each.name) not in declared]
    matched = [each for each in header.segments if name_key(each.name) in declared]  # the empty ones too
    if unmatched and any(declared[name_key(each.name)][0] != each.number for each in matched):
        raise UserError(
            f"{header.path} numbers its segments otherwise than the classes, and the segment {unmatched[0].name!r} has "
            "no class's name; rename it, or declare it in dataset.json"
        )
    for each in unmatched:
        if not _is_unnamed(each):
            warnings.warn(f"no class is named {each.name!r}, so that segment counts as {each.number}", stacklevel=1)


def _is_unnamed(segment: Segment) -> bool:
    return re.fullmatch(r"(segment|label)?\d*", name_key(segment.name)) is not None
