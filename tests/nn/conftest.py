import pytest

from fastcore.nn import _convolution, _norm


@pytest.fixture(autouse=True)
def small_inputs_are_fused(request, monkeypatch):
    """They are otherwise left to torch, which is faster on them."""
    if "default_sizes" not in request.fixturenames:
        monkeypatch.setattr(_convolution, "MIN_MULTIPLICATIONS", 1)
        monkeypatch.setattr(_norm, "MIN_SIZES", dict.fromkeys(_norm.MIN_SIZES, (1, 1, 2)))
        monkeypatch.setattr(_norm, "_LANES", 1)


@pytest.fixture
def default_sizes():
    """Asking for this keeps the sizes below which layers are left to torch."""
