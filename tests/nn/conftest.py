import pytest

from fastcore.nn import _norm


@pytest.fixture(autouse=True)
def small_inputs_are_fused(request, monkeypatch):
    """They are otherwise left to torch, which is faster on them."""
    if "default_sizes" not in request.fixturenames:
        monkeypatch.setattr(_norm, "MIN_ELEMENTS", {"cpu": 1, "cuda": 1})
        monkeypatch.setattr(_norm, "MIN_VOXELS", 2)


@pytest.fixture
def default_sizes():
    """Asking for this keeps the sizes below which norms are left to torch."""
