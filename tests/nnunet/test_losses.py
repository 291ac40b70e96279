import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcore import patch
from fastcore._targets.nnunet import losses
from tests.support import LOOPBACK

pytest.importorskip("nnunetv2")

from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss, SoftDiceLoss

CLASSES = 4
PAIRS = [(False, False), (False, True), (True, False), (True, True)]
KINDS = pytest.mark.parametrize(("has_regions", "ignores"), PAIRS)


def make_loss(has_regions=False, ignores=False, dice=(), ce=(), **options):
    """As the trainer makes it."""
    dice = {"batch_dice": True, "do_bg": has_regions, "smooth": 1e-5, "ddp": False} | dict(dice)
    options = {"dice_class": MemoryEfficientSoftDiceLoss} | options
    if has_regions:
        return DC_and_BCE_loss(dict(ce), dice, use_ignore_label=ignores, **options)
    return DC_and_CE_loss(dice, dict(ce), ignore_label=CLASSES if ignores else None, **options)


def make_inputs(has_regions=False, ignores=False, shape=(5, 6, 7), samples=2):
    logits = 3 * torch.randn(samples, CLASSES, *shape)
    if has_regions:
        return logits, torch.rand(samples, CLASSES + ignores, *shape) < 0.3
    return logits, torch.randint(CLASSES + ignores, (samples, 1, *shape), dtype=torch.int16)


def evaluated(loss, logits, target):
    value = loss(logits := logits.clone().requires_grad_(), target)
    return value.detach(), torch.autograd.grad(value, logits)[0]


def compared(loss, logits, target, **options):
    patch.uninstall()
    value, gradient = evaluated(loss, logits, target)
    patch.install(quiet=True, **options)
    found = evaluated(loss, logits, target)
    torch.testing.assert_close(found[0], value, rtol=2e-6, atol=1e-6)
    torch.testing.assert_close(found[1], gradient, rtol=0, atol=1e-5 * gradient.abs().max().item())
    return patch.report()


@KINDS
@settings(max_examples=12)
@given(
    st.sampled_from([(5, 6, 7), (9, 33), (1, 1)]),
    st.integers(1, 3),
    st.fixed_dictionaries({"batch_dice": st.booleans(), "do_bg": st.booleans(), "smooth": st.sampled_from([1e-5, 1])}),
    st.sampled_from([MemoryEfficientSoftDiceLoss, SoftDiceLoss]),
    st.booleans(),
)
def test_the_loss_and_its_gradient_are_stocks(calls, has_regions, ignores, shape, samples, dice, dice_class, as_floats):
    dice["do_bg"] &= has_regions or not ignores
    loss = make_loss(has_regions, ignores, dice, dice_class=dice_class, weight_ce=0.7, weight_dice=2)
    logits, target = make_inputs(has_regions, ignores, shape, samples)
    report = compared(loss, logits, target.float() if as_floats or dice_class is SoftDiceLoss else target, check=True)
    assert (report.replaced, report.beyond_rounding) == ({type(loss).__name__: 1}, [])
    assert report.differences.keys() == report.replaced.keys()
    assert {backend for backend, _ in calls} == {"cpp"}


@pytest.mark.parametrize("has_regions", [False, True])
def test_a_patch_that_is_all_ignored(has_regions):
    logits, target = make_inputs(has_regions, True)
    assert compared(make_loss(has_regions, True), logits, torch.full_like(target, CLASSES)).replaced


@KINDS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_autocast_it_is_the_loss_of_the_rounded_logits(has_regions, ignores, dtype):
    loss, (logits, target) = make_loss(has_regions, ignores), make_inputs(has_regions, ignores)
    value, gradient = evaluated(loss, logits.to(dtype).float(), target)
    patch.install(quiet=True)
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(evaluated(loss, logits.to(dtype), target), (value, gradient.to(dtype)))
    assert patch.report().replaced


def test_deep_supervision():
    wrapper, (logits, target) = DeepSupervisionWrapper(make_loss(), [2 / 3, 1 / 3, 0]), make_inputs(shape=(8, 8))

    def loss(*inputs):
        return wrapper(*([each[..., ::step, ::step] for step in (1, 2, 4)] for each in inputs))

    assert compared(loss, logits, target).replaced == {"DC_and_CE_loss": 2}


def test_the_dice_term_may_be_compiled_as_the_trainer_does_on_a_gpu():
    loss = make_loss()
    loss.dc = torch.compile(loss.dc, backend="aot_eager")
    report = compared(loss, *make_inputs(), check=True)
    assert (report.replaced, report.beyond_rounding) == ({"DC_and_CE_loss": 1}, [])


def test_the_whole_loss_may_be_compiled():
    loss, inputs = make_loss(), make_inputs()
    expected = evaluated(loss, *inputs)
    patch.install(quiet=True)
    torch.testing.assert_close(evaluated(torch.compile(loss, backend="aot_eager"), *inputs), expected)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dice": {"smooth": 0}}, "smooth"),
        ({"dice": {"clip_tp": 9}, "dice_class": SoftDiceLoss}, "clip_tp"),
        ({"dice_class": type("Mine", (SoftDiceLoss,), {})}, "Mine"),
        ({"weight_dice": 0}, "weight is 0"),
        ({"ce": {"label_smoothing": 0.1}}, "label smoothing"),
        ({"ce": {"ignore_index": 1}}, "ignores a class"),
        ({"ignores": True, "dice": {"do_bg": True}}, "do_bg"),
        ({"has_regions": True, "ce": {"pos_weight": torch.tensor(2.0)}}, "weights"),
    ],
)
def test_what_is_left_to_stock(options, reason):
    loss = make_loss(**options)
    report = compared(loss, *make_inputs(options.get("has_regions", False)))
    assert reason in report.fallbacks[type(loss).__name__][0]


def test_a_hook_on_a_term_still_runs():
    loss = make_loss()
    loss.dc.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert "hooks" in compared(loss, *make_inputs()).fallbacks["DC_and_CE_loss"][0]


def test_a_check_finds_a_fault(monkeypatch):
    monkeypatch.setattr(losses, "_CERTAIN", 1.0)
    patch.install(check=True, quiet=True)
    evaluated(make_loss(ignores=True), *make_inputs(ignores=True))
    assert patch.report().beyond_rounding == ["DC_and_CE_loss"]


def as_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    for kind in PAIRS:
        loss, inputs = make_loss(*kind, dice={"ddp": True}), make_inputs(*kind)
        report = compared(loss, *inputs, check=True)
        assert (report.replaced, report.beyond_rounding) == ({type(loss).__name__: 1}, [])
        expected = evaluated(loss, *inputs)[0]
        with torch.no_grad():  # as in validation
            torch.testing.assert_close(loss(*inputs), expected)
    patch.uninstall()
    dist.destroy_process_group()


@pytest.mark.slow
def test_batch_dice_spans_the_ranks_and_cross_entropy_does_not(tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    torch.multiprocessing.spawn(as_rank, (tmp_path / "store",), nprocs=2)
