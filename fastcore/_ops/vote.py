"""Resamples a label map: each output takes the label with the most weight among the four or eight voxels around it.

That is the argmax of the linearly interpolated one-hot masks, at a cost that does not grow with the number of labels.
As in batchgeneratorsv2, the weights are compared in float16 after scaling by 1000, so that near ties are ties.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastcore._ops.memory import dense
from fastcore._ops.select import extension, implementation, select, threads

TIES = ("nearest", "lowest", "highest")  # "nearest" is "lowest" where the nearest voxel's label is not among the tied


class Ballot(NamedTuple):
    """Where the outputs read, by either `grid` or `affine`, and how their votes are settled."""

    whole: Sequence[int]  # the image's spatial shape
    origin: Sequence[int]  # where the given labels start in it. All other voxels have the label `outside`
    size: Sequence[int]  # the output's spatial shape
    grid: Tensor | None = None  # float32, (*size, rank), as for `grid_sample` without `align_corners`
    affine: Tensor | None = None  # float32, (rank, rank + 1): from the output's centre to the image's, in voxels
    outside: int = 0
    ties: str = "nearest"


def vote(labels: Tensor, ballot: Ballot) -> Tensor:
    """Resample each channel of int16 labels with two or three spatial axes."""
    return implementation("vote", select("vote", labels.device)).vote(labels, ballot)


def reference_vote(labels: Tensor, ballot: Ballot) -> Tensor:
    grid = _affine_grid(ballot) if ballot.grid is None else ballot.grid
    # Counted from the label outside, since `grid_sample` pads with zeros.
    image = labels.new_zeros((len(labels), *ballot.whole), dtype=torch.float32)
    box = [slice(start, start + length) for start, length in zip(ballot.origin, labels.shape[1:], strict=True)]
    image[(slice(None), *box)] = labels.float() - ballot.outside

    def sampled(values: Tensor, mode: str = "bilinear") -> Tensor:
        return F.grid_sample(values[None], grid[None], mode, "zeros", align_corners=False)[0]

    present = sorted({0.0, *image.unique().tolist()}, reverse=ballot.ties == "highest")
    scores = [sampled((image == each) * 1e3) if each else 1e3 - sampled((image != 0) * 1e3) for each in present]
    stacked, values = torch.stack(scores).half(), image.new_tensor(present)
    winners = values[stacked.argmax(0)]
    if ballot.ties == "nearest":
        nearest = sampled(image, "nearest")
        is_tied = stacked.gather(0, torch.searchsorted(values, nearest)[None])[0] == stacked.amax(0)
        winners = torch.where(is_tied, nearest, winners)
    return (winners + ballot.outside).to(labels.dtype)


def _affine_grid(ballot: Ballot) -> Tensor:
    affine = ballot.affine
    assert affine is not None
    axes = [torch.arange(length, dtype=affine.dtype, device=affine.device) - (length - 1) / 2 for length in ballot.size]
    points = torch.stack(torch.meshgrid(axes, indexing="ij"), -1) @ affine[:, :-1].T + affine[:, -1]
    return (points / (affine.new_tensor(ballot.whole) / 2)).flip(-1)


def cpu_vote(labels: Tensor, ballot: Ballot) -> Tensor:
    out = labels.new_empty((len(labels), *ballot.size))
    box, grid, affine = (x if x is None else dense(x) for x in (labels, ballot.grid, ballot.affine))
    ties = TIES.index(ballot.ties)
    extension().vote(box, ballot.origin, ballot.whole, grid, affine, ballot.outside, ties, out, threads())
    return out
