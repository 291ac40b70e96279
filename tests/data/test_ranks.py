"""The loaders and the metric on two real processes."""

import json

import pytest

from tests.data.two_ranks import CHECKS
from tests.support import LOOPBACK, run, torchrun


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run(*torchrun(), "-m", "tests.data.two_ranks", folder, env=LOOPBACK)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(outcomes, name):
    for of_rank in outcomes:
        assert of_rank[name] == "passed", of_rank[name]
