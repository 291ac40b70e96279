import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    LearningRateFinder,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

from tests.clients import parts

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning", "ignore:Be aware that when using `ckpt_path`"
)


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


class Validating(Segmenter):
    def val_dataloader(self):
        return [torch.zeros(1, 1, 8, 8)]

    def validation_step(self, batch, _):
        self.network(batch)


def fit(ours=True, seed=0, resume=None, options=None, kind="ThreadDataLoader", loading=dict, validating=False, **given):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings = {"max_epochs": 3, "enable_checkpointing": "callbacks" in given} | quiet | given
    module = (Validating if validating else Segmenter)(ours, seed, options or {})
    loader = parts.loader(ours, seed, kind, **loading())
    lightning.Trainer(accelerator="cpu", **settings).fit(module, loader, ckpt_path=resume)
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
    assert_alike(scaled(options={"max_grad_norm": 0.05, "fused": True}), expected)
    assert_alike(scaled(gradient_clip_val=0.05), expected)
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        scaled(options={"fused": True}, gradient_clip_val=0.05)  # as with torch's


@pytest.mark.filterwarnings("ignore:another scheduler has taken over", "ignore:SWA is currently only supported")
@pytest.mark.parametrize(("rate", "start"), [(0.001, 1), (0.01, 2)])
def test_weight_averaging_takes_over_a_fused_schedule_and_resumes(tmp_path, rate, start):
    def averaged(ours, folder, **settings):
        callbacks = [StochasticWeightAveraging(rate, start), *saving(tmp_path / folder)]
        return fit(ours, callbacks=callbacks, max_epochs=4, **settings)

    assert_alike(averaged(True, "ours"), averaged(False, "stock"))
    resumed = [averaged(name == "ours", "later", resume=tmp_path / name / "step=8.ckpt") for name in ("ours", "stock")]
    assert_alike(*resumed)


@pytest.mark.filterwarnings("ignore:another scheduler has taken over")
def test_the_learning_rate_finder_takes_over_a_fused_schedule_and_training_goes_on(tmp_path):
    def tuned(ours):
        module, finder = Segmenter(ours, 0, {}), LearningRateFinder(num_training_steps=6, update_attr=False)
        settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, callbacks=[finder], default_root_dir=tmp_path, **settings
        )
        # The finder would restore the position of one of our loaders, and so change the batches.
        trainer.fit(module, torch.utils.data.DataLoader(list(parts.loader(False)), batch_size=None))
        return module

    assert_alike(tuned(True), tuned(False))


def test_lightnings_wrapper_shows_the_norm_and_saves_the_schedule():
    wrapper = LightningOptimizer(fit(max_epochs=1, options={"max_grad_norm": 0.05}).trainer.optimizers[0])
    assert (wrapper.max_grad_norm, wrapper.state_dict()["fused_schedule"]["position"]) == (0.05, 4)
    assert wrapper.grad_norm > 0


def test_the_rate_monitor_sees_the_fused_schedule(tmp_path):
    monitors = [LearningRateMonitor("step"), LearningRateMonitor("step")]
    for ours, monitor in zip((True, False), monitors, strict=True):
        fit(ours, callbacks=[monitor], logger=CSVLogger(tmp_path), log_every_n_steps=1)
    assert len(monitors[0].lrs["lr-Adam"]) == parts.STEPS
    assert monitors[0].lrs["lr-Adam"] == pytest.approx(monitors[1].lrs["lr-Adam"], rel=1e-12)


def saving(folder, every=None):
    return [ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=every)]


def assert_resumes_exactly(folder, every, steps, **settings):
    whole = fit(callbacks=saving(folder, every), **settings)
    for step in steps:
        resumed = fit(seed=1, resume=folder / f"step={step}.ckpt", **settings)
        assert resumed.losses == whole.losses[step:]
        torch.testing.assert_close(resumed.network.state_dict(), whole.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["DataLoader", "ThreadDataLoader"])
def test_it_resumes_exactly_from_any_step_an_epochs_last_included(tmp_path, kind):
    assert_resumes_exactly(tmp_path, 1, (3, 4, 6, 8), kind=kind)


LOADING = {
    "own generator": lambda: {"generator": torch.Generator().manual_seed(5)},
    "set_epoch": lambda: {"sampler": torch.utils.data.DistributedSampler(range(8), 1, 0)},
    "persistent workers": lambda: {"num_workers": 1, "persistent_workers": True},
}


@pytest.mark.parametrize("name", LOADING)
def test_the_epoch_after_a_last_step_has_its_own_order(tmp_path, name):
    assert_resumes_exactly(tmp_path, 4, (4,), kind="DataLoader", loading=LOADING[name])


def test_it_resumes_exactly_from_the_validation_after_a_last_batch(tmp_path):
    assert_resumes_exactly(tmp_path, None, (4,), validating=True, val_check_interval=2)


def test_epochs_that_lightning_cuts_short_lose_no_step(tmp_path):
    fit(callbacks=saving(tmp_path, 3), limit_train_batches=3)
    assert len(fit(resume=tmp_path / "step=3.ckpt", limit_train_batches=3).losses) == 6


@pytest.mark.parametrize("saved_by_ours", [True, False])
def test_between_epochs_it_resumes_as_stock_parts_do_from_eithers_checkpoint(tmp_path, saved_by_ours):
    fit(saved_by_ours, callbacks=saving(tmp_path))
    ours, stock = (fit(which, seed=1, resume=tmp_path / "step=4.ckpt") for which in (True, False))
    assert len(ours.losses) == parts.STEPS - 4
    assert_alike(ours, stock)
