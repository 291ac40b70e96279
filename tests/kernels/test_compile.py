import json
import sys

import pytest

from tests.support import run

pytest.importorskip("triton")

STREAMING = {"gather_sums", "write_gradient", "update", "count", "square"}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_and_streams_with_wide_loads(architecture):
    report = json.loads(run(sys.executable, "-m", "tests.kernels.compile_report", architecture).stdout)
    assert {row["kernel"] for row in report} == STREAMING | {"finish", "prepare"}
    for row in report:
        # The cosine in `prepare` keeps a table on the stack; anywhere else, a stack means spilled registers.
        assert row["stack"] == 0 or row["kernel"] == "prepare", row
        if row["kernel"] in STREAMING and not row["case"].startswith("strided"):
            assert row["wide_loads"] > 0, row
            assert row["wide_stores"] > 0 or row["kernel"] in ("gather_sums", "count", "square"), row
