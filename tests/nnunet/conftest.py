import os

import pytest

from fastcore import patch

os.environ["nnUNet_wandb_enabled"] = "0"  # noqa: SIM112  # nnU-Net must not log to a service


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    patch.uninstall()
