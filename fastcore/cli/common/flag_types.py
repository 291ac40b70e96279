"""Types for the commands' numeric flags."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable


def number(kind: Callable[[str], float], expected: str, valid: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


count = number(int, "a positive whole number", lambda n: n > 0)
positive = number(float, "a positive number", lambda x: 0 < x < math.inf)
