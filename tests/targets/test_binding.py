"""Each target binds, and fails, alone."""

import pytest
import torch
from monai.data import box_utils
from monai.losses import DiceLoss

from fastcore import patch
from fastcore._compat import tracing
from fastcore._targets import target
from fastcore._targets.monai import losses


def report_of_a_loss_and_boxes():
    patch.install()
    try:
        DiceLoss()(torch.rand(1, 1, 8, 8), torch.ones(1, 1, 8, 8))
        box_utils.box_iou(*torch.tensor([[[0.0, 0, 2, 2]], [[1.0, 1, 3, 3]]]))
    finally:
        patch.uninstall()
    return patch.report()


@pytest.mark.parametrize("path", ["monai.losses.dice:DiceLoss.renamed", "monai.moved:DiceLoss.forward", "torch:add"])
def test_a_function_that_has_gone_leaves_the_other_targets_on(path):
    gone = type("Gone", (target.Observer,), {"__module__": losses.__name__})(path)
    try:
        report = report_of_a_loss_and_boxes()
    finally:
        target.TARGETS.remove(gone)
    assert report.replaced == {"DiceLoss": 1, "box_iou": 1}
    (warning,) = report.warnings
    assert path in warning


def test_a_torch_without_the_compilers_private_names_keeps_every_target(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy")
    assert tracing._private("_dynamo.eval_frame.set_code_exec_strategy", "default") == "default"
    report = report_of_a_loss_and_boxes()
    assert (report.replaced, report.warnings) == ({"DiceLoss": 1, "box_iou": 1}, [])
