"""A whole training step in one CUDA graph: the loss, its gradient, clipping, the optimizer and the schedule."""

import monai
import pytest
import torch
from torch.testing import assert_close

from fastcore import optim
from fastcore._ops.step import tables as step_tables
from fastcore.losses import DiceCELoss
from fastcore.optim.lr_scheduler import WarmupCosineSchedule

LOSS = {"to_onehot_y": True, "softmax": True}
CURVE = {"warmup_steps": 2, "t_total": 9, "warmup_multiplier": 0.5}
OPTIONS = {"AdamW": {"lr": 0.05, "weight_decay": 0.1}, "SGD": {"lr": 0.5, "momentum": 0.9}}
NORM = 0.1


def batches(count):
    labels = torch.randint(3, (count, 2, 1, 9, 11))
    return [(label + torch.randn(label.shape), label) for label in labels]


def weights(device, dtype):
    """Each class's gain and bias."""
    return [torch.tensor(row, dtype=dtype, device=device).view(3, 1, 1).requires_grad_() for row in [[1, 0, -1]] * 2]


def stock(name, data):
    params = weights("cpu", torch.float64)
    optimizer = getattr(torch.optim, name)(params, **OPTIONS[name])
    scheduler, losses = monai.optimizers.WarmupCosineSchedule(optimizer, **CURVE), []
    for image, label in data:
        optimizer.zero_grad()
        losses.append(monai.losses.DiceCELoss(**LOSS)(image.double() * params[0] + params[1], label))
        losses[-1].backward()
        assert torch.nn.utils.clip_grad_norm_(params, NORM) > NORM
        optimizer.step()
        scheduler.step()
    return params, losses, scheduler


@pytest.mark.parametrize("name", OPTIONS)
def test_replays_follow_the_stock_training(gpu, name):
    data, params = batches(6), weights(gpu.device, torch.float32)
    optimizer = getattr(optim, name)(params, **OPTIONS[name], max_grad_norm=NORM)
    scheduler, criterion = WarmupCosineSchedule(optimizer, **CURVE, fused=True), DiceCELoss(**LOSS)
    image, label = (tensor.to(gpu.device, copy=True) for tensor in data[0])

    def step():
        optimizer.zero_grad()
        loss = criterion(image * params[0] + params[1], label)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.detach()

    replay, losses = gpu.captured(step), []
    step_tables._cached.cache_clear()  # as other optimizers' steps would; the graph must own its tables
    litter = [torch.full((64,), -1, device=gpu.device) for _ in range(200)]
    for batch in data[1:]:
        image.copy_(batch[0])
        label.copy_(batch[1])
        with gpu.no_sync():
            losses.append(replay().clone())

    expected, stock_losses, stock_scheduler = stock(name, data)
    assert_close((params, losses), (expected, stock_losses[1:]), check_device=False, check_dtype=False)
    assert scheduler.last_epoch == len(data)
    assert float(scheduler.get_last_lr()[0]) == pytest.approx(stock_scheduler.get_last_lr()[0], rel=1e-12)
    assert (torch.stack(litter) == -1).all()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_schedule_that_has_not_stepped_refuses_capture(gpu):
    param = torch.ones(3, device=gpu.device, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = optim.SGD([param], lr=0.5)
    optimizer.step()
    WarmupCosineSchedule(optimizer, **CURVE, fused=True)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="once before capturing"):
        optimizer.step()
    assert param.tolist() == [0.5] * 3
