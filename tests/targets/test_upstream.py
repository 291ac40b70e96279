"""Where a library's code is not the code that fastcore was compared with, the library's runs."""

import json
import os
import shutil
import sys
from pathlib import Path

import monai
import pytest

from fastcore._targets import upstream
from tests.support import ROOT, run
from tools.upstream import declared_roots

LATER_MONAI = {
    "losses/dice.py": ("= 2 * tp + self", "= 3 * tp + self"),
    "transforms/compose.py": ("__call__(self, input_,", "__call__(self, input_, *, extra=0,"),
    "data/dataset.py": ("_fill_cache", "_load_all"),
    "data/box_utils.py": ("import inspect\n", "import inspect  # a comment\n\ndef added(): pass\n"),
    "_version.py": (monai.__version__, "9.0.0"),
}
PROGRAM = """
import json, monai, torch
from monai import transforms as T
torch.manual_seed(0)
scores, mask, box = torch.rand(1, 1, 64, 64), torch.ones(1, 1, 64, 64), torch.tensor([[0.0, 0, 2, 2]])
results = [
    monai.losses.DiceLoss()(scores, mask),
    T.Compose([T.Flip(0)])(scores[0], extra=1)[0, 0, 0],
    monai.data.CacheDataset([scores[0]], T.Compose([T.RandFlip(1.0, 0)]), progress=False)[0][0, 0, 0],
    monai.metrics.DiceMetric()((scores > 0.5).float(), mask),
    monai.data.box_utils.box_iou(box, box + 1),
]
print(json.dumps([float(result) for result in results]))
"""


def test_in_a_later_release_only_the_changed_code_runs_stock(tmp_path):
    copy = shutil.copytree(Path(monai.__file__).parent, tmp_path / "monai")
    for name, (old, new) in LATER_MONAI.items():
        source = (copy / name).read_text()
        assert old in source
        (copy / name).write_text(source.replace(old, new))
    (script := tmp_path / "script.py").write_text(PROGRAM)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    launchers = [], ["-m", "fastcore", "run", "--json", report := tmp_path / "report.json"]
    stock, patched = (run(sys.executable, *launcher, script, env=env) for launcher in launchers)
    assert json.loads(patched.stdout) == pytest.approx(json.loads(stock.stdout), rel=1e-6)
    calls = {row["name"]: row["calls"] for row in json.loads(report.read_text())["rows"]}
    assert [calls[name] for name in ("DiceLoss", "Compose", "DiceMetric", "box_iou")] == [0, 0, 1, 1]
    assert "in monai 9.0.0 is not code that fastcore was compared with" in patched.stderr


@pytest.mark.parametrize(("version", "is_known"), [("1.6.2", True), ("1.7.dev3", True), ("1.4.0", False)])
def test_unchanged_code_is_known_in_any_later_release(monkeypatch, version, is_known):
    record = upstream.installed("monai")._recorded
    monkeypatch.setattr(upstream, "recorded", lambda name: {"1.6.2": record | {upstream.FILES: "other files"}})
    monkeypatch.setattr(monai, "__version__", version)
    library = upstream.Library("monai")
    assert library.was_compared("monai.data.box_utils:box_iou") == is_known
    assert not library.was_compared("monai.data.box_utils:box_centers")


def test_a_version_that_cannot_be_read_runs_stock(monkeypatch):
    monkeypatch.setattr(upstream, "installed", upstream.Library)
    monkeypatch.setattr(upstream, "DECLARED", [])
    monkeypatch.setattr(monai, "__version__", "my fork")
    assert "my fork" in upstream.Upstream("monai.data.box_utils:box_iou").reason


@pytest.mark.parametrize("library", ["monai", "torch"])
def test_every_declared_root_is_recorded_for_every_release(library):
    roots = declared_roots()[library]
    for release, column in upstream.recorded(library).items():
        assert [root for root in roots if not column.get(root)] == [], release


def test_the_manual_lists_the_recorded_releases():
    manual = (ROOT / "docs/upstream.md").read_text().lower()
    for table in upstream.COMPARED.iterdir():
        assert f"| {table.stem} | {', '.join(upstream.recorded(table.stem))} |" in manual
