from collections.abc import Callable

import numpy as np
from torch import Tensor

from fastcore._backends.box_convert import Plan
from fastcore._backends.dice import DiceSpec
from fastcore._backends.schedule import Schedule
from fastcore._backends.step import Group, State

threaded: bool

def isa() -> str: ...
def supported_isas() -> list[str]: ...
def set_isa(name: str, /) -> None: ...
def gather(sources: list[Tensor], rows: bytes, numbers: bytes, out: Tensor, as_gpu: bool, threads: int, /) -> None: ...
def box_convert(boxes: Tensor, plan: Plan, out: Tensor, threads: Callable[[], int], /) -> bool | None: ...
def box_convert_array(boxes: np.ndarray, plan: Plan, threads: Callable[[], int], /) -> np.ndarray | None: ...
def box_overlap(
    first: Tensor, second: Tensor, measure: int, paired: bool, values: Tensor, gradient: Tensor | None, threads: int, /
) -> int: ...
def nms(boxes: Tensor, scores: Tensor, labels: Tensor | None, limit: float, most: int, kept: Tensor, /) -> int: ...
def narrow(input: Tensor, output: Tensor, /) -> bool: ...
def step(
    groups: list[Group],
    state: State,
    schedule: Schedule | None,
    factor: float,
    skip: bool,
    max_norm: float,
    norm: Tensor | None,
    threads: int,
    /,
) -> bool: ...
def step_tables(
    groups: list[Group], state: State, device: int, /
) -> tuple[bytes, bytes, list[Tensor], list[Tensor]] | None: ...
def dice_sums(
    logits: Tensor, labels: Tensor, pos_weight: Tensor | None, spec: DiceSpec, sums: Tensor, threads: int, /
) -> tuple[float, float | None]: ...
def dice_forward(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    term_weight: Tensor | None,
    pos_weight: Tensor | None,
    spec: DiceSpec,
    loss: Tensor,
    slopes: Tensor,
    threads: int,
    /,
) -> tuple[float, float | None]: ...
def dice_backward(
    logits: Tensor,
    labels: Tensor,
    pos_weight: Tensor | None,
    spec: DiceSpec,
    slopes: Tensor,
    upstream: Tensor,
    gradient: Tensor,
    threads: int,
    /,
) -> None: ...
def dice_count(
    prediction: Tensor, labels: Tensor, reading: int, ignore_index: int | None, counts: Tensor, threads: int, /
) -> None: ...
