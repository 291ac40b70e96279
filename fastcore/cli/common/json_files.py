"""Reads the JSON files that describe a user's data."""

from __future__ import annotations

import json
from decimal import Decimal
from pathlib import Path
from typing import Any

from fastcore.cli.common.errors import UserError

MAX_JSON_BYTES = 64 * 2**20  # a list of 100,000 cases with four channels each takes about half of this


def read_json(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise UserError(f"{path} has {size:,} bytes, but the limit is {MAX_JSON_BYTES:,}; is it the right file?")
    try:
        # From bytes, it detects a byte-order mark and UTF-16.
        return json.loads(path.read_bytes(), object_pairs_hook=_dict_without_conflicts)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        raise UserError(f"{path} has lists or objects nested hundreds deep; is it the right file?") from None


def as_int(value: Any) -> int | None:
    """The 64-bit integer that 2, 2.0 or "2" stands for, or None."""
    if isinstance(value, bool) or not isinstance(value, (int, float, str)):
        return None
    try:
        number = Decimal(value)
        return int(number) if abs(number) < 2**63 and number == int(number) else None
    except ArithmeticError:
        return None


def _dict_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"the key {key!r} appears twice in one object, with different values")
    return found
