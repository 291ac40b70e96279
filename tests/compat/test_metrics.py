"""What fastcore/_compat/metrics.py assumes of MONAI's metrics."""

import monai.metrics
import pytest
import torch

import fastcore.metrics


class Recorder(monai.metrics.CumulativeIterationMetric):
    def __init__(self):
        super().__init__()
        self.seen = []

    def _compute_tensor(self, y_pred, y, **kwargs):
        self.seen.append((tuple(y_pred.shape), kwargs))
        return y_pred.flatten(1)

    def _compute_list(self, y_pred, y, **kwargs):
        self.seen.append("list")
        return super()._compute_list(y_pred, y, **kwargs)

    def aggregate(self):
        raise NotImplementedError


def test_a_batch_reaches_compute_tensor_and_a_list_does_so_sample_by_sample():
    metric, batch = Recorder(), torch.ones(2, 3)
    metric(batch, batch, spacing=2)
    metric(list(batch), list(batch), spacing=3)
    assert metric.seen == [((2, 3), {"spacing": 2}), "list", *[((1, 3), {"spacing": 3})] * 2]


def test_scores_wait_as_rows_in_one_buffer_and_are_read_from_the_synced_tensors():
    metric, batch = Recorder(), torch.rand(2, 3)
    assert (metric._buffers, metric._synced) == (None, False)
    metric(batch, batch)
    (rows,) = metric._buffers
    assert torch.equal(torch.stack(rows), batch)
    metric._sync = lambda: vars(metric).update(_synced_tensors=[batch[:1]], _synced=True)
    assert torch.equal(metric.get_buffer(), batch[:1])
    assert len(metric) == 1
    metric(batch, batch)
    assert not metric._synced


@pytest.mark.parametrize("name", fastcore.metrics.__all__)
def test_a_metric_works_after_monais_name_is_rebound_to_it(monkeypatch, name):
    ours, original = getattr(fastcore.metrics, name), getattr(monai.metrics, name)
    for module in ("monai.metrics", original.__module__):
        monkeypatch.setattr(f"{module}.{name}", ours)
    arguments, masks = [[1.0]] * (name == "SurfaceDiceMetric"), torch.rand(2, 1, 2, 6, 6).round()
    torch.testing.assert_close(ours(*arguments)(*masks), original(*arguments)(*masks))


@pytest.mark.parametrize(("reason", "gathered_by"), [(None, "fastcore"), ("it has changed", "MONAI")])
def test_a_changed_gathering_of_the_ranks_scores_runs_as_monai_wrote_it(monkeypatch, reason, gathered_by):
    metric, seen = fastcore.metrics.DiceMetric(), []
    metric(torch.ones(1, 2, 3, 3), torch.ones(1, 2, 3, 3))
    monkeypatch.setattr(metric._target.gathering, "reason", reason)
    monkeypatch.setattr("fastcore._distributed.in_group", lambda: True)
    monkeypatch.setattr("fastcore._distributed.all_gather_values", lambda scores: seen.append("fastcore") or [scores])
    monkeypatch.setattr("monai.metrics.metric.evenly_divisible_all_gather", lambda x, **_: seen.append("MONAI") or x)
    assert metric.aggregate().tolist() == [1.0]
    assert seen == [gathered_by]
