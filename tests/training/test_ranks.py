from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fastcore import _distributed
from fastcore.data import DataLoaderX
from fastcore.training import (
    TrainerDataLoadingMixin,
    _ranks,
    all_gather_values,
    create_checkpoint,
    is_parallel,
    load_checkpoint,
    save_checkpoint,
    torch_distributed_zero_first,
    write_checkpoint,
)
from tests.training import ranks
from tests.training.job import train
from tests.training.parts import assert_identical, network


def check_only_rank_0_writes(rank, folder):
    model = DistributedDataParallel(network())
    assert is_parallel(model)
    save_checkpoint(0, "net", model, None, folder / str(rank), "a.pt", is_best=True)
    write_checkpoint({}, folder / str(rank) / "b.pt")
    dist.barrier()
    assert sorted(str(file.relative_to(folder)) for file in folder.glob("*/*")) == [
        "0/a.pt",
        "0/b.pt",
        "0/model_best.pth",
    ]
    assert_identical(torch.load(folder / "0/a.pt")["state_dict"], model.module.state_dict())


def check_rank_0_may_save_alone(rank, folder):
    if rank == 0:
        save_checkpoint(5, "net", network(), None, folder, "a.pt")
        write_checkpoint(create_checkpoint(network(), None, 6), folder / "b.pt")
    dist.barrier()
    assert [load_checkpoint(folder / name, network()) for name in ("a.pt", "b.pt")] == [5, 6]


def check_a_model_that_gathers_its_weights(rank, folder):
    model = torch.nn.Module()
    model.register_buffer("total", torch.tensor(rank + 1.0))
    model.register_state_dict_pre_hook(lambda *_: dist.all_reduce(model.total))
    save_checkpoint(0, "net", model, None, folder, "a.pt")
    dist.barrier()
    assert torch.load(folder / "a.pt")["state_dict"] == {"total": 3}


def check_each_rank_resumes_its_own_batches(rank, folder):
    torch.manual_seed(rank)
    loader, model = DataLoaderX(range(20 + 900 * rank), shuffle=True), network()
    next(batches := iter(loader))
    checkpoint = create_checkpoint(model, None, 0, loader=loader)
    expected = [*batches, torch.rand(1)]
    load_checkpoint(checkpoint, model, loader=loader)
    assert_identical([*loader, torch.rand(1)], expected)
    with pytest.raises(ValueError, match="world size of 1, but this job's is 2"):
        load_checkpoint(checkpoint | {"loader": checkpoint["loader"][:1]}, model, loader=loader)


def check_a_stopped_job_ends_as_one_that_was_never_stopped(rank, folder):
    train(folder, seed=rank, stop_after=6)
    assert_identical(train(folder, seed=9), train(folder / "whole", seed=rank))


def check_a_failed_write_raises_everywhere(rank, folder):
    folder.touch()
    with pytest.raises([OSError, RuntimeError][rank], match="checkpoint was not written"):
        save_checkpoint(0, "net", network(), None, folder, "a.pt", loader=DataLoaderX([1]))


def check_a_loader_that_cannot_be_saved_raises_everywhere(rank, folder):
    with pytest.raises([RuntimeError, TypeError][rank], match="cannot save its position"):
        save_checkpoint(0, "net", network(), None, folder, "a.pt", loader=[DataLoaderX([1]), [1]][rank])
    assert not folder.exists()


def check_values_of_any_size_are_gathered(rank, folder):
    values = [None, {"scores": torch.arange(900.0).view(300, 3), "name": "b", "shape": (1, 2)}]
    assert_identical(all_gather_values(values[rank]), values)


def check_rank_0_goes_first(rank, folder):
    with torch_distributed_zero_first(rank):
        assert folder.exists() == (rank == 1)
        for index in range(200):
            (folder / str(index)).mkdir(parents=True, exist_ok=True)
        assert len(list(folder.iterdir())) == 200


def check_a_group_that_chose_its_own_backend(rank, folder):
    if torch.accelerator.current_accelerator() is not None:  # it would choose NCCL, which needs a GPU per rank
        return
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(store=dist.FileStore(f"{folder}.second", 2), rank=rank, world_size=2)
    check_rank_0_goes_first(rank, folder)
    check_each_rank_resumes_its_own_batches(rank, folder)


def check_the_others_raise_if_rank_0_does(rank, folder):
    for error in (KeyError("no data"), SystemExit("no data")):
        with pytest.raises([type(error), RuntimeError][rank], match="no data"), torch_distributed_zero_first(rank):
            raise error


