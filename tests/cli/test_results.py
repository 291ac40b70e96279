"""A result is whole or absent, one command at a time writes to a folder, and none changes the caller's settings."""

import contextlib
import os
import random
import sys

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.data import get_track_meta
from monai.utils import get_seed

from fastcore.cli import main, scans
from fastcore.cli.common.errors import UserError
from fastcore.cli.common.results import claimed_folder
from fastcore.cli.scans.formats import format_of
from tests.cli.runs import train
from tests.support import decathlon

ENDINGS = [".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".png", ".bmp", ".tif"]


@contextlib.contextmanager
def room_for(size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def label_and_header(folder, ending):
    values = np.random.default_rng(0).integers(0, 9, (40, 40, 1), np.uint8)
    sitk.WriteImage(sitk.GetImageFromArray(values[..., 0]), str(folder / f"image{ending}"))
    (folder / "out").mkdir()
    return values, scans.read_header(folder / f"image{ending}"), folder / f"out/a{ending}"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_full_disk_leaves_the_earlier_label_map(tmp_path, ending):
    values, header, path = label_and_header(tmp_path, ending)
    scans.write_label(path, values, header)
    before = contents(path.parent)
    size = max(map(len, before.values()))
    for room in (0, size // 2, size - 20, size - 1):
        with pytest.raises(UserError, match="cannot write"), room_for(room):
            scans.write_label(path, values, header)
        assert contents(path.parent) == before


@pytest.mark.parametrize("ending", [".nrrd", ".mha", ".bmp"])
def test_a_disk_that_was_full_for_a_moment(tmp_path, monkeypatch, ending):
    values, header, path = label_and_header(tmp_path, ending)
    module = format_of(path).module
    write = module.write
    monkeypatch.setattr(module, "write", lambda draft, *rest: write(draft, *rest) or os.truncate(draft, 500))
    with pytest.raises(UserError, match="does not read back"):
        scans.write_label(path, values, header)
    assert contents(path.parent) == {}


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    """The arguments of each command, up to --out."""
    folder = tmp_path_factory.mktemp("results")
    data = decathlon(folder / "data", shape=(16, 18), cases=2)
    assert train(data, folder / "run") == 0
    return {
        "train": ["train", str(data), "--device", "cpu", "--epochs", "1"],
        "predict": ["predict", str(folder / "run"), str(data / "imagesTr"), "--device", "cpu"],
        "evaluate": ["evaluate", str(data / "labelsTr"), str(data / "labelsTr")],
    }


@pytest.mark.parametrize("command", ["train", "predict", "evaluate"])
def test_two_commands_do_not_share_a_folder(commands, tmp_path, capsys, command):
    with claimed_folder(tmp_path):
        for _ in range(2):  # a refused one leaves the lock in place
            assert main([*commands[command], "--out", str(tmp_path), "--overwrite"]) == 1
            assert "another run is writing" in capsys.readouterr().err
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("command", ["train", "predict", "evaluate"])
def test_a_command_leaves_global_state_alone(commands, tmp_path, monkeypatch, command):
    def state():
        generators = random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()
        cudnn = torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark
        return get_track_meta(), get_seed(), generators, cudnn, sys.stdout.errors

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = state()
    assert main([*commands[command], "--out", str(tmp_path)]) == 0
    assert state() == before


@pytest.mark.parametrize(
    ("command", "flags", "room", "whole"),
    [
        ("train", [], 9000, []),
        ("train", ["--cache", "disk"], 500, []),
        ("train", ["--cache", "disk", "--stock"], 500, []),
        ("predict", [], 50, []),
        ("evaluate", [], 50, []),
        ("evaluate", [], 9000, ["cases.csv"]),
    ],
)
def test_a_full_disk_fails_each_command(commands, tmp_path, capsys, command, flags, room, whole):
    with room_for(room):
        status = main([*commands[command], "--out", str(tmp_path), *flags])
    assert (status, "cannot write" in capsys.readouterr().err) == (1, True)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == whole
