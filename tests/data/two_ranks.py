"""Checks that each of two gloo processes runs. test_ranks.py starts them, once, and reads the outcomes."""

import itertools
import json
import random
import sys
import traceback
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import monai.data
import monai.metrics
import numpy as np
import pytest
import torch
import torch.distributed as dist
from monai import transforms
from torch.utils.data import BatchSampler, DistributedSampler

from fastcore.data import CacheDataset, DataLoader, DataLoaderX, ThreadDataLoader, ValidationSampler, shard
from fastcore.metrics import DiceMetric
from fastcore.training import all_gather_values
from tests.data.test_resume import THREADS, augmented, check, seed, stored

LOADERS = (DataLoader, ThreadDataLoader, DataLoaderX)
WAYS = [(kind, {}) for kind in LOADERS] + [(DataLoader, {"num_workers": 1}), (ThreadDataLoader, THREADS)]


def of_both(value):
    """Each rank's tensor."""
    each = [torch.empty_like(torch.as_tensor(value)) for _ in range(2)]
    dist.all_gather(each, torch.as_tensor(value).contiguous())
    return each


def order(loader):
    return [int(index) for batch in loader for index in batch]


def noise(count=4):
    shift = transforms.Compose([transforms.RandShiftIntensity(1.0, prob=1)]).set_random_state(0)
    return [torch.zeros(1, 1)] * count, shift


class Global(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()])


def check_shares_take_equal_steps_in_orders_of_their_own():
    dataset = CacheDataset(shard(range(21)), progress=False)
    assert dataset.cache_info().items == 11
    loader = ThreadDataLoader(dataset, batch_size=4, shuffle=True)
    first, second = of_both(order(loader)), of_both(order(loader))
    assert set(torch.cat(first).tolist()) == set(torch.cat(second).tolist()) == set(range(21))
    assert all(not torch.equal(a, b) for a, b in zip(first, second, strict=True))
    assert (first[1] - first[0] == 1).sum() < 6


def check_each_epoch_is_shuffled_as_by_set_epoch():
    for sampler in (DistributedSampler, monai.data.DistributedSampler):
        for kind, options in WAYS:
            stock = sampler(range(20))
            direct = kind(range(20), batch_size=3, sampler=sampler(range(20)), **options)
            nested = kind(range(20), batch_sampler=BatchSampler(sampler(range(20)), 3, False), **options)
            for epoch in range(3):
                stock.set_epoch(epoch)
                assert order(direct) == order(nested) == list(stock)


def check_set_epoch_is_obeyed():
    for calls in ([0, 0, 0], [0, None, None], [4, None, 5, 2], [0, 1, None, 1]):
        ours, stock = DistributedSampler(range(20)), DistributedSampler(range(20))
        loader = ThreadDataLoader(range(20), batch_size=3, sampler=ours)
        for epoch in calls:
            for sampler in (ours, stock) if epoch is not None else ():
                sampler.set_epoch(epoch)
            assert order(loader) == list(stock)


def check_ranks_with_one_seed_augment_differently_and_repeatably():
    def shifts(kind, dataset, **options):
        seed(0)
        return torch.cat(list(kind(dataset(*noise()), batch_size=2, **options))).flatten()

    def cache(*arguments):
        return CacheDataset(*arguments, progress=False)

    streams = [(DataLoader, monai.data.IterableDataset, {"num_workers": workers}) for workers in (0, 1)]
    for kind, dataset, options in [(kind, cache, options) for kind, options in WAYS] + streams:
        own = shifts(kind, dataset, **options)
        assert torch.equal(own, shifts(kind, dataset, **options))
        assert torch.ne(*of_both(own)).all(), (kind, dataset, options)
    stock = shifts(monai.data.DataLoader, monai.data.Dataset)
    assert torch.equal(of_both(shifts(DataLoader, cache))[0], stock)
    assert torch.equal(shifts(DataLoader, cache, rank_seeds=False), stock)


def check_global_generators_part_only_if_the_data_draws_from_them():
    for kind, options in WAYS[:-1]:
        seed(0)
        assert torch.ne(*of_both(torch.cat(list(kind(Global(), batch_size=2, **options))))).all()
    seed(0)
    list(DataLoader(CacheDataset(*noise(), progress=False), shuffle=True))
    assert torch.equal(*of_both(Global()[0]))