def check_loaders_that_fail_on_one_rank_raise_everywhere(rank, folder):
    trainer = TrainerDataLoadingMixin()
    vars(trainer).update(use_ddp=True, use_ddp2=False, proc_rank=1, val_check_interval=1.0)
    with pytest.raises([RuntimeError, ZeroDivisionError][rank], match="by zero"):
        trainer.get_dataloaders(SimpleNamespace(train_dataloader=lambda: [1 / (1 - rank)]))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return ranks.launch("tests.training.test_ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.slow
@pytest.mark.parametrize("check", ranks.checks(globals()))
def test_on_two_ranks(results, check):
    assert results[check] == [None, None], "\n".join(filter(None, results[check]))


@pytest.mark.parametrize("rank", [-1, 0, 1])
def test_without_a_process_group_the_block_just_runs(rank):
    with pytest.raises(KeyError), torch_distributed_zero_first(rank):
        raise KeyError


@pytest.mark.parametrize("backend", ["nccl", "undefined"])
def test_under_nccl_a_rank_waits_on_its_own_gpu_before_the_script_has_chosen_one(monkeypatch, backend):
    monkeypatch.setattr(_ranks, "get_world_size", lambda: 2)
    monkeypatch.setattr(_ranks, "all_gather_values", gather := mock.Mock(return_value=[None, None]))
    monkeypatch.setattr(dist, "get_backend", lambda: backend)
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with torch_distributed_zero_first(1):
        gather.assert_called_once_with(None, 1)


@pytest.mark.parametrize(
    ("backend", "accelerator", "expected"),
    [
        ("undefined", "cuda", "cuda:1"),  # a bare init_process_group()
        ("undefined", "cpu", "cpu"),
        ("nccl", "cuda", "cuda:1"),
        ("gloo", "cuda", "cpu"),
        ("cuda:nccl,cpu:gloo", "cuda", "cpu"),
        ("cuda:gloo", "cuda", "cuda:1"),
    ],
)
def test_values_travel_on_a_device_that_the_group_has_a_backend_for(monkeypatch, backend, accelerator, expected):
    monkeypatch.setattr(torch._C, "_get_accelerator", lambda: torch.device(accelerator))
    monkeypatch.setattr(dist, "get_backend_config", lambda: str(dist.BackendConfig(backend)))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(_distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(_distributed, "_all_gather", lambda tensor: [tensor, tensor])
    devices = set()
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: devices.add(str(device)) or tensor)
    assert all_gather_values("text") == ["text", "text"]
    assert devices == {expected}


def enter_zero_first(_):
    with torch_distributed_zero_first(1):
        pass


def get_dataloaders(_):
    trainer = TrainerDataLoadingMixin()
    vars(trainer).update(use_ddp=True, use_ddp2=False, proc_rank=1, val_check_interval=1.0)
    trainer.get_dataloaders(SimpleNamespace(train_dataloader=lambda: [1]))


@pytest.mark.parametrize(
    "call",
    [
        lambda _: create_checkpoint(network(), None, 0, loader=DataLoaderX([1])),
        lambda folder: save_checkpoint(0, "net", network(), None, folder, "a.pt", loader=DataLoaderX([1])),
        enter_zero_first,
        get_dataloaders,
    ],
    ids=["create_checkpoint", "save_checkpoint", "zero_first", "get_dataloaders"],
)
def test_after_a_bare_init_process_group_on_a_gpu_machine_every_collective_uses_the_gpu(monkeypatch, tmp_path, call):
    """There the group's backend is called "undefined", and it has NCCL alone, which refuses CPU tensors."""
    real_to, devices = torch.Tensor.to, []

    def to(tensor, device, **options):
        if torch.device(device).type == "cpu":
            return real_to(tensor, device, **options)
        devices.append(str(device))
        return tensor

    def all_gather(parts, tensor):
        collectives.append(tensor)
        for part in parts:
            part.copy_(tensor)

    collectives = []
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    group = {"is_initialized": True, "get_rank": 0, "get_world_size": 2}
    for name, value in (group | {"get_backend": "undefined", "get_backend_config": "cuda:nccl"}).items():
        monkeypatch.setattr(dist, name, lambda *_, value=value: value)
    monkeypatch.setattr(dist, "all_gather", all_gather)
    call(tmp_path)
    assert devices == ["cuda:1"] * len(collectives) != []
