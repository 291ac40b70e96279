"""What fastcore assumes of MONAI's sliding-window inference."""

import inspect

import monai.inferers
import pytest
import torch

from fastcore import inferers


def parameters(function):
    return [(p.name, p.default) for p in inspect.signature(function).parameters.values() if p.kind != p.KEYWORD_ONLY]


@pytest.mark.parametrize("ours", [inferers.sliding_window_inference, inferers.sliding_window_labels])
def test_the_arguments_can_be_passed_on_by_position(ours):
    assert parameters(ours) == parameters(monai.inferers.sliding_window_inference)


def test_the_stock_function_is_found_after_its_name_is_rebound(monkeypatch):
    for module in (monai.inferers, monai.inferers.utils):
        monkeypatch.setattr(module, "sliding_window_inference", inferers.sliding_window_inference)
    image = torch.rand(1, 1, 8)
    assert torch.equal(inferers.sliding_window_inference(image, 4, 1, torch.neg, overlap=0, buffer_steps=1), -image)
