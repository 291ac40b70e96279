import signal

import pytest

from fastcore.training import read_checkpoint
from tests import forks
from tests.training.job import train
from tests.training.parts import assert_identical


@pytest.mark.slow
def test_a_run_killed_mid_epoch_ends_as_one_that_was_never_stopped(tmp_path):
    code = f"from tests.training.job import train; train({str(tmp_path)!r}, 1, stop_after=6, kill=True)"
    assert forks.python("-c", code, check=False).returncode == -signal.SIGKILL
    assert read_checkpoint(tmp_path / "last.pt")["scheduler"]["last_epoch"] == 6
    assert_identical(train(tmp_path, seed=2), train(tmp_path / "whole", seed=1))


@pytest.mark.parametrize("stops", [[1], [4], [11], [12], [2, 3, 4, 5]])
def test_wherever_and_however_often_it_stops(tmp_path, stops):
    for seed, stop in enumerate(stops, 1):
        assert train(tmp_path, seed, stop_after=stop) is None
    assert_identical(train(tmp_path, seed=9), train(tmp_path / "whole", seed=1))
