"""commands_0.2.zip has what version 0.2 stored of one job, with its data.

`run` was stopped after step 22 of 30, and `finished` is from resuming it. `predictions` are of `run`'s best weights.
"""

import json
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest

from fastcore.cli import main
from tests.cli.runs import edit, metrics_of, train
from tests.support import save


@pytest.fixture
def stored(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("commands_0.2.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def flat(value, path=()):
    if not isinstance(value, (dict, list)):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {where: leaf for key, item in items for where, leaf in flat(item, (*path, key)).items()}


def test_the_run_predicts_as_it_did(stored):
    assert main(["predict", str(stored / "run"), str(stored / "data/imagesTr"), "--out", str(stored / "out")]) == 0
    for path in (stored / f"predictions/case_{number}.nii.gz" for number in range(6)):
        found, expected = nibabel.load(stored / "out" / path.name), nibabel.load(path)
        np.testing.assert_array_equal(np.asarray(found.dataobj), np.asarray(expected.dataobj), strict=True)
        np.testing.assert_array_equal(found.affine, expected.affine)


def test_the_run_resumes_as_it_did(stored, capsys):
    assert train(stored / "data", stored / "run", "--resume", epochs=6) == 0
    assert "changed" not in capsys.readouterr().err
    found, expected = metrics_of(stored / "run"), metrics_of(stored / "finished")
    assert found["epoch_losses"] == pytest.approx(expected["epoch_losses"], rel=1e-3)
    assert found["validations"][:2] == expected["validations"][:2]
    assert found["mean_dice"] == pytest.approx(expected["mean_dice"], abs=0.01)
    assert (found["data"], found["config"] | expected["config"]) == (expected["data"], found["config"])
    assert flat(found).keys() >= flat(expected).keys()


def test_the_same_flags_give_the_same_run(stored):
    flags = ("--patch-size", "8", "--val-every", "2", "--spacing", "0.9", "--activation", "softmax")
    assert train(stored / "data", stored / "out", *flags, epochs=6) == 0
    found, expected = (metrics_of(stored / name)["epoch_losses"] for name in ("out", "finished"))
    assert found[:2] == pytest.approx(expected[:2], rel=1e-3)


def test_the_run_keeps_its_split_although_the_data_declares_one_today(stored):
    edit(stored / "data", lambda listing: listing.update(validation_fold0=listing["training"][1:2]))
    assert train(stored / "data", stored / "run", "--resume", epochs=6) == 0
    assert metrics_of(stored / "run")["data"] == metrics_of(stored / "finished")["data"]


def test_the_run_is_not_resumed_on_other_voxels(stored, capsys):
    before = (stored / "run/checkpoint.pt").read_bytes()
    save(path := stored / "data/imagesTr/case_2.nii.gz", nibabel.load(path).get_fdata(dtype=np.float32) + 1)
    assert train(stored / "data", stored / "run", "--resume", epochs=6) == 1
    assert "the case case_2.nii.gz has changed, or was misread by the version" in capsys.readouterr().err
    assert (stored / "run/checkpoint.pt").read_bytes() == before


def test_the_evaluation_is_what_evaluate_writes_today(stored, capsys):
    out = stored / "evaluation"
    expected, table = json.loads((out / "metrics.json").read_text()), (out / "cases.csv").read_bytes()
    command = ["evaluate", str(stored / "predictions"), str(stored / "data/labelsTr"), "--out", str(out)]
    assert (main(command), "already holds" in capsys.readouterr().err) == (1, True)
    assert main([*command, "--overwrite"]) == 0
    found = flat(metrics_of(out))
    assert {where: found[where] for where in flat(expected)} == pytest.approx(flat(expected))
    rows = ([row.split(b",")[:3] for row in text.splitlines()] for text in (table, (out / "cases.csv").read_bytes()))
    assert next(rows) == next(rows)
    assert (out / "cases.csv").read_bytes().splitlines()[0] == table.splitlines()[0]
