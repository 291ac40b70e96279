from types import SimpleNamespace

import pytest
import torch

from fastcore import boxes, data, optim, training
from fastcore.recipes import detection as recipe


def config(**changes):
    keys = {"OPTIMIZER": "sgd", "LR0": "1e-2", "MOMENTUM": 0.8, "WD": 0.1, "NESTEROV": True} | changes
    return SimpleNamespace(TRAIN={key: value for key, value in keys.items() if value is not None})


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 1))


@pytest.mark.parametrize("spelling", [str.lower, str.title, str.upper])
@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.8, "weight_decay": 0.1, "nesterov": True}), ("Adam", {"betas": (0.8, 0.999)})],
)
def test_it_steps_as_torchs_does_over_what_needs_gradients(name, options, spelling):
    ours, theirs = network(), network()
    optimizer = recipe.get_optimizer(config(OPTIMIZER=spelling(name)), ours)
    assert type(optimizer) is getattr(optim, name)
    assert optimizer.param_groups[0]["params"] == list(ours[1].parameters())
    for model, own in (
        (ours, optimizer),
        (theirs, getattr(torch.optim, name)(theirs[1].parameters(), 0.01, **options)),
    ):
        for _ in range(3):
            model(torch.ones(2)).square().backward()
            own.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_it_takes_parameter_groups():
    model = network()
    groups = recipe.get_optimizer(config(), optim.param_group_no_wd(model)[0]).param_groups
    expected = [([model[1].weight], 0.1), ([model[1].bias], 0.0)]
    assert [(group["params"], group["weight_decay"]) for group in groups] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"OPTIMIZER": "adamw"}, "OPTIMIZER is 'adamw'.*The choices are: adam, sgd"),
        ({"OPTIMIZER": None}, "OPTIMIZER is missing.*one of: sgd, adam"),
        ({"LR0": None}, "LR0 is missing"),
        ({"WD": -1}, "WD must be a number of at least 0"),
        ({"MOMENTUM": 0}, "NESTEROV is on"),
        ({"OPTIMIZER": "adam", "MOMENTUM": 1}, "MOMENTUM is Adam's first beta"),
    ],
)
def test_a_bad_key_is_named(changes, message):
    with pytest.raises(ValueError, match=rf"cfg\.TRAIN\.{message}"):
        recipe.get_optimizer(config(**changes), network())


def test_a_model_with_nothing_to_train():
    with pytest.raises(ValueError, match="needs a gradient"):
        recipe.get_optimizer(config(), network().requires_grad_(False))
    with pytest.raises(TypeError, match="a model or a list of parameter groups"):
        recipe.get_optimizer(config(), network().parameters())


def test_what_it_exports_from_elsewhere():
    assert (recipe.xyxy2xywh, recipe.DataLoaderX) == (boxes.xyxy2xywh, data.DataLoaderX)
    helpers = set(recipe.__all__) - {"get_optimizer", "xyxy2xywh", "DataLoaderX"}
    assert len(helpers) == 9
    assert all(getattr(recipe, name) is getattr(training, name) for name in helpers)
