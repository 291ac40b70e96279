"""`sync_batch=True` in two real processes, against MONAI in float64 on the whole batch."""

import copy
import importlib.util
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fastcore.losses
from fastcore import backend
from fastcore._ops import select
from tests.losses.contract import TOLERANCE, assert_gradient, sample, stock_loss, with_gradient
from tests.training import ranks

CLASSES = {"softmax": True, "to_onehot_y": True}
WEIGHT = torch.tensor([1.0, 2, 5])
CASES = [
    ("DiceLoss", "masks", {"sigmoid": True, "squared_pred": True, "reduction": "none"}),
    ("DiceLoss", "indices", {**CLASSES, "include_background": False, "reduction": "sum"}),
    ("TverskyLoss", "indices", {**CLASSES, "alpha": 0.3}),
    ("DiceCELoss", "indices", CLASSES),
    ("DiceCELoss", "indices", {**CLASSES, "weight": WEIGHT}),
    ("DiceCELoss", "one-hot", {"softmax": True, "reduction": "sum"}),
    ("DiceFocalLoss", "masks", {"sigmoid": True}),
    ("DiceFocalLoss", "masks", {"sigmoid": True, "reduction": "sum", "weight": WEIGHT}),
]


def backends():
    interpreted = importlib.util.find_spec("triton") and not torch.cuda.is_available()
    return ["reference"] + ["cpp"] * bool(select.extension()) + ["cuda"] * bool(interpreted)


def whole_batch(name, options):
    if name != "DiceBceMultilabelLoss":
        return stock_loss(name, options | {"batch": True})
    smooth = {"smooth_nr": 0.01, "smooth_dr": 0.01}
    dice = stock_loss("DiceLoss", {"sigmoid": True, "squared_pred": True, "batch": True, **smooth})
    return lambda x, t: (dice(x, t) + torch.nn.functional.binary_cross_entropy_with_logits(x, t)) / 2


def compare(rank, name, labels, options, split, dtype=torch.float32):
    torch.manual_seed(0)
    pred, label = sample((4, 3, 5, 7), labels)
    mine = slice(split) if rank == 0 else slice(split, 4)
    criterion = getattr(fastcore.losses, name)(sync_batch=True, **options)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
        loss, gradient = with_gradient(lambda x, t: criterion(x, t).sum(), pred[mine].to(dtype), label[mine])
    assert reduce.call_count == 1
    expected = with_gradient(lambda x, t: whole_batch(name, options)(x, t).sum(), pred.double(), label.double())
    torch.testing.assert_close(loss, expected[0].to(dtype), rtol=TOLERANCE, atol=0)
    if len(gradient):
        assert_gradient(gradient / 2, expected[1][mine])


def check_every_loss_on_every_backend_with_unequal_batches(rank, _):
    for name in backends():
        module = select.implementation("dice", name)
        with backend.use(name), mock.patch.object(module, "sums", wraps=module.sums) as sums:
            for case in [*CASES, ("DiceBceMultilabelLoss", "masks", {})]:
                compare(rank, *case, split=1)
        assert sums.call_count == len(CASES) + 1


def check_float64_and_a_rank_without_samples(rank, _):
    for case in [*CASES, ("DiceBceMultilabelLoss", "masks", {})]:
        compare(rank, *case, split=0)
        compare(rank, *case, split=2, dtype=torch.float64)


def check_ddp_gets_the_gradients_of_one_process(rank, _):
    torch.manual_seed(0)
    model, (image, label) = torch.nn.Conv2d(3, 3, 3, padding=1), sample((5, 3, 8, 8), "indices")
    alone, mine = copy.deepcopy(model).double(), slice(rank, None, 2)
    whole_batch("DiceCELoss", CLASSES)(alone(image.double()), label.double()).backward()
    criterion = torch.compile(fastcore.losses.DiceCELoss(sync_batch=True, **CLASSES), backend="eager")
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    criterion(wrapped(image[mine]), label[mine]).backward()
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        assert_gradient(ours.grad, theirs.grad)


def check_the_inputs_may_be_overwritten_before_the_backward_pass(rank, _):
    criterion = fastcore.losses.DiceCELoss(sync_batch=True, **CLASSES)
    for name in backends():
        pred, label = sample((2, 3, 9), "indices")
        with backend.use(name):
            expected = with_gradient(criterion, pred, label)[1]
            loss = criterion(pred.requires_grad_(), label)
            pred.detach().zero_(), label.zero_()
            for retain_graph in (True, False):
                assert torch.equal(torch.autograd.grad(loss, pred, retain_graph=retain_graph)[0], expected)


def check_validation_waits_for_nobody(rank, _):
    pred, label = sample((2, 3, 9), "masks")
    criterion = fastcore.losses.DiceLoss(sigmoid=True, sync_batch=True)
    expected = stock_loss("DiceLoss", {"sigmoid": True, "batch": True})(pred.double(), label.double()).float()
    if rank == 0:
        with torch.no_grad():
            torch.testing.assert_close(criterion(pred, label), expected)
        torch.testing.assert_close(criterion.eval()(pred, label), expected)


def check_what_cannot_be_pooled_is_refused(rank, _):
    with pytest.raises(ValueError, match="does not cover options given as tensors"):
        fastcore.losses.TverskyLoss(alpha=torch.tensor(0.3), sync_batch=True)(*sample((2, 3, 9), "masks"))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return ranks.launch("tests.losses.test_sync_batch", tmp_path_factory.mktemp("ranks"))


@pytest.mark.slow
@pytest.mark.parametrize("check", ranks.checks(globals()))
def test_on_two_ranks(outcomes, check):
    assert outcomes[check] == [None, None], "\n".join(filter(None, outcomes[check]))


def test_one_process_pools_its_own_batch():
    pred, label = sample((3, 3, 9), "indices")
    expected = whole_batch("DiceCELoss", CLASSES)(pred.double(), label.double()).float()
    torch.testing.assert_close(fastcore.losses.DiceCELoss(sync_batch=True, **CLASSES)(pred, label), expected)