def check_generators_that_were_in_step_stay_so():
    class Pairs(torch.utils.data.Dataset):
        def __init__(self):
            self.generators = [torch.Generator().manual_seed(1) for _ in range(2)]
            self.shifts = [noise()[1] for _ in range(2)]

        def __getitem__(self, index):
            pairs = zip(self.shifts, self.generators, strict=True)
            return [shift(torch.rand(1, 1, generator=generator)) for shift, generator in pairs]

    for image, label in DataLoaderX(Pairs(), sampler=range(3)):
        assert torch.equal(image, label)
        assert not torch.equal(*of_both(image))


def check_resuming_is_exact():
    def sampled(kind, options):
        return lambda n: kind(augmented(n), batch_size=2, sampler=DistributedSampler(range(11)), **options)

    def sharded(number):
        whole = augmented(number)
        return ThreadDataLoader(CacheDataset(shard(whole.data), whole.transform, progress=False), shuffle=True)

    for stop in (None, 1, 3):
        for kind, options in WAYS:
            check(sampled(kind, options), stop)
        check(sharded, stop)
        check(lambda n: DataLoader(Global(), batch_size=2), stop)
        check(lambda n: ThreadDataLoader(Global(), batch_size=2), stop)


def check_a_state_saved_before_the_first_batch():
    loader, resumed = (DataLoader(Global(), batch_size=2, sampler=DistributedSampler(range(6))) for _ in range(2))
    batches = iter(loader)
    state = stored(loader.state_dict())
    expected = torch.cat([*batches, *loader])
    resumed.load_state_dict(state)
    assert torch.equal(torch.cat([*resumed, *resumed]), expected)


def check_rank_0s_state_serves_every_rank():
    def build(kind, options, sharded):
        seed(0)
        shift = transforms.Compose([transforms.RandShiftIntensity(0.4, prob=1)]).set_random_state(0)
        cases = [torch.full((1, 1), float(case)) for case in range(12)]
        dataset = CacheDataset(shard(cases) if sharded else cases, shift, progress=False)
        return kind(dataset, **options, **({"shuffle": True} if sharded else {"sampler": DistributedSampler(cases)}))

    ways = [*WAYS[:2], (ThreadDataLoader, THREADS | {"persistent_workers": True})]
    for (kind, options), sharded, stop in itertools.product(ways, (False, True), (2, 7)):
        loader = build(kind, options, sharded)
        list(loader)
        batches = iter(loader)
        done = len(list(itertools.islice(batches, stop)))  # 7 ends the epoch
        first, _ = all_gather_values(loader.state_dict())
        expected = torch.tensor([batch.item() for batch in (*batches, *loader)])
        resumed = build(kind, options, sharded)
        with pytest.warns(UserWarning, match="saved on rank 0, so rank 1") if dist.get_rank() else nullcontext():
            resumed.load_state_dict(first)
        actual = torch.tensor([batch.item() for _ in range(1 + (done == stop)) for batch in resumed])
        assert len(actual) == 12 - done
        assert dist.get_rank() or torch.equal(actual, expected)
        assert sharded or torch.equal(actual.round(), expected.round())
        assert sorted(torch.cat(of_both(actual[-6:])).round().tolist()) == list(range(12))
        assert not torch.isclose(*of_both(actual - actual.round()), atol=1e-5).any()


def check_dice_counts_each_case_once():
    for count, dtype in ((5, torch.float32), (1, torch.float32), (1, torch.float64)):
        pairs = [(torch.rand(2, 3, 6, 6) > 0.5).to(dtype) for _ in range(count)]
        expected = torch.cat([monai.metrics.compute_dice(pair[:1], pair[1:]) for pair in pairs])
        metric = DiceMetric()
        for loader in (DataLoader(shard(pairs, pad=False)), DataLoader(pairs, sampler=ValidationSampler(pairs))):
            metric.reset()
            for batch in loader:
                metric(batch[:, 0], batch[:, 1])
            assert metric.aggregate().item() == pytest.approx(expected.mean().item())
            assert len(metric) == count
            torch.testing.assert_close(metric.get_buffer(), torch.cat([expected[::2], expected[1::2]]))


def check_dice_fails_on_every_rank_or_none():
    metric = DiceMetric()
    assert dist.get_rank() or len(metric) == 0
    with pytest.raises(ValueError, match="data to aggregate"):
        metric.aggregate()
    metric(*torch.ones(2, 1, 2 + dist.get_rank(), 4))
    with pytest.raises(ValueError, match="different numbers of classes"):
        metric.aggregate()


CHECKS = {name.removeprefix("check_"): value for name, value in list(globals().items()) if name.startswith("check_")}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    outcomes = {}
    for name, function in CHECKS.items():
        seed(0)
        try:
            function()
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()
