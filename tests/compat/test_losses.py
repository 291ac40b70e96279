"""What the losses assume of torch and MONAI, and that they survive the rebinding of MONAI's names."""

import monai.losses
import pytest
import torch
from torch.testing import assert_close

from fastcore import losses
from fastcore._compat.loss_modules import TorchLoss, assert_without_sync, has_global_hooks, runs_users_code

REPLACED = ("DiceCELoss", "DiceFocalLoss", "DiceLoss", "TverskyLoss")
STOCK = {name: getattr(monai.losses, name) for name in REPLACED}


def test_every_stock_loss_has_the_same_base_which_stores_the_reduction():
    assert all(issubclass(kind, TorchLoss) for kind in STOCK.values())
    assert issubclass(torch.nn.CrossEntropyLoss, TorchLoss)
    assert TorchLoss(reduction="sum").reduction == "sum"


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_is_seen_until_it_is_removed(kind, monkeypatch):
    monkeypatch.setattr("torch.nn.modules.module._global_is_full_backward_hook", None)  # which removal leaves set
    module = monai.losses.DiceLoss()
    with getattr(module, f"register_{kind}_hook")(lambda *_: None):
        assert runs_users_code(module)
    with getattr(torch.nn.modules.module, f"register_module_{kind}_hook")(lambda *_: None):
        assert has_global_hooks()
    assert not runs_users_code(module)
    assert not has_global_hooks()


def test_an_assertion_fails_on_zero_with_its_message():
    assert_without_sync(torch.ones(()), "fine")
    with pytest.raises(RuntimeError, match="the reason"):
        assert_without_sync(torch.zeros(()), "the reason")


@pytest.mark.parametrize("where_defined_too", [False, True])
@pytest.mark.parametrize("name", REPLACED)
def test_a_loss_still_fuses_after_monais_names_are_rebound(calls, monkeypatch, name, where_defined_too):
    logits, labels = torch.randn(2, 3, 5, 5), torch.randint(3, (2, 1, 5, 5))
    expected = STOCK[name](softmax=True, to_onehot_y=True)(logits.double(), labels)
    for replaced in REPLACED:
        monkeypatch.setattr(monai.losses, replaced, getattr(losses, replaced))
        if where_defined_too:  # then MONAI's DiceCELoss builds fastcore's DiceLoss as its part
            monkeypatch.setattr(f"{STOCK[replaced].__module__}.{replaced}", getattr(losses, replaced))
    loss = getattr(monai.losses, name)(softmax=True, to_onehot_y=True)(logits, labels)
    assert calls == [("cpp", "forward")]
    assert_close(loss.double(), expected, rtol=2e-5, atol=0)


def test_the_registered_op_keeps_the_argument_names_that_exported_programs_store():
    released = """activation form indices ignore_index batch reduce first_channel smooth_nr smooth_dr dice_scale
        over_weight under_weight term term_scale first_term_channel by_mass smoothing gamma alpha_negative
        alpha_positive dice_count term_count"""
    for op in (torch.ops.fastcore._dice_forward, torch.ops.fastcore._dice_backward):
        assert [argument.name for argument in op.default._schema.arguments[6:]] == released.split()
