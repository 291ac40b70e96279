import collections

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcore._ops.vote import TIES, Ballot, reference_vote, vote
from tests.faults.case import FaultCase


def at_points(grid):
    labels = torch.arange(32, dtype=torch.int16, device="cpu").view(2, 4, 4)
    return [vote(labels, Ballot((4, 4), (0, 0), grid.shape[:-1], grid.float(), outside=-1))]


FAULT_CASE = FaultCase(lambda length: [torch.randn(8, length, 2)], at_points, large=5000)


@st.composite
def ballots(draw):
    """Sides that are powers of two and steps of a quarter voxel: all arithmetic is exact, and ties are many."""
    rank = draw(st.sampled_from([2, 3]))
    whole = [draw(st.sampled_from([1, 2, 8])) for _ in range(rank - 1)] + [draw(st.sampled_from([1, 4, 64]))]
    origin = [draw(st.integers(0, length // 4)) for length in whole]
    box = [length - start - draw(st.integers(0, length // 4)) for length, start in zip(whole, origin, strict=True)]
    size = [draw(st.integers(1, 3)) for _ in range(rank - 1)] + [draw(st.sampled_from([1, 7, 16, 37]))]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    affine = torch.randint(-2, 3, (rank, rank + 1), generator=generator) / 4
    affine[:-1, -2] *= draw(st.booleans())  # so that whole vectors lie inside
    labels = torch.tensor([-32768, -1, 0, 3, 32767], dtype=torch.int16)[
        torch.randint(5, (2, *box), generator=generator)
    ]
    return labels, Ballot(
        whole, origin, size, None, affine, draw(st.sampled_from([-1, 0, 9])), draw(st.sampled_from(TIES))
    )


def counted(labels, ballot):
    """Each output's vote, one voxel at a time."""
    out = torch.empty(len(labels), *ballot.size, dtype=torch.int16).numpy()
    values, affine = labels.numpy(), ballot.affine.double().numpy()
    whole, origin, size = map(np.array, ballot[:3])

    def label_at(channel, place):
        place = place.astype(int) - origin
        return int(values[(channel, *place)]) if ((place >= 0) & (place < values.shape[1:])).all() else ballot.outside

    for channel, *index in np.ndindex(out.shape):
        point = affine[:, :-1] @ (index - (size - 1) / 2) + affine[:, -1] + (whole - 1) / 2
        weights = collections.Counter()
        for corner in np.floor(point) + list(np.ndindex(*[2] * len(size))):
            weights[label_at(channel, corner)] += np.prod(1 - abs(point - corner))
        scores = {label: np.float16(1000 * weight) for label, weight in weights.items()}
        tied = sorted(label for label, score in scores.items() if score == max(scores.values()))
        nearest = label_at(channel, np.rint(point))
        out[(channel, *index)] = (
            nearest if ballot.ties == "nearest" and nearest in tied else tied[-(ballot.ties == "highest")]
        )
    return torch.from_numpy(out)


@settings(max_examples=12)
@given(ballots())
def test_each_voxel_takes_the_heaviest_label_around_it(backend, case):
    labels, ballot = case
    found = vote(labels.to(backend.device), ballot._replace(affine=ballot.affine.to(backend.device)))
    assert torch.equal(found.cpu(), counted(labels, ballot))
    assert backend.ran() == ["vote"]


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("ties", TIES)
def test_a_grid_gives_the_labels_of_the_definition(backend, rank, ties):
    labels = torch.randint(4, (2, *[16] * rank), dtype=torch.int16)
    grid = torch.randint(-40, 41, (*[5] * (rank - 1), 43, rank)) / 32
    grid[0] /= 2
    ballot = Ballot([16] * rank, [0] * rank, grid.shape[:-1], grid, outside=-1, ties=ties)
    found = vote(labels.to(backend.device), ballot._replace(grid=grid.to(backend.device)))
    assert torch.equal(found.cpu(), reference_vote(labels, ballot))
    assert backend.ran() == ["vote"]


def test_a_point_that_is_not_finite_lies_outside(calls):
    grid = torch.tensor([[[torch.nan, 0], [0, torch.inf], [-torch.inf, 1e30], [0, 0]]])
    found = vote(torch.ones(1, 4, 4, dtype=torch.int16), Ballot((4, 4), (0, 0), (1, 4), grid, outside=-1))
    assert (found.tolist(), calls) == ([[[-1, -1, -1, 1]]], [("cpp", "vote")])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"origin": (1, 0)}, "inside the image"),
        ({"whole": (4,)}, "each axis"),
        ({"affine": torch.zeros(2, 2)}, "the affine"),
        ({"grid": torch.zeros(3, 4, 2)}, "the grid"),
    ],
)
def test_the_extension_refuses_what_it_would_read_beyond(calls, changes, message):
    ballot = Ballot((4, 4), (0, 0), (4, 4), affine=torch.zeros(2, 3))._replace(**changes)
    with pytest.raises(ValueError, match=message):
        vote(torch.ones(1, 4, 4, dtype=torch.int16), ballot)
