import pytest

from fastcore import patch


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    patch.uninstall()
