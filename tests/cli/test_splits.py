"""The user's own split is the one that is used, or else the run says why it cannot be."""

import json

import pytest

from fastcore.cli.common.errors import UserError
from fastcore.cli.train.cases.listing import read_listing
from fastcore.cli.train.cases.split import choose_split
from tests.cli.runs import metrics_of, train

FOLDS = [{"train": ["c0", "c1", "c2"], "val": ["c3", "c4"]}, {"train": ["c3", "c4.nii.gz"], "val": ["c1"]}]


def pairs(numbers, **folds):
    return [{"image": f"i/c{n}.nii.gz", "label": f"l/c{n}.nii.gz", **folds} for n in numbers]


def split(folder, fields, fold=0, folds=None, given=None):
    """The numbers of the training cases and of the held-out ones."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "dataset.json").write_text(json.dumps({"training": pairs(range(6))} | fields))
    if folds is not None:
        (folder / "splits_final.json").write_text(json.dumps(folds))
    found = choose_split(read_listing(folder), fold, given)
    return ["".join(entry.name[1] for entry in part) for part in (found.training, found.held_out)]


BY_FOLD = {"training": pairs([0, 1], fold=0) + pairs([2], fold="1") + pairs([3], fold=-1)}
LISTS = {"validation_fold0": pairs([4, 5]), "train_fold1": pairs([0, 5]), "validation_fold1": pairs([1, 7])}


@pytest.mark.parametrize(
    ("fields", "fold", "folds", "expected"),
    [
        ({}, 0, None, ["1234", "05"]),
        ({"validation": [], "test": ["t.nii.gz"]}, 3, None, ["01245", "3"]),
        ({"validation": pairs([7, 8])}, 0, None, ["012345", "78"]),
        (BY_FOLD, 0, None, ["23", "01"]),
        (BY_FOLD, 1, None, ["013", "2"]),
        (LISTS, 0, None, ["01237", "45"]),
        (LISTS, 1, None, ["05", "17"]),
        ({"numValidation": 2, "values": [1], "interval": [2]}, 0, None, ["1234", "05"]),
        ({}, 0, FOLDS, ["012", "34"]),
        ({}, 1, FOLDS, ["34", "1"]),
    ],
)
def test_each_kind_of_split(tmp_path, fields, fold, folds, expected):
    assert split(tmp_path, fields, fold, folds) == expected


@pytest.mark.parametrize(
    ("fields", "fold", "folds", "message"),
    [
        ({"validation": pairs([7])}, 1, None, "no folds; drop --fold"),
        ({"validation": pairs([5])}, 0, None, "c5.nii.gz twice"),
        ({"validation": ["c5"]}, 0, None, "validation entry 1 needs"),
        ({"Validation": pairs([7])}, 0, None, "the key 'Validation'"),
        ({"training": [], "validation": pairs([7, 8])}, 0, None, "none to train on"),
        (BY_FOLD | {"validation": pairs([7])}, 0, None, "'validation' list and by a 'fold' per case"),
        (BY_FOLD, 0, FOLDS, "keep one of them, or pass --splits"),
        (BY_FOLD, 2, None, "are -1, 0, 1"),
        ({"training": pairs([0], fold=0) + pairs([1])}, 0, None, "none to c1.nii.gz"),
        ({"training": pairs([0, 1], fold="first")}, 0, None, "expected a whole number"),
        (LISTS, 2, None, "no cases in 'validation_fold2'"),
        (LISTS, 0, FOLDS, "keep one of them"),
        (LISTS | {"train_fold0": pairs([3, 4])}, 0, None, "c4.nii.gz in both"),
        *(({key: pairs([1])}, 0, None, f"the key '{key}'") for key in ("val_fold0", "fold_1", "validationSet")),
        ({}, 2, FOLDS, "has the folds 0 to 1"),
        ({}, 0, [{"train": ["c0", "c9"], "val": ["c1"]}], "match no case, or several: c9"),
        ({}, 0, [{"train": ["c0", "c1"], "val": ["c1"]}], "c1.nii.gz in both"),
        ({}, 0, [{"train": ["c0"]}], "must hold a list of folds"),
        ({}, 0, {"0": FOLDS[0]}, "must hold a list of folds"),
    ],
)
def test_splits_that_cannot_be_honoured(tmp_path, fields, fold, folds, message):
    with pytest.raises(UserError, match=message):
        split(tmp_path, fields, fold, folds)


def test_splits_where_nnunet_keeps_them(tmp_path, monkeypatch):
    raw, beside, elsewhere = (tmp_path / part / "Dataset001" for part in ("nnUNet_raw", "nnUNet_preprocessed", "other"))
    for folder, folds in ((beside, FOLDS), (elsewhere, FOLDS[1:])):
        folder.mkdir(parents=True)
        (folder / "splits_final.json").write_text(json.dumps(folds))
    assert split(raw, {}) == ["012", "34"]
    assert split(raw, {"validation": pairs([7])}, given=elsewhere / "splits_final.json") == ["34", "1"]
    monkeypatch.setenv("nnUNet_preprocessed", str(elsewhere.parent))
    assert split(raw, {}) == ["34", "1"]
    (raw / "splits_final.pkl").write_bytes(b"")
    with pytest.raises(UserError, match="never loaded"):
        split(raw, {})


def test_a_run_reports_its_fold(data, tmp_path):
    (data / "splits_final.json").write_text(json.dumps([None, {"train": ["case_0", "case_1"], "val": ["case_4"]}]))
    assert train(data, tmp_path / "out", "--fold", "1") == 0
    found = metrics_of(tmp_path / "out")["data"]
    assert found["held_out"] == ["case_4.nii.gz"]
    assert found["split"] == "fold 1 of splits_final.json, which leaves 3 case(s) unused"
