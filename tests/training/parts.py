"""A small run that uses every kind of state: dropout, batch norm, a schedule, shuffling and augmentation."""

import copy
from types import SimpleNamespace

import torch
from torch import nn

from fastcore.optim import Adam
from fastcore.optim.lr_scheduler import CosineAnnealingLR


def network(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1))


def step(model, optimizer, scheduler=None, batch=None):
    optimizer.zero_grad()
    model(torch.randn(4, 3) if batch is None else batch).square().mean().backward()
    optimizer.step()
    if scheduler:
        scheduler.step()


def trained(steps=2, width=4, optimizer=Adam):
    model = network(width)
    optimizer = optimizer(model.parameters(), lr=0.1)
    scheduler = CosineAnnealingLR(optimizer, 20, fused=isinstance(optimizer, Adam))
    for _ in range(steps):
        step(model, optimizer, scheduler)
    return SimpleNamespace(model=model, optimizer=optimizer, scheduler=scheduler)


def states(run):
    return copy.deepcopy({name: part.state_dict() for name, part in vars(run).items()})


def assert_identical(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected
