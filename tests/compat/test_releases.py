"""The metrics follow the installed release of MONAI where releases differ. The other tests cover the transforms."""

import monai
import pytest
import torch

from fastcore import metrics
from fastcore._compat import releases


@pytest.mark.filterwarnings("ignore:the .* is all 0", "ignore::FutureWarning")
@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("percentile", [None, 0, 95, 100])
def test_hausdorff_percentiles_of_present_and_missing_classes(percentile, directed):
    y_pred, y = torch.zeros(2, 1, 4, 9, 9)
    y_pred[0, :2, 1:5, 2:8] = 1  # class 1 is only predicted, class 2 only labelled, and class 3 neither
    y[0, ::2, 2:7, 2:4] = 1
    ours, theirs = (
        package.HausdorffDistanceMetric(True, percentile=percentile, directed=directed)(y_pred, y)
        for package in (metrics, monai.metrics)
    )
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@pytest.mark.skipif(not releases.SINCE_1_6_1, reason="it has no ignore_index")
@pytest.mark.filterwarnings("ignore:the .* is all 0", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["MeanIoU", "DiceMetric", "HausdorffDistanceMetric", "SurfaceDistanceMetric"])
@pytest.mark.parametrize("ignore_index", [0, 1, 100])
def test_an_ignored_class(name, ignore_index):
    y_pred, y = torch.nn.functional.one_hot(torch.randint(3, (2, 2, 9, 9)), 3).movedim(-1, 2).float()
    ours, theirs = (
        getattr(each, name)(True, ignore_index=ignore_index)(y_pred, y) for each in (metrics, monai.metrics)
    )
    torch.testing.assert_close(ours, theirs, equal_nan=True)
