"""The loaders and the metric on two real processes."""

import json

import pytest

from tests import forks
from tests.data.two_ranks import CHECKS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    forks.two_ranks("-m", "tests.data.two_ranks", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(outcomes, name):
    for of_rank in outcomes:
        assert of_rank[name] == "passed", of_rank[name]
