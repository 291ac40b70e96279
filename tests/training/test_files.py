import errno
import os
import signal
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastcore.training import read_checkpoint, write_checkpoint
from tests import forks
from tests.training.parts import assert_identical

OLD = {"epoch": 1, "weights": torch.arange(5.0)}


@pytest.fixture
def path(tmp_path):
    write_checkpoint(OLD, tmp_path / "last é.pt")
    return tmp_path / "last é.pt"


def assert_untouched(path):
    assert_identical(torch.load(path), OLD)
    assert list(path.parent.iterdir()) == [path]


def test_a_killed_writer_costs_nothing_and_the_next_one_clears_up(path):
    # The system kills it in the middle of the file, as that passes the limit.
    code = f"""
import resource, signal, torch
from fastcore.training import write_checkpoint
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
write_checkpoint({{"weights": torch.ones(100_000)}}, {str(path)!r})
"""
    assert forks.python("-c", code, check=False).returncode == -signal.SIGXFSZ
    assert_identical(torch.load(path), OLD)
    assert [file.stat().st_size for file in path.parent.glob(".*.partial")] == [100_000]
    write_checkpoint(OLD, path)
    assert_untouched(path)


def test_a_live_writers_file_is_not_cleared_up(path, monkeypatch):
    replace = os.replace

    def overtaken(*paths):
        monkeypatch.undo()
        write_checkpoint({"epoch": 2}, path)
        replace(*paths)

    monkeypatch.setattr(os, "replace", overtaken)
    write_checkpoint(OLD, path)
    assert_untouched(path)


@pytest.mark.parametrize("room", [0, 100, 5000, 400_100])
def test_a_full_disk(path, room):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="earlier one is unchanged") as caught:
            write_checkpoint({"weights": torch.ones(100_000)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert_untouched(path)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt(), RuntimeError("pickle")])
@pytest.mark.parametrize(("module", "name"), [(torch, "save"), (os, "fsync"), (os, "replace")])
def test_a_failure_at_any_stage(path, monkeypatch, module, name, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(module, name, fail)
    with pytest.raises(type(error)):
        write_checkpoint({"epoch": 2}, path)
    assert_untouched(path)


@pytest.mark.parametrize("value", [lambda: 0, threading.Lock(), torch.nn.ReLU(), np.array([object()])])
def test_an_object_is_refused_with_its_place(path, value):
    with pytest.raises(TypeError, match=r"checkpoint\['config'\]\[1\].* is a "):
        write_checkpoint({"config": [0, value]}, path)
    assert_untouched(path)


def test_the_file_is_synced_before_it_is_renamed_and_the_folder_after(path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda fd: seen.append((stat.S_ISDIR(os.fstat(fd).st_mode), torch.load(path))))
    write_checkpoint({"epoch": 2}, path)
    assert [(is_folder, held["epoch"]) for is_folder, held in seen] == [(False, 1), (True, 2)]


def test_permissions_and_links_are_those_of_an_ordinary_write(path):
    (ordinary := path.with_name("ordinary")).touch()
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    write_checkpoint({"epoch": 2}, link)
    assert (link.is_symlink(), torch.load(path), stat.S_IMODE(path.stat().st_mode)) == (True, {"epoch": 2}, 0o640)


def test_a_pipe_or_a_protected_file_is_not_replaced(path, monkeypatch):
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(PermissionError, match="not an ordinary file"):
        write_checkpoint(OLD, pipe)
    pipe.unlink()
    monkeypatch.setattr(os, "access", lambda *_: False)  # the superuser may write to anything
    with pytest.raises(PermissionError, match="write-protected"):
        write_checkpoint({"epoch": 2}, path)
    assert_untouched(path)


def test_the_longest_name_in_a_new_folder(tmp_path):
    write_checkpoint(OLD, path := tmp_path / "a" / "[b]" / ("n" * 255))
    assert_untouched(path)


ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


@given(st.recursive(ATOMS, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner)))
def test_plain_values_come_back(path, value):
    write_checkpoint({"value": value}, path)
    assert read_checkpoint(path) == {"value": value}


def test_values_that_torch_load_would_refuse_are_converted(path):
    array = np.arange(6, dtype=">i4").reshape(2, 3)[:, ::-1]
    given = [np.float64(0.1), np.str_("a"), Path("b"), range(2), signal.SIGINT, array, torch.__version__, b""]
    write_checkpoint({"values": given}, path)
    expected = [0.1, "a", "b", [0, 1], 2, torch.tensor(array.tolist()).int(), str(torch.__version__), b""]
    assert_identical(torch.load(path)["values"], expected)


@pytest.mark.parametrize("kept", [0, 1, 4, 100, -30, -1])
def test_a_truncated_file_is_named(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"last é\.pt is damaged"):
        read_checkpoint(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_flipped_byte_changes_what_is_read(path):
    whole, refusals = path.read_bytes(), {}
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 0xFF]) + whole[index + 1 :])
        try:
            contents = read_checkpoint(path)
        except ValueError as error:
            refusals[index] = str(error)
        else:
            assert_identical(contents, OLD)  # it was padding, or a date
    assert whole.index(OLD["weights"].numpy().tobytes()) in refusals
    assert all(str(path) in message for message in refusals.values())


def test_checksums_are_always_written_but_not_required(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(OLD, theirs := path.with_name("theirs.pt"))
        write_checkpoint(OLD, path)
        assert not torch.serialization.get_crc32_options()
    finally:
        torch.serialization.set_crc32_options(True)
    assert_identical(read_checkpoint(theirs), OLD)
    path.write_bytes(path.read_bytes().replace(OLD["weights"].numpy().tobytes(), bytes(20)))
    with pytest.raises(ValueError, match="damaged"):
        read_checkpoint(path)


def test_torchs_old_format(path):
    torch.save(OLD, path, _use_new_zipfile_serialization=False)
    assert_identical(read_checkpoint(path), OLD)


def test_others_numpy_values_are_read_as_numbers(path):
    state, grid = np.random.RandomState(0).get_state(), np.asfortranarray(np.arange(6, dtype=">f8").reshape(2, 3))
    torch.save({"best": np.float32(0.5), "random": state, "grid": grid}, path)
    allowed = set(torch.serialization.get_safe_globals())
    contents = read_checkpoint(path)
    assert_identical([contents["best"], contents["grid"].tolist()], [0.5, grid.tolist()])
    assert contents["random"][1].tolist() == state[1].tolist()
    assert set(torch.serialization.get_safe_globals()) == allowed


class Maker:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.makedirs, (self.folder,)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [np.float64(1), x], lambda x: np.array([x])])
def test_nothing_in_a_file_is_run(path, wrap):
    torch.save({"value": wrap(Maker(path.with_name("made")))}, path)
    with pytest.raises(ValueError, match=r"last é\.pt"):
        read_checkpoint(path)
    assert not path.with_name("made").exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"fastcore_version": 2}, "has format version 2.*upgrade"),
        ([1], "holds a list"),
        (torch.nn.ReLU(), "holds a torch.nn.*ReLU.*If you trust"),
    ],
)
def test_other_files_are_refused(path, contents, message):
    torch.save(contents, path)
    with pytest.raises(ValueError, match=rf"last é\.pt {message}"):
        read_checkpoint(path)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
        read_checkpoint(tmp_path / "absent.pt")
