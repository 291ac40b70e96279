"""Under `fastcore run`, a training step with a GPU cache waits and uploads no more than its script asks."""

import json
import sys

import pytest

from tests.support import run

SCRIPT = "tests/gpu/stock_script.py"
TABLE_BYTES = 8192  # a step's tables of addresses and options. One of the script's patches is twice as large.


def test_a_step_has_no_sync_and_no_bulk_upload_but_the_scripts_own(gpu, counters):
    done = run(sys.executable, "-m", "fastcore", "run", SCRIPT, env={"FASTCORE_BACKEND": "cuda"})
    ours, stock = (json.loads(each.stdout.splitlines()[-1]) for each in (done, run(sys.executable, SCRIPT)))
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-4)
    assert all(name in done.stderr for name in ("CacheDataset", "DataLoader(", "UNet", "DiceCELoss", "AdamW"))
    (left,) = [line for line in done.stderr.splitlines() if "stock code ran" in line]
    assert left.endswith(" calls: 6 convolutions left to torch: convolutions are replaced only on the CPU")
    steps = ours["steps"]
    # Whole epochs are counted, since a thread works ahead. The first checks each kernel and indexes the labels.
    for epoch, stock_epoch in zip(ours["epochs"][1:], stock["epochs"][1:], strict=True):
        assert (epoch["syncs"], epoch["downloads"], epoch["downloaded_bytes"]) == (steps, steps, 4 * steps)
        assert epoch["uploaded_bytes"] <= steps * TABLE_BYTES
        assert stock_epoch["syncs"] > steps
