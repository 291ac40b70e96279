import logging
import re

import pytest
import torch
from monai.utils import set_determinism

from fastcore.training import load_checkpoint
from tests.support import ROOT

STOCK = {
    "fastcore.data": "monai.data",
    "fastcore.losses": "monai.losses",
    "fastcore.metrics": "monai.metrics",
    "fastcore.optim": "torch.optim",
}


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    """The scripts write where they run, log to the root logger, and set MONAI's global seed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "root", logging.RootLogger(logging.WARNING))
    yield
    set_determinism(None)


def script(name, imports=None):
    path = ROOT / "examples" / name
    source, namespace = path.read_text(encoding="utf-8"), {"__name__": "example", "__file__": str(path)}
    for ours, theirs in (imports or {}).items():
        source = source.replace(f"from {ours}", f"from {theirs}")
    assert not imports or "from fastcore." not in source
    exec(compile(source, path, "exec"), namespace)
    return namespace


def test_the_segmentation_script_gives_the_numbers_of_its_stock_twin():
    ours, stock = script("segmentation.py")["main"](), script("segmentation.py", STOCK)["main"]()
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(stock))
    assert ours[-1][1] > 0.9


def test_the_detection_script_learns_and_keeps_its_best_weights(tmp_path):
    example = script("detection.py")
    best = example["main"]()
    assert best > 0.7
    [folder] = tmp_path.glob("runs/rectangles/grid/detection_*")
    assert f"held-out IoU {best:.3f}" in next(folder.glob("*_train.log")).read_text()
    epochs = [load_checkpoint(folder / name, example["Detector"]()) for name in ("last.pt", "model_best.pth")]
    assert epochs == [example["EPOCHS"], 0]


def test_the_manuals_examples_run():
    page = (ROOT / "docs" / "toolkit.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
