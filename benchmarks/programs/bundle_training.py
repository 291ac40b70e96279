"""A bundle that trains a 3D UNet to find the liver, with MONAI's engines and handlers."""

from pathlib import Path

from ignite.engine import Events
from journal import Journal
from monai.bundle import ConfigParser
from monai.utils import set_determinism

journal = Journal()
set_determinism(0)
bundle = ConfigParser()
bundle.read_config(Path(__file__).with_suffix(".yaml"))
bundle.update({"files": journal.pairs("ct"), "epochs": journal.epochs})
trainer = bundle.trainer
trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: journal.losses.append(trainer.state.output[0]["loss"]))
trainer.run()
journal.close(dice=bundle.evaluator.state.metrics["dice"])
