"""A direct launch is Triton's own launch, without the search for the compiled kernel."""

import sys

import pytest

from tests.support import run

pytest.importorskip("triton")


@pytest.mark.slow
def test_a_direct_launch_equals_tritons():
    assert run(sys.executable, "-m", "tests.kernels.direct_launch").stdout.endswith("19 launches agree\n")
