"""What fastcore.handlers assumes of MONAI's handlers."""

import monai.handlers
import pytest

import fastcore.handlers


@pytest.mark.parametrize("name", fastcore.handlers.__all__)
def test_a_handler_holds_its_metric_as_metric_fn_even_after_monais_name_is_rebound(monkeypatch, name):
    pytest.importorskip("ignite")
    ours, original = getattr(fastcore.handlers, name), getattr(monai.handlers, name)
    for module in ("monai.handlers", original.__module__):
        monkeypatch.setattr(f"{module}.{name}", ours)
    assert type(original().metric_fn) in type(ours().metric_fn).__bases__
