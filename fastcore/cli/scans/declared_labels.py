"""Reads the 'labels' of dataset.json, in the Decathlon's form (value: name) or in nnU-Net's (name: values)."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from fastcore.cli.common.errors import UserError
from fastcore.cli.common.json_files import as_int
from fastcore.cli.scans.labels import MAX_CLASSES, Labels


def declared_labels(fields: dict[str, Any], index: Path) -> Labels | None:
    """None if a data list declares none, so that the label files must tell."""
    if "labels" not in fields and "training" in fields:
        return None
    declared = fields.get("labels")
    if not isinstance(declared, dict):
        examples = '{"0": "background", "1": "tumour"} or {"background": 0, "tumour": 1}'
        raise UserError(f"{index} needs 'labels' such as {examples}")
    if len(declared) > MAX_CLASSES + 1:
        raise UserError(f"{index} declares {len(declared):,} labels, but the limit is {MAX_CLASSES:,}")
    by_value = "training" in fields and all(as_int(key) is not None for key in declared)
    labels = _by_value(declared, index) if by_value else _by_name(declared, index)
    if not labels.regions:
        raise UserError(f"{index} declares no label other than the background, 0")
    if len(labels.values) > MAX_CLASSES:
        raise UserError(f"{index} declares {len(labels.values):,} label values, but the limit is {MAX_CLASSES:,}")
    order = fields.get("regions_class_order")
    return labels if order is None else replace(labels, preferred=_class_order(order, labels, index))


def _by_value(declared: dict[str, Any], index: Path) -> Labels:
    names: dict[tuple[int, ...], str] = {}
    for key, name in declared.items():
        value = as_int(key) or 0
        if (value,) in names:
            raise UserError(f"{index}: the labels {names[value,]!r} and {name!r} are both {value}")
        if value and str(name).strip().lower() == "background":
            raise _misplaced_background(index, name, value)
        names[value,] = str(name)
    names.pop((0,), None)
    return Labels(dict(sorted(names.items())))


def _by_name(declared: dict[str, Any], index: Path) -> Labels:
    regions: dict[tuple[int, ...], str] = {}
    for name, given in declared.items():
        numbers = [as_int(value) for value in (given if isinstance(given, list) else [given])]
        if not numbers or None in numbers:
            example = '{"background": 0, "tumour": 1}'
            raise UserError(f"{index}: the label {name!r} is {given!r}; expected a value or a list, as in {example}")
        region = tuple(sorted({number for number in numbers if number is not None}))
        if region in regions:
            raise UserError(f"{index}: the labels {regions[region]!r} and {name!r} are both {given!r}")
        if (name.strip().lower() == "background" and region != (0,)) or (name == "ignore" and region == (0,)):
            raise _misplaced_background(index, name, given)
        regions[region] = name
    regions.pop((0,), None)
    ignored = next((region for region, name in regions.items() if name == "ignore"), ())
    regions.pop(ignored, None)
    if len(ignored) > 1 or any(set(ignored) & set(region) for region in regions):
        raise UserError(f"{index}: the label 'ignore' must be one value that no other label has")
    plain = all(len(region) == 1 for region in regions)
    return Labels(dict(sorted(regions.items())) if plain else regions, ignored[0] if ignored else None)


def _misplaced_background(index: Path, name: str, given: Any) -> UserError:
    return UserError(f"{index}: the label {name!r} is {given!r}, but 0 is the background, and only 0 is")


def _class_order(order: Any, labels: Labels, index: Path) -> tuple[int, ...]:
    """nnU-Net's value to write for each region."""
    values = [as_int(value) for value in order] if isinstance(order, list) else []
    if len(values) != len(labels.regions) or not set(values) <= set(labels.values) - {labels.ignored}:
        raise UserError(
            f"{index}: 'regions_class_order' is {order!r}; expected a declared value for each of the "
            f"{len(labels.regions)} labels other than the background"
        )
    return tuple(value for value in values if value is not None)
