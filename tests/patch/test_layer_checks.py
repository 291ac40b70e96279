"""`--check` compares depthwise and narrow convolutions, pooling, upsampling and smooth activations with torch's."""

import pytest
import torch
from monai.data import MetaTensor
from torch import nn

from fastcore._ops import select
from fastcore._ops.norm.spec import FoldedNorm, Prologue
from tests.ops.test_convolution import needs_avx2
from tests.patch.comparing import patched

CASES = {
    "depthwise_convolve": lambda: nn.Conv2d(8, 8, 5, groups=8),
    "max_pool": lambda: nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 1, 1)),
    "resample_axes": lambda: nn.Sequential(
        nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(8, 1, 1)
    ),
    "norm_normalize": lambda: nn.Sequential(nn.BatchNorm2d(8), nn.SiLU(), nn.ELU(inplace=True)),
}


@pytest.mark.parametrize("kernel", CASES)
@pytest.mark.parametrize("kind", [torch.as_tensor, MetaTensor])
def test_a_check_finds_only_a_wrong_kernel(calls, monkeypatch, kernel, kind):
    def program():
        image = kind(torch.randn(2, 8, 64, 66)).requires_grad_()
        output = CASES[kernel]()(image)
        assert type(output) is type(image)
        output.square().sum().backward()

    def spoiled(input, *rest, real=getattr(select.extension(), kernel)):  # noqa: B008
        return real(input + 0.1, *rest)

    report = patched(program, check=True)[1]
    assert len(report.differences) == 1
    assert not report.beyond_rounding
    monkeypatch.setattr(select.extension(), kernel, spoiled)
    assert len(patched(program, check=True)[1].beyond_rounding) == 1


@needs_avx2
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("kernel", "taps"), [("multiply", 1), ("winograd_convolve", 3)])
def test_a_check_covers_the_norms_that_a_convolution_applies(calls, monkeypatch, kernel, taps, training):
    def program():
        torch.manual_seed(0)
        layers = nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, taps), nn.BatchNorm2d(64), nn.ReLU6()
        model = nn.Sequential(*layers).train(training)
        with torch.set_grad_enabled(training):
            output = model(torch.randn(2, 64, 40, 42))
        if training:
            output.square().sum().backward()
        return [output.detach(), *model.buffers(), *(each.grad for each in model.parameters())]

    def spoiled(*args, real=getattr(select.extension(), kernel), **kwargs):  # noqa: B008
        return real(*(each._replace(**spoil) if type(each) is kind else each for each in args), **kwargs)

    found, report = patched(program, check=True)
    assert not report.beyond_rounding
    torch.testing.assert_close(found, patched(program)[0], rtol=0, atol=0)
    monkeypatch.setattr(select.extension(), kernel, spoiled)
    kind, spoil = Prologue, {"coefficients": torch.full((1, 4, 64), 2.0)}
    assert patched(program, check=True)[1].beyond_rounding
    kind, spoil = FoldedNorm, {"eps": 0.1}
    assert bool(patched(program, check=True)[1].beyond_rounding) == (taps == 1 and not training)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(32, 32, 3, 2, groups=32)),
        lambda: nn.Conv2d(32, 32, 3, groups=4),
        lambda: nn.Conv2d(32, 64, 3).to(memory_format=torch.channels_last),
    ],
    ids=["padded", "grouped", "channels-last"],
)
def test_a_check_of_other_convolutions_raises_no_alarm(calls, make):
    report = patched(lambda: make()(torch.randn(2, 32, 64, 66).requires_grad_()).sum().backward(), check=True)[1]
    assert len(report.differences) == 1
    assert not report.beyond_rounding


@pytest.mark.parametrize(("activation", "kink"), [(nn.Hardswish, 3), (nn.ReLU6, 6)])
def test_a_check_raises_no_alarm_at_an_upper_kink(calls, activation, kink):
    model = nn.Sequential(nn.BatchNorm2d(8), activation())
    nn.init.constant_(model[0].weight, 1e-7), nn.init.constant_(model[0].bias, kink)
    report = patched(lambda: model(torch.randn(2, 8, 64, 66).requires_grad_()).sum().backward(), check=True)[1]
    assert len(report.differences) == 1
    assert not report.beyond_rounding


def test_a_check_raises_no_alarm_over_a_folded_norm_far_from_zero(calls):
    model = nn.Sequential(nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64, momentum=1.0), nn.ReLU())
    model(input := torch.randn(4, 64, 64, 64) + 10_000)
    report = patched(lambda: torch.no_grad()(model.eval())(input), check=True)[1]
    assert len(report.differences) == 1
    assert not report.beyond_rounding


def test_a_check_keeps_autograds_error_for_an_edited_input(calls):
    def program():
        input = torch.randn(2, 64, 40, 42)
        output = nn.Sequential(nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 1))(input)
        input.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            output.sum().backward()

    assert len(patched(program, check=True)[1].differences) == 1


def test_a_check_under_autocast_raises_no_alarm(calls):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.GELU(), nn.Conv2d(16, 16, 3, groups=16))
    report = patched(lambda: torch.autocast("cpu")(model)(torch.randn(2, 8, 64, 66)), check=True)[1]
    assert len(report.differences) == 1
    assert not report.beyond_rounding
