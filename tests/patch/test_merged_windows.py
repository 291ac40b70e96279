"""Small batches of sliding windows are joined, but only where no code can tell."""

import pytest
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet

from fastcore import inferers
from fastcore._targets.monai.sliding_window.windows import WindowPredictor
from tests.patch.comparing import same_as_stock

WINDOWS = 9


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, real = [], WindowPredictor.__call__
    monkeypatch.setattr(WindowPredictor, "__call__", lambda *args: sizes.append(len(args[1])) or real(*args))
    return sizes


def network(norm="batch"):
    return UNet(2, 1, 2, (4, 8), (2,), num_res_units=1, norm=norm).eval()


def hooked():
    model = network()
    model.model[0].register_forward_hook(lambda _, inputs, output: output - output.mean(0))
    return model


def predict(make, inference=sliding_window_inference):
    with torch.no_grad():
        return inference(torch.randn(1, 1, 40, 36), 16, 2, make())


def test_a_stock_network_gets_larger_batches(batch_sizes):
    same_as_stock(lambda: predict(network))
    assert batch_sizes == [WINDOWS]


@pytest.mark.parametrize(
    "make",
    [
        lambda: network().train(),
        lambda: network(("batch", {"track_running_stats": False})),
        lambda: network().forward,
        hooked,
        lambda: torch.nn.LeakyReLU(0.5).eval(),
    ],
    ids=["training", "the batch's statistics", "a function", "a hook", "a lone layer"],
)
def test_others_get_monais(batch_sizes, make):
    same_as_stock(lambda: predict(make))
    assert batch_sizes == [2, 2, 2, 2, 1]


def test_and_so_does_the_drop_ins_predictor(batch_sizes):
    predict(network, inferers.sliding_window_inference)
    assert batch_sizes == [2, 2, 2, 2, 1]
