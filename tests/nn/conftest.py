import pytest

from tests.nn.networks import replacing_small_layers


@pytest.fixture(autouse=True)
def small_inputs_are_fused(request):
    if "default_sizes" in request.fixturenames:
        yield
    else:
        with replacing_small_layers():
            yield


@pytest.fixture
def default_sizes():
    """Asking for this keeps the sizes below which layers are left to torch."""
