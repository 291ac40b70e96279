import logging
import os
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from fastcore.training import (
    clean_str,
    create_logger,
    initialize_weights,
    is_parallel,
    select_device,
    time_synchronized,
)
from tests.support import python


def test_importing_it_does_not_load_monai():
    assert python("import sys, fastcore.training; print('monai' in sys.modules)").stdout.strip() == "False"


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Gives the test a root logger of its own, and a clock that stands still."""
    monkeypatch.setattr(logging, "root", root := logging.RootLogger(logging.WARNING))
    strftime = time.strftime
    monkeypatch.setattr(time, "strftime", lambda form, *_: strftime(form, (2024, 3, 9, 8, 7, 6, 0, 1, 0)))
    yield lambda dataset="bdd:100k", model="net": SimpleNamespace(
        LOG_DIR=tmp_path / "logs", DATASET={"DATASET": dataset}, MODEL=SimpleNamespace(NAME=model)
    )
    for handler in root.handlers:
        handler.close()


def test_the_folder_keeps_the_whole_stem(configure, tmp_path):
    logger, output, tensorboard = create_logger(configure(), "configs/lr0.01.yaml")
    assert output == tensorboard == str(tmp_path / "logs/bdd_100k/net/lr0.01_2024-03-09-08-07")
    logger.info("Dice é %d%%", 90)
    assert Path(output, "lr0.01_2024-03-09-08-07_train.log").read_text("utf-8").endswith(" Dice é 90%\n")


@pytest.mark.parametrize("own_console", [False, True])
def test_a_second_call_opens_its_file_and_doubles_no_line(configure, capsys, own_console):
    if own_console:
        logging.basicConfig(format="%(message)s")
    for phase in ("train", "val"):
        logger, output, _ = create_logger(configure(), "a.yaml", phase, rank=0)
        logger.info(phase)
    assert capsys.readouterr().err == "train\nval\n"
    assert [file.read_text().split()[2:] for file in sorted(Path(output).iterdir())] == [["train"], ["val"]]


@pytest.mark.parametrize("name", ["..", "../..", "/etc", "a/b", "..\\b", "100%s", "%Y", "a\0b", "é x", 2017])
def test_names_stay_inside_the_folder(configure, tmp_path, name):
    logger, output, _ = create_logger(configure(name, name), "%d.yaml", phase=f"../{name}")
    logger.info("line")
    [file] = tmp_path.rglob("*.log")
    assert (file.parent, file.parents[3]) == (Path(output).resolve(), tmp_path / "logs")
    assert file.name.startswith("%d_2024")
    assert file.read_text().endswith(" line\n")


def test_other_ranks_write_nothing_and_bad_keys_are_named(configure, tmp_path):
    assert create_logger(configure(), "a.yaml", rank=1) == (None, None, None)
    with pytest.raises(ValueError, match=r"cfg\.MODEL\.NAME must be a name; got None"):
        create_logger(configure(model=None), "a.yaml")
    with pytest.raises(KeyError, match=r"cfg\.DATASET\.DATASET is missing"):
        create_logger({"LOG_DIR": tmp_path}, "a.yaml")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def cuda(monkeypatch):
    """Three GPUs."""
    fake = SimpleNamespace(count=3, current=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: fake.count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: fake.count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: fake.current)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: setattr(fake, "current", gpu))
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda i: SimpleNamespace(name=f"G{i}", total_memory=2**30)
    )
    yield fake
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5,6"


@pytest.mark.parametrize(
    ("device", "gpus"),
    [("", [0, 1, 2]), ("cuda", [0, 1, 2]), ("0", [0]), (2, [2]), ("2, 1", [2, 1]), (torch.device("cuda:1"), [1])],
)
def test_select_device_logs_each_gpu(cuda, device, gpus):
    assert select_device(logger := mock.Mock(), device, batch_size=6) == torch.device("cuda", gpus[0])
    expected = [mock.call(f"Using torch {torch.__version__} on cuda:{gpu} (G{gpu}, 1024 MiB)") for gpu in gpus]
    assert (logger.info.mock_calls, cuda.current) == (expected, gpus[0])


@pytest.mark.parametrize(("device", "count"), [("", 0), ("CPU", 3)])
def test_select_device_without_a_logger(cuda, caplog, device, count):
    cuda.count = count
    caplog.set_level(logging.INFO)
    assert select_device(device=device, batch_size=7) == torch.device("cpu")
    assert torch.__version__ in caplog.text


@pytest.mark.parametrize(
    ("device", "count", "message"),
    [
        ("cuda", 0, "sees 0 GPUs"),
        ("0", 0, "sees 0 GPUs"),
        ("1,3", 3, "sees 3 GPUs"),
        ("1,2", 3, "7, which does not divide among 2"),
        ("1,1", 3, "twice"),
        ("gpu", 3, "expected '', 'cpu'"),
        ("-1", 3, "expected '', 'cpu'"),
    ],
)
def test_a_failed_selection_changes_nothing(cuda, device, count, message):
    cuda.count = count
    with pytest.raises(ValueError, match=message):
        select_device(None, device, 7)
    assert cuda.current == 0


@pytest.mark.parametrize(("busy", "expected"), [(True, 6.0), (False, 5.0)])
def test_the_time_is_read_after_the_gpu_has_finished(monkeypatch, busy, expected):
    clock = [5.0]
    monkeypatch.setattr(time, "time", lambda: clock[-1])
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: busy)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: clock.append(6.0))
    assert time_synchronized() == expected


@pytest.mark.parametrize("inplace", [True, False])
def test_initialize_weights(inplace):
    norms = [nn.BatchNorm1d(2), nn.BatchNorm2d(2), nn.BatchNorm3d(2), nn.SyncBatchNorm(2), nn.LazyBatchNorm2d()]
    activations = [nn.Hardswish(), nn.LeakyReLU(), nn.ReLU(), nn.ReLU6()]
    conv, other = nn.Conv2d(2, 2, 1), nn.InstanceNorm2d(2)
    weight = conv.weight.clone()
    initialize_weights(nn.Sequential(conv, other, nn.Sequential(*norms, *activations)), inplace)
    assert {(norm.eps, norm.momentum) for norm in norms} == {(1e-3, 0.03)}
    assert {activation.inplace for activation in activations} == {inplace}
    assert (torch.equal(conv.weight, weight), other.eps) == (True, 1e-5)


def test_is_parallel_sees_subclasses():
    class Mine(nn.DataParallel):
        pass

    model = nn.Linear(1, 1)
    wrapped = [model, nn.DataParallel(model), Mine(model), torch.compile(Mine(model), backend="eager")]
    assert list(map(is_parallel, wrapped)) == [False, True, True, True]


def test_clean_str():
    assert clean_str("|@#!¡·$€%&()=?¿^*;:,¨´><+") == "_" * 25  # noqa: RUF001
    assert clean_str("rtsp://é-1.a\\b [c]") == "rtsp_//é-1.a\\b [c]"
