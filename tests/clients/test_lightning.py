import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

from tests.clients import parts

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")


class Segmenter(lightning.LightningModule):
    def __init__(self, ours, seed, options):
        super().__init__()
        self.ours, self.options, self.losses = ours, options, []
        self.network, self.loss = parts.network(seed), parts.loss(ours)

    def training_step(self, batch, _):
        loss = self.loss(self.network(batch["image"]).float(), batch["label"])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer, scheduler = parts.optimizer_and_schedule(self.ours, self.network, **self.options)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Resuming(Segmenter):
    """With the hook from the manual."""

    def on_load_checkpoint(self, checkpoint):
        loop = checkpoint["loops"]["fit_loop"]
        if loop["epoch_loop.batch_progress"]["is_last_batch"]:
            self.loader.load_state_dict(loop["state_dict"].pop("combined_loader")[0])
            list(self.loader)


def fit(ours=True, seed=0, resume=None, options=None, kind="ThreadDataLoader", cls=Segmenter, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, enable_checkpointing="callbacks" in settings, **quiet | settings
    )
    module = cls(ours, seed, options or {})
    module.loader = parts.loader(ours, seed, kind)
    trainer.fit(module, module.loader, ckpt_path=resume)
    return module


def assert_alike(actual, expected):
    torch.testing.assert_close(torch.tensor(actual.losses), torch.tensor(expected.losses))
    torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict())


@pytest.mark.parametrize("settings", [{}, {"kind": "DataLoader"}, {"accumulate_grad_batches": 2}], ids=str)
def test_it_trains_as_stock_parts_do(settings):
    ours = fit(**settings)
    assert len(ours.losses) == parts.STEPS
    assert_alike(ours, fit(ours=False, **settings))


def test_clipping_by_the_trainer_or_in_the_step():
    expected = fit(ours=False, gradient_clip_val=0.05)
    assert expected.losses != fit(ours=False).losses
    assert_alike(fit(gradient_clip_val=0.05), expected)
    assert_alike(fit(options={"max_grad_norm": 0.05}), expected)


def test_clipping_with_a_gradient_scaler():
    def scaled(**settings):
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
        precision.autocast_context_manager = lambda: torch.autocast("cpu", enabled=False)  # only the scaling is tested
        return fit(plugins=[precision], **settings)

    expected = scaled(ours=False, gradient_clip_val=0.05)
    assert_alike(scaled(options={"max_grad_norm": 0.05}), expected)
    assert_alike(scaled(options={"fused": False}, gradient_clip_val=0.05), expected)
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        scaled(gradient_clip_val=0.05)


def test_the_rate_monitor_sees_the_fused_schedule(tmp_path):
    monitors = [LearningRateMonitor("step"), LearningRateMonitor("step")]
    for ours, monitor in zip((True, False), monitors, strict=True):
        fit(ours, callbacks=[monitor], logger=CSVLogger(tmp_path), log_every_n_steps=1)
    assert len(monitors[0].lrs["lr-Adam"]) == parts.STEPS
    assert monitors[0].lrs["lr-Adam"] == pytest.approx(monitors[1].lrs["lr-Adam"], rel=1e-12)


def saving(folder, every=None):
    return [ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=every)]


@pytest.mark.parametrize("kind", ["DataLoader", "ThreadDataLoader"])
@pytest.mark.parametrize(
    ("cls", "every", "step"), [(Segmenter, 3, 6), (Resuming, 3, 3), (Resuming, 4, 4), (Resuming, None, 8)]
)
def test_a_resumed_run_ends_as_one_that_was_never_stopped(tmp_path, kind, cls, every, step):
    whole = fit(kind=kind, callbacks=saving(tmp_path, every))
    resumed = fit(kind=kind, cls=cls, seed=1, resume=tmp_path / f"step={step}.ckpt")
    assert resumed.losses == whole.losses[step:]
    torch.testing.assert_close(resumed.network.state_dict(), whole.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("saved_by_ours", [True, False])
def test_between_epochs_it_resumes_as_stock_parts_do_from_eithers_checkpoint(tmp_path, saved_by_ours):
    fit(saved_by_ours, callbacks=saving(tmp_path))
    ours, stock = (fit(which, seed=1, resume=tmp_path / "step=4.ckpt") for which in (True, False))
    assert len(ours.losses) == parts.STEPS - 4
    assert_alike(ours, stock)


@pytest.mark.xfail(strict=True, reason="Lightning begins a new epoch, but the loader ends the old one, with no batch")
def test_without_the_hook_a_checkpoint_from_an_epochs_last_step_loses_no_epoch(tmp_path):
    fit(callbacks=saving(tmp_path, 4))
    assert len(fit(resume=tmp_path / "step=4.ckpt").losses) == parts.STEPS - 4
