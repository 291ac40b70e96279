"""Things that scripts do to a network. Each gives stock's result, under the patch and with `accelerate`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from monai.networks.blocks import ResidualUnit
from monai.networks.nets import UNet
from monai.networks.nets.swin_unetr import BasicLayer
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastcore import patch
from fastcore._compat import dispatch
from fastcore._ops import select
from fastcore._targets.torch.networks import calls as network_calls
from fastcore._targets.torch.networks import convolution as network_convolution
from fastcore._targets.torch.networks import known, plan
from fastcore.nn import accelerate, explain, restore
from tests.nn.networks import norms_run, replacing_small_transformers
from tests.patch.comparing import patched

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
FORWARD, BACKWARD = ("cpp", "forward"), ("cpp", "backward")


def network(norm=nn.BatchNorm2d, activation=nn.ReLU):
    layers = nn.Conv2d(3, 16, 3, padding=1, bias=False), norm(16), activation(), nn.Conv2d(16, 16, 3, padding=1)
    return nn.Sequential(*layers)


def images():
    return torch.randn(2, 3, 64, 64)


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.fixture(params=["patch", "accelerate"])
def same(request, calls):
    """Compares a script with stock. It is given the function to pass each network through."""

    def seeded(script, fast):
        torch.manual_seed(0)
        return script(fast)

    def compare(script):
        expected = seeded(script, lambda model: model)
        if request.param == "patch":
            found = patched(lambda: seeded(script, lambda model: model))[0]
        else:
            found = seeded(script, accelerate)
        assert (type(found), found.stride()) == (type(expected), expected.stride())
        assert (found - expected).abs().max() <= 2e-3 * expected.abs().max()

    return compare


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.randn(32, 3, 3, 3)), nn.Parameter(torch.rand(32))

    def forward(self, image):
        features = F.instance_norm(F.conv2d(image, self.weight, None, 1, 1), weight=self.scale).sin()
        return F.group_norm(F.batch_norm(features, None, None, training=True).sin(), 4, self.scale)


@pytest.mark.parametrize("wrap", [torch.clone, MetaTensor])
@pytest.mark.parametrize(
    "convert", [lambda m: m, torch.jit.script, lambda m: torch.jit.trace(m, images())], ids=["eager", "script", "trace"]
)
def test_functional_calls_and_torchscript_are_reached(same, calls, convert, wrap):
    def script(fast):
        model = convert(Functional())
        calls.clear()
        output = fast(model)(wrap(images()))
        (output - 1).square().mul(output.detach().cos()).mean().backward()
        return torch.cat([output.flatten(), 1e3 * gradient(model)])

    same(script)
    assert calls.count(BACKWARD) >= 3  # TorchScript may differentiate batch norm itself, from our statistics
    assert (calls.count(FORWARD), norms_run(calls)) == (1, 3)


def test_a_layer_that_takes_over_anothers_attributes_is_itself(same, calls):
    class Tripled(nn.Conv2d):
        def __init__(self, layer):
            vars(self).update(vars(layer))

        def forward(self, image):
            return super().forward(image) * 3

    def script(fast):
        layer, image = fast(nn.Conv2d(3, 16, 3)), images()
        layer(image)
        return torch.cat([each(image) for each in (Tripled(layer), copy.deepcopy(Tripled(layer)), copy.copy(layer))])

    same(script)
    assert FORWARD in calls


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "stride", 1),
        lambda layer: setattr(layer, "padding", 1),
        lambda layer: setattr(layer, "_conv_forward", lambda x, weight, bias: F.conv2d(x, 2 * weight, bias, 1, 1)),
    ],
    ids=["stride", "padding", "_conv_forward"],
)
def test_a_layers_own_python_runs_as_written(same, calls, change):
    def script(fast):
        model = fast(nn.Sequential(network(), ResidualUnit(2, 16, 16, subunits=1, last_conv_only=True)))
        change(model[1].conv[0].conv)
        model[0][3].stride = 2
        return model(images())

    same(script)
    assert calls.count(FORWARD) == 3


@pytest.mark.parametrize(
    ("owner", "name", "code"),
    [(nn.Conv2d, "_conv_forward", lambda _, x, w, b: F.conv2d(x, -w, b)), (F, "relu", lambda x, inplace: x.sin())],
)
def test_code_that_the_program_has_replaced_runs(same, monkeypatch, owner, name, code):
    def script(fast):
        model = fast(network())
        model(images())
        with monkeypatch.context() as context:
            context.setattr(owner, name, code)
            return model(images())

    same(script)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize("what", ["model", "input", "one channel", "pointwise weight"])
def test_channels_last_gives_torchs_layout_and_dropout_masks(same, what, norm):
    def script(fast):
        model, image = nn.Sequential(nn.Conv2d(3, 16, 3), norm(16), nn.Conv2d(16, 32, 1), nn.Dropout()), images()
        if what == "one channel":
            model[0], image = nn.Conv2d(1, 16, 5), torch.randn(2, 68, 68, 1).movedim(-1, 1)
        elif what == "input":
            image = image.contiguous(memory_format=torch.channels_last)
        else:
            (model if what == "model" else model[2]).to(memory_format=torch.channels_last)
        return fast(model)(image)

    same(script)


@pytest.mark.parametrize(
    ("norm", "activation"),
    [
        (nn.BatchNorm2d, nn.ReLU),
        (lambda n: nn.InstanceNorm2d(n, affine=True), nn.LeakyReLU),
        (lambda n: nn.InstanceNorm2d(n, affine=True), nn.Identity),
        (nn.BatchNorm2d, nn.PReLU),
    ],
)
def test_parameters_edited_before_the_backward_pass(same, calls, norm, activation):
    def script(fast):
        model = fast(nn.Sequential(network(norm, activation), ResidualUnit(2, 16, 16, 1, 3, 1, last_conv_only=True)))
        loss = (model(images()) - 1).square().mean()
        for parameter in model.parameters():
            parameter.data.mul_(1.5).add_(0.03)
        with torch.no_grad():
            model[0][1].bias.add_(0.3)  # which torch has not saved
        loss.backward()
        return gradient(model)

    same(script)
    assert norms_run(calls) == 1


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("change", ["remove a hook", "add a hook", "stop"])
def test_a_checkpoint_recomputes_whatever_has_changed_meanwhile(same, calls, change, training):
    def script(fast):
        model, image = nn.Sequential(network(), nn.InstanceNorm2d(16), nn.GroupNorm(2, 16)), torch.randn(4, 3, 128, 128)
        fast(model.train(training))
        handle = model[0][2].register_forward_hook(lambda *_: None)
        if change != "remove a hook":
            handle.remove()
        output = checkpoint(model, image, use_reentrant=False)
        handle.remove()
        if change == "add a hook":
            model[0][2].register_forward_hook(lambda *_: None)
        if change == "stop":
            patch.uninstall(), restore(model)
        output.sin().mean().backward()
        return gradient(model)

    same(script)
    assert norms_run(calls) == 6  # the recomputation repeats the first pass


def test_a_large_outputs_storage_can_be_resized(same):
    @torch.no_grad()
    def script(fast):
        output = fast(nn.Conv2d(3, 16, 3, padding=1))(torch.randn(1, 3, 256, 256))
        spare = output.clone()
        return torch.cat([spare, spare], out=output.resize_(0))

    same(script)


def test_a_compiled_function_inside_a_network(same):
    class Partly(Functional):
        def forward(self, image):
            return torch.compile(super().forward, backend="aot_eager", fullgraph=True)(image)

    same(lambda fast: fast(Partly())(images()))


def test_other_models_and_a_restored_part_run_as_stock(calls):
    model, other, image = accelerate(nn.Sequential(network(), nn.Conv2d(16, 16, 3))), network(), images()
    restore(model[0])
    for each in (model, copy.deepcopy(model)):
        each(image), other(image)
    assert calls == [FORWARD] * 2
    accelerate(model)(image)
    assert calls.count(FORWARD) == 5


class WithOwnState(nn.Sequential):
    def __getstate__(self):
        return dict(vars(self))


def test_a_class_with_its_own_getstate_pickles_without_fastcore(calls):
    model = accelerate(WithOwnState(*network()))
    assert b"fastcore" not in pickle.dumps(model)
    assert torch.equal(copy.deepcopy(model)(torch.ones(2, 3, 64, 64)), model(torch.ones(2, 3, 64, 64)))
    assert norms_run(calls) == 2


def test_a_plan_is_made_once_and_a_small_network_is_soon_left_alone(calls, monkeypatch):
    model, reads, read = accelerate(network()), [], plan.read
    monkeypatch.setattr(plan, "read", lambda *args: reads.append(read(*args)) or reads[-1])
    for size in (8, 8, 6, 64, 64):
        model(torch.randn(2, 3, size, size))
    assert [each[0] for each in reads] == [reads[0][0]] * 3
    assert norms_run(calls) == 2


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda: network()(torch.rand(2, 3, 4, 4)), "small"),
        (lambda: nn.Sequential(nn.Conv3d(1, 16, 3)).double()(torch.rand(1, 1, 32, 32, 32).double()), "float64"),
        (lambda: torch.compile(network(), backend="eager")(images()), "compiled"),
    ],
)
def test_a_network_in_which_nothing_of_ours_ran_is_reported_as_stock(run, words):
    report = patched(run)[1]
    assert report.replaced == {}
    assert words in str(report.fallbacks)


def test_a_scripted_network_is_named_as_one():
    frozen = torch.jit.freeze(torch.jit.script(network().eval()))
    assert patched(lambda: frozen(images()))[1].replaced == {"Sequential (TorchScript)": 1}


def test_a_block_whose_code_has_changed_is_not_fused(calls, monkeypatch):
    monkeypatch.setattr(known.known(nn.ReLU).upstream, "reason", "it has changed")
    report = patched(lambda: network()(images()))[1]
    assert report.fallbacks == {"Sequential": ["ReLU is not fused, as it has changed"]}
    found = explain(accelerate(network()))
    assert (found.layers[1].reason, found.notes) == ("without an activation", tuple(report.fallbacks["Sequential"]))


@pytest.mark.parametrize(("lacking", "convolutions"), [("ops", 0), ("hooks", 2)])
def test_a_missing_private_name_switches_off_one_level(calls, monkeypatch, lacking, convolutions):
    if lacking == "ops":
        for module in (dispatch, network_calls, network_convolution):
            monkeypatch.setattr(module, "why_ops_are_not_taken", lambda: "this torch has no _name")
    else:
        monkeypatch.setattr(network_calls, "WHY_HOOKS_ARE_HIDDEN", "this torch has no _name")
    assert "this torch has no _name" in patched(lambda: network()(images()))[1].fallbacks["Sequential"][0]
    assert (calls.count(FORWARD), norms_run(calls)) == (convolutions, 1)


@pytest.mark.parametrize("value", [0.0, 100.0])
def test_a_check_on_a_constant_image_raises_no_alarm_and_changes_nothing(value):
    def program():
        model = UNet(3, 1, 2, (16, 32, 64), (2, 2), num_res_units=2, norm="batch", dropout=0.1 * bool(value))
        output = model(torch.full((2, 1, 32, 32, 32), value))
        output.square().mean().backward()
        return output, gradient(model), model.state_dict(), torch.get_rng_state()

    found, report = patched(program, check=True)
    assert (report.beyond_rounding, list(report.differences)) == ([], ["UNet"])
    torch.testing.assert_close(found, patched(program)[0], rtol=0, atol=0)


@pytest.mark.parametrize("build", [network, lambda: torch.jit.script(Functional())], ids=["fused", "scripted"])
@pytest.mark.parametrize("op", ["convolution", "norm"])
def test_a_check_finds_a_wrong_gradient(monkeypatch, op, build):
    cpu = pytest.importorskip(f"fastcore._ops.{op}.cpu")
    real = cpu.backward
    monkeypatch.setattr(cpu, "backward", lambda *args: [each if each is None else 1.01 * each for each in real(*args)])
    assert len(patched(lambda: build()(images()), check=True)[1].beyond_rounding) == 1


@pytest.mark.parametrize("kernel", [None, "attention_gradients", "layer_norm_gradients", "multiply"])
def test_a_check_covers_a_transformers_ops(monkeypatch, kernel):
    if not select.extension() or select.extension().isa() == "baseline":
        pytest.skip("they are replaced only with AVX2")
    real = kernel and getattr(select.extension(), kernel)

    def spoiled(*args):
        real(*args)
        result = args[5 if kernel == "layer_norm_gradients" else 2]
        (result[2] if kernel == "attention_gradients" else result).mul_(1.01)

    if kernel:
        monkeypatch.setattr(select.extension(), kernel, spoiled)
    model, image = BasicLayer(12, 2, 3, (3, 3, 3), [0.0, 0.0], qkv_bias=True), torch.randn(1, 12, 5, 6, 7)
    with replacing_small_transformers():
        report = patched(lambda: model(image), check=True)[1]
    assert (report.beyond_rounding, list(report.differences)) == (["BasicLayer"] * bool(kernel), ["BasicLayer"])
