import pytest

from tests.support import decathlon


@pytest.fixture
def data(tmp_path):
    return decathlon(tmp_path / "données $x^$ 1")
