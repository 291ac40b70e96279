import pytest

from tests.support import using_threads


@pytest.fixture(autouse=True)
def one_thread():
    """These models are tiny: on a busy machine, threads that wait for each other make them many times slower."""
    with using_threads(1):
        yield
