"""What `explain` says, and that it is what runs."""

import copy

import torch
from torch import nn

from fastcore.nn import accelerate, explain
from tests.nn.networks import HandWritten, chain, dynunet, image, norms_run


def reasons(report):
    return {row.name: (row.replaced, row.reason) for row in report.layers}


def test_it_names_what_is_fused_and_why_the_rest_is_left():
    class Own(nn.Conv3d):
        pass

    model = nn.Sequential(
        *chain(), nn.Conv3d(3, 3, 3, padding_mode="reflect"), Own(3, 3, 1), nn.GroupNorm(1, 3), nn.LazyConv3d(2, 1)
    )
    assert reasons(explain(model))["1"] == (False, "accelerate has not been called on it")
    accelerate(model)[6].register_forward_hook(print)
    assert reasons(explain(model)) == {
        "0": (True, "convolution op"),
        "1": (True, "fused with 2"),
        "2": (True, "fused with 1"),
        "3": (True, "convolution op"),
        "4": (True, "convolution op"),
        "5": (True, "convolution op"),
        "6": (True, "without an activation"),
        "7": (False, "it is lazy: run the model once"),
    }
    assert str(explain(model)).endswith("\n7 of 8 layers are replaced")


def test_an_activation_in_an_unknown_forward_is_not_fused(calls):
    found = reasons(explain(accelerate(HandWritten()), torch.randn(2, 1, 4, 5, 6)))
    assert found["norm"] == (True, "without an activation, cpp backend")
    assert found["stem.1"] == (True, "fused with act, cpp backend")
    assert norms_run(calls) == 4


def test_an_example_shows_what_depends_on_the_input(default_sizes):
    found = reasons(explain(accelerate(chain()), image()))
    assert found["0"] == found["1"] == (False, "its input is small, so torch's layer is faster")
    assert not found["2"][0]


def test_an_example_changes_neither_the_model_nor_the_random_state():
    model, input = accelerate(nn.Sequential(chain(nn.BatchNorm3d), nn.Dropout())), image()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    explain(model, input)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_model_that_holds_its_last_outputs_can_be_explained():
    model, input = accelerate(dynunet(2, deep_supervision=True)), torch.randn(1, 1, 16, 16)
    model(input)
    assert reasons(explain(model, input))["input_block.norm1"][0]


def test_an_example_shows_the_ops_of_other_code():
    class Own(nn.Module):
        def forward(self, input):
            return torch.conv3d(input, torch.ones(2, 2, 3, 3, 3))

    assert reasons(explain(accelerate(nn.Sequential(Own())), image()))["0"][0]


def test_grouped_layers_that_no_kernel_takes_are_told_without_an_input():
    layers = nn.Conv2d(8, 8, 3, groups=2), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 1, groups=2)
    rows = explain(accelerate(nn.Sequential(*layers, nn.Conv2d(8, 16, 3, groups=8)))).layers
    assert [row.replaced for row in rows] == [True, True, False, False]
