"""What fastcore/_compat/modules.py assumes of torch."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from fastcore._compat import modules as compat


def public_layers(base):
    return {name for name, value in vars(nn).items() if isinstance(value, type) and issubclass(value, base)}


def test_the_base_classes_cover_the_public_layers_of_their_kind():
    def named(part):
        return {name for name in public_layers(nn.Module) if part in name}

    assert public_layers(compat.ConvolutionBase) == named("Conv")
    assert public_layers(compat.BatchOrInstanceNormBase) == named("BatchNorm") | named("InstanceNorm")
    assert public_layers(compat.BatchNormBase) == named("BatchNorm")


def test_a_compiled_model_holds_the_original_as_a_child():
    model = nn.Linear(1, 1, bias=False)
    compiled = torch.compile(model, backend="eager")
    assert (compat.compiled_original(compiled), compat.compiled_original(model)) == (model, None)
    assert list(compiled.state_dict()) == [f"{compat.COMPILED_CHILD}.weight"]


def test_extra_state_is_stored_under_the_suffix():
    layer = type("Layer", (nn.Module,), {"get_extra_state": lambda self: 3})()
    assert nn.Sequential(layer).state_dict() == {f"0.{compat.EXTRA_STATE_SUFFIX}": 3}


def test_loading_reads_the_layers_versions():
    model = nn.Sequential(nn.BatchNorm1d(1))
    old = OrderedDict((key, value) for key, value in model.state_dict().items() if "num_batches" not in key)
    assert compat.layer_versions(old) is None
    model.load_state_dict(old)  # a layer with no version may lack that entry
    compat.set_layer_versions(old, compat.layer_versions(model.state_dict()))
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        model.load_state_dict(old)
