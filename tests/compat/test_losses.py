"""What the losses assume of torch and MONAI, and that they survive the rebinding of MONAI's names."""

import monai.losses
import pytest
import torch
from torch.testing import assert_close

from fastcore import losses
from fastcore._compat import losses as stock
from fastcore._compat.loss_modules import TorchLoss, has_forward_hooks

REPLACED = ("DiceCELoss", "DiceFocalLoss", "DiceLoss", "TverskyLoss")


def test_every_stock_loss_has_the_same_base_which_stores_the_reduction():
    assert all(issubclass(getattr(stock, name), TorchLoss) for name in stock.__all__)
    assert issubclass(torch.nn.CrossEntropyLoss, TorchLoss)
    assert TorchLoss(reduction="sum").reduction == "sum"


def test_a_forward_hook_is_seen_until_it_is_removed():
    module = stock.DiceLoss()
    assert not has_forward_hooks(module)
    with module.register_forward_hook(lambda *_: None):
        assert has_forward_hooks(module)
    assert not has_forward_hooks(module)


@pytest.mark.parametrize("where_defined_too", [False, True])
@pytest.mark.parametrize("name", REPLACED)
def test_a_loss_still_fuses_after_monais_names_are_rebound(calls, monkeypatch, name, where_defined_too):
    logits, labels = torch.randn(2, 3, 5, 5), torch.randint(3, (2, 1, 5, 5))
    expected = getattr(stock, name)(softmax=True, to_onehot_y=True)(logits.double(), labels)
    for replaced in REPLACED:
        monkeypatch.setattr(monai.losses, replaced, getattr(losses, replaced))
        if where_defined_too:  # then MONAI's DiceCELoss builds fastcore's DiceLoss as its part
            monkeypatch.setattr(f"{getattr(stock, replaced).__module__}.{replaced}", getattr(losses, replaced))
    loss = getattr(monai.losses, name)(softmax=True, to_onehot_y=True)(logits, labels)
    assert calls == [("cpp", "forward")]
    assert_close(loss.double(), expected, rtol=2e-5, atol=0)


def test_the_registered_op_keeps_the_argument_names_that_exported_programs_store():
    released = """activation form indices ignore_index batch reduce first_channel smooth_nr smooth_dr dice_scale
        over_weight under_weight term term_scale first_term_channel by_mass smoothing gamma alpha_negative
        alpha_positive dice_count term_count"""
    for op in (torch.ops.fastcore._dice_forward, torch.ops.fastcore._dice_backward):
        assert [argument.name for argument in op.default._schema.arguments[6:]] == released.split()
