import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """These models are tiny: on a busy machine, threads that wait for each other make them many times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
