import pytest
from monai.data import set_track_meta
from monai.utils import set_determinism

from tests.support import decathlon


@pytest.fixture(autouse=True)
def restore_monais_switches():
    yield
    set_track_meta(True)
    set_determinism(None)


@pytest.fixture
def data(tmp_path):
    return decathlon(tmp_path / "données $x^$ 1")
