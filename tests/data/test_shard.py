"""How cases are divided, without a process group."""

import pickle
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms
from torch.utils.data import BatchSampler, DistributedSampler

from fastcore.data import CacheDataset, DataLoader, ValidationSampler, shard

COUNTS, RANKS = st.integers(0, 40), st.integers(1, 9)


def shares(count, ranks, **options):
    return [shard(range(count), rank=rank, world_size=ranks, **options) for rank in range(ranks)]


@given(COUNTS, RANKS, st.integers(1, 7), st.booleans())
def test_padded_shares_cover_every_case_in_equal_steps(count, ranks, batch_size, drop_last):
    each = shares(count, ranks)
    assert len({len(DataLoader(share, batch_size=batch_size, drop_last=drop_last)) for share in each}) == 1
    uses = Counter(case for share in each for case in share)
    assert set(uses) == set(range(count))
    assert uses.total() - count < ranks
    assert max(uses.values(), default=0) - min(uses.values(), default=0) <= 1
    assert all(len(set(share)) == len(share) for share in each)


@given(COUNTS, RANKS)
def test_unpadded_shares_hold_each_case_once(count, ranks):
    each = shares(count, ranks, pad=False)
    assert sorted(case for share in each for case in share) == list(range(count))
    assert max(map(len, each)) - min(map(len, each)) <= 1
    samplers = [ValidationSampler(range(count), rank=rank, world_size=ranks) for rank in range(ranks)]
    assert [(len(sampler), list(sampler)) for sampler in samplers] == [(len(share), share) for share in each]


def test_five_cases_on_four_ranks():
    assert shares(5, 4) == [[0, 4], [1, 0], [2, 1], [3, 2]]
    assert shares(5, 4, pad=False) == [[0, 4], [1], [2], [3]]


def test_one_process_gets_everything():
    assert shard("abc") == pickle.loads(pickle.dumps(shard("abc", pad=False))) == ["a", "b", "c"]
    assert list(ValidationSampler("abc")) == [0, 1, 2]


@pytest.mark.parametrize(("rank", "loaded"), [(1, [1]), (3, [])])
def test_a_cache_loads_only_its_share(rank, loaded):
    seen = []
    load = transforms.Lambda(lambda case: seen.append(case) or case)
    dataset = CacheDataset(shard(range(3), pad=False, rank=rank, world_size=4), load, progress=False)
    assert [batch.item() for batch in DataLoader(dataset)] == seen == loaded
    assert dataset.cache_info().items == len(loaded)


@pytest.mark.parametrize("place", [{"rank": 1}, {"world_size": 2}, {"rank": 2, "world_size": 2}])
def test_a_wrong_place(place):
    with pytest.raises(ValueError, match="0 <= rank < world_size"):
        shard([1], **place)


def test_a_share_is_not_divided_twice():
    dataset = CacheDataset(shard(range(8), rank=0, world_size=2), progress=False)
    with pytest.raises(ValueError, match="would divide it again"):
        DataLoader(dataset, batch_sampler=BatchSampler(DistributedSampler(dataset, 2, 0), 2, False))


def test_outside_a_group_a_distributed_sampler_repeats_its_order_as_in_stock():
    loader = DataLoader(range(20), sampler=DistributedSampler(range(20), 2, 1))
    assert list(loader) == list(loader) == list(DistributedSampler(range(20), 2, 1))
