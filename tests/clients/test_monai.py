import pytest
import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from monai.handlers import CheckpointLoader, CheckpointSaver, LrScheduleHandler

from tests.clients import parts


def fit(ours=True, seed=0, kind="ThreadDataLoader", handler=None):
    model, loader, losses = parts.network(seed), parts.loader(ours, seed, kind), []
    optimizer, scheduler = parts.optimizer_and_schedule(ours, model)
    trainer = SupervisedTrainer("cpu", 3, loader, model, optimizer, parts.loss(ours), decollate=False)
    LrScheduleHandler(scheduler, epoch_level=False).attach(trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(trainer.state.output["loss"].item()))
    if handler:
        state = {"trainer": trainer, "model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
        handler(state).attach(trainer)
    trainer.run()
    return torch.tensor(losses), model.state_dict()


@pytest.mark.parametrize("kind", ["DataLoader", "ThreadDataLoader"])
def test_it_trains_as_stock_parts_do(kind):
    ours = fit(kind=kind)
    assert len(ours[0]) == parts.STEPS
    torch.testing.assert_close(ours, fit(ours=False, kind=kind))


@pytest.mark.parametrize("kind", ["DataLoader", "ThreadDataLoader"])
def test_a_resumed_run_ends_as_one_that_was_never_stopped(tmp_path, kind):
    losses, weights = fit(kind=kind, handler=lambda state: CheckpointSaver(str(tmp_path), state, save_interval=1))
    path = str(tmp_path / "checkpoint_epoch=1.pt")
    resumed = fit(seed=1, kind=kind, handler=lambda state: CheckpointLoader(path, state))
    torch.testing.assert_close(resumed, (losses[4:], weights), rtol=0, atol=0)
