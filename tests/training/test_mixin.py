import math
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from fastcore.data import CacheDataset, shard
from fastcore.training import MisconfigurationException, TrainerDataLoadingMixin


class Trainer(TrainerDataLoadingMixin):
    def __init__(self, fraction=1.0, interval=1.0, **attributes):
        self.use_ddp, self.use_ddp2, self.proc_rank, self.shown_warnings = False, False, 0, set()
        self.val_check_interval = interval
        vars(self).update(attributes)
        self.determine_data_use_amount(fraction, fraction, fraction, 0)

    def counts(self, model):
        self.get_dataloaders(model)
        return self.nb_training_batches, self.nb_val_batches, self.nb_test_batches


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


def batches(count):
    return DataLoader(range(4 * count), batch_size=4)


def model(train, val=None, test=None):
    loaders = {"train": train, "val": val, "test": test}
    return SimpleNamespace(**{f"{kind}_dataloader": mock.Mock(return_value=one) for kind, one in loaders.items()})


def test_batches_are_counted_from_no_loader_one_or_a_list():
    assert Trainer(0.5).counts(model(batches(9), batches(6), [batches(3), batches(5)])) == (4, 3, 4)
    assert Trainer(0.5).counts(model(batches(9), None, [])) == (4, 0, 0)
    assert Trainer().counts(SimpleNamespace(train_dataloader=lambda: batches(2))) == (2, 0, 0)


def test_each_loader_is_built_once_and_its_method_kept():
    trainer, own = Trainer(), model(batches(2), batches(2), batches(2))
    trainer.get_dataloaders(own)
    methods = list(vars(own).values())
    assert [trainer.get_train_dataloader, trainer.get_val_dataloaders, trainer.get_test_dataloaders] == methods
    assert [method.call_count for method in methods] == [1, 1, 1]
    assert trainer.is_iterable_train_dataloader is False


@pytest.mark.parametrize(
    ("fraction", "count", "expected"),
    [(0.29, 100, 29), (np.float32(0.29), 100, 29), (0.299, 100, 29), (0, 100, 0), (1e-12, 100, 1), (0.5, 0, 0)],
)
def test_fractions(fraction, count, expected):
    assert Trainer(fraction).counts(model(*[batches(count)] * 3)) == (expected,) * 3


@given(st.fractions(0, 1, max_denominator=10**6), st.integers(1, 10**9))
def test_a_fraction_gives_what_exact_arithmetic_gives(fraction, count):
    for total in (count, fraction.denominator):
        expected = max(math.floor(fraction * total), 1) if fraction else 0
        assert Trainer(float(fraction)).counts(model(batches(total)))[0] == expected


@pytest.mark.parametrize("bad", [2.0, -0.1, math.nan, "0.5", None, True])
@pytest.mark.parametrize("name", ["train_percent_check", "val_percent_check", "test_percent_check", "overfit_pct"])
def test_a_bad_fraction_is_named_and_nothing_is_stored(name, bad):
    trainer = Trainer(0.5)
    good = dict.fromkeys(["train_percent_check", "val_percent_check", "test_percent_check", "overfit_pct"], 0.1)
    with pytest.raises(MisconfigurationException, match=f"{name} must be a fraction from 0 to 1"):
        trainer.determine_data_use_amount(**good | {name: bad})
    assert trainer.counts(model(*[batches(10)] * 3)) == (5, 5, 5)


@pytest.mark.parametrize(("overfit", "expected"), [(0, (1, 2, 3)), (0.5, (5, 5, 5))])
def test_overfitting_replaces_all_three(overfit, expected):
    trainer = Trainer()
    trainer.determine_data_use_amount(0.1, 0.2, 0.3, overfit)
    assert trainer.counts(model(*[batches(10)] * 3)) == expected


@pytest.mark.parametrize(("interval", "expected"), [(1, 1), (np.int64(7), 7), (1.0, 100), (0.29, 29), (0.001, 1)])
def test_the_validation_interval(interval, expected):
    trainer = Trainer(0.5, interval)
    trainer.init_train_dataloader(model(batches(200)))
    assert trainer.val_check_batch == expected


@pytest.mark.parametrize("interval", [0, -1, 1.5, None])
def test_a_bad_interval(interval):
    with pytest.raises(MisconfigurationException, match="val_check_interval"):
        Trainer(interval=interval).get_dataloaders(model(batches(2)))


@pytest.mark.parametrize("loader", [DataLoader(Stream()), Stream()])
def test_iterable_data_is_endless_and_needs_an_int_interval(loader):
    trainer = Trainer(0.5, interval=10)
    assert trainer.counts(model(loader, [loader, batches(2)])) == (math.inf, math.inf, 0)
    assert (trainer.is_iterable_train_dataloader, trainer.val_check_batch) == (True, 10)
    assert Trainer(0, interval=10).counts(model(loader)) == (0, 0, 0)
    with pytest.raises(MisconfigurationException, match=r"iterable.*pass an int"):
        Trainer().get_dataloaders(model(loader))


def warned(trainer, own):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.get_dataloaders(own)
        trainer.get_dataloaders(own)
    return [str(warning.message).partition("_")[0] for warning in caught]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"use_ddp": True}, ["train", "val"]),
        ({"use_ddp2": True}, ["train", "val"]),
        ({"use_ddp": True, "proc_rank": 1}, []),
        ({}, []),
    ],
)
def test_rank_0_warns_once_for_each_kind(attributes, expected):
    assert warned(Trainer(**attributes), model(batches(2), [batches(2), batches(2)])) == expected


def test_a_distributed_sampler_is_found_inside_a_batch_sampler():
    sampler = DistributedSampler(range(8), num_replicas=2, rank=0)
    direct = DataLoader(range(8), sampler=sampler)
    inside = DataLoader(range(8), batch_sampler=BatchSampler(sampler, 2, False))
    assert warned(Trainer(use_ddp=True), model(inside, direct, [inside, batches(1)])) == ["test"]


def test_a_sharded_data_set_needs_no_sampler():
    cases = shard(range(8), rank=0, world_size=2)
    assert (
        warned(Trainer(use_ddp=True), model(DataLoader(CacheDataset(cases, progress=False)), DataLoader(cases))) == []
    )
