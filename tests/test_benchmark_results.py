"""Storing a run of some benchmarks beside the results of other runs."""

import json

import pytest

from benchmarks import report, stored

MACHINE = {"cpu": "Arm", "instruction_set": "baseline", "threads": 64, "gpu": None, "python": "3.12", "packages": {}}


def row(file, case, **times):
    contenders = {name: {"ms": ms} for name, ms in times.items()}
    return {"file": file, "group": file, "case": case, "device": "cpu", "contenders": contenders}


@pytest.fixture
def first(tmp_path):
    rows = [row("test_dice.py", case, fastcore=1, MONAI=9, other=5) for case in "ab"]
    rows += [row(file, "c", fastcore=1, MONAI=2) for file in ("test_boxes.py", "test_since_deleted.py")]
    figures = [{"file": "test_dice.py", "case": "MB", "contenders": {"fastcore": 3}}]
    return stored.merged(stored.load(tmp_path / "none.json"), "day 1", MACHINE, {"rows": rows, "figures": figures}, ())


def second(first, whole_files):
    measured = {"rows": [row("test_dice.py", "a", fastcore=2, MONAI=8)], "figures": []}
    return stored.merged(first, "day 2", MACHINE | {"cpu": "x86"}, measured, whole_files)


def test_a_row_is_replaced_whole_and_names_its_machine(first):
    results = second(first, ())
    assert [(each["case"], each["run"]) for each in results["rows"]] == [("c", "day 1"), ("a", "day 2"), ("b", "day 1")]
    assert results["figures"] == first["figures"]
    table = report.pages(results)["docs/benchmarks.md"]["table"]
    assert "| a | 2.00 | MONAI 8.00 (4.0\u00d7) | MONAI 8.00 (4.0\u00d7) |  |  | 2 |" in table
    assert "| 2 | day 2 | 64 otherwise idle cores of an x86 " in table


def test_a_file_that_ran_whole_loses_its_old_rows_and_a_run_goes_with_its_last_row(first):
    results = second(first, {"test_dice.py"})
    assert ([each["case"] for each in results["rows"]], results["figures"]) == (["c", "a"], [])
    assert list(second(first, {"test_dice.py", "test_boxes.py"})["runs"]) == ["day 2"]


def test_results_of_another_version_are_refused(tmp_path):
    (path := tmp_path / "old.json").write_text(json.dumps({"version": 1}))
    with pytest.raises(ValueError, match="version 1"):
        stored.load(path)
