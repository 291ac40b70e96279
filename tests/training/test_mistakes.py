"""Calls that would lose or change a state without a word."""

import pytest
import torch
from torch.optim import lr_scheduler as stock

from fastcore.optim import Adam
from fastcore.optim.lr_scheduler import CosineAnnealingLR
from fastcore.training import create_checkpoint, load_checkpoint, read_checkpoint, save_checkpoint, write_checkpoint
from tests.training.parts import assert_identical, network, states, step, trained


def test_the_best_weights_do_not_replace_a_checkpoint_of_that_name(tmp_path):
    first, second = trained(), trained()
    save_checkpoint(7, "net", first.model, first.optimizer, tmp_path, "model_best.pth", is_best=True)
    assert load_checkpoint(tmp_path / "model_best.pth", second.model, second.optimizer) == 7


def test_another_kind_of_scheduler_is_refused():
    first, second = (trained(optimizer=torch.optim.Adam) for _ in range(2))
    checkpoint = create_checkpoint(first.model, first.optimizer, 1, stock.StepLR(first.optimizer, 3))
    before = states(second)
    with pytest.raises(ValueError, match=r"another kind than CosineAnnealingLR, as it lacks \['T_max'\]"):
        load_checkpoint(checkpoint, **vars(second))
    assert_identical(states(second), before)


def test_a_longer_run_is_warned_that_it_has_the_old_length():
    done, model = trained(steps=20), network()
    optimizer = Adam(model.parameters(), lr=0.1)
    scheduler = CosineAnnealingLR(optimizer, 42, fused=True)
    with pytest.warns(UserWarning, match="built with T_max=42, but now has the checkpoint's 20") as caught:
        load_checkpoint(create_checkpoint(done.model, done.optimizer, 1, done.scheduler), model, optimizer, scheduler)
    assert caught[0].filename == __file__
    scheduler.T_max = 42
    step(model, optimizer)
    assert scheduler.get_last_lr() == pytest.approx([0.05])


def test_a_whole_model_gives_its_weights():
    saved, model = network(), network()
    assert load_checkpoint({"epoch": 3, "model": saved}, model) == 3
    assert_identical(model.state_dict(), saved.state_dict())


def test_an_integer_that_could_not_be_read_back_is_refused(tmp_path):
    largest = {"values": [2**2039 - 1, 1 - 2**2039]}
    write_checkpoint(largest, tmp_path / "c.pt")
    with pytest.raises(TypeError, match="integer of 2040 bits"):
        write_checkpoint({"value": 2**2039}, tmp_path / "c.pt")
    assert read_checkpoint(tmp_path / "c.pt")["values"] == largest["values"]
