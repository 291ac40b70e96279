"""A bundle that predicts 105 classes in a CT with a SegResNet, and saves them on the scan's own grid."""

from pathlib import Path

import ignite  # noqa: F401  # MONAI's engines would import it on the clock
from journal import Journal
from monai.bundle import ConfigParser
from monai.utils import set_determinism

journal = Journal()
set_determinism(0)
bundle = ConfigParser()
bundle.read_config(Path(__file__).with_suffix(".yaml"))
bundle.update({"files": journal.files("ct/images/*")[: journal.epochs], "out": str(journal.out)})
bundle.evaluator.run()
journal.close()
