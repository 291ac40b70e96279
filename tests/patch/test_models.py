import copy
import gc
import io
import weakref

import pytest
import torch
from monai.data import MetaTensor
from monai.losses import DiceLoss
from monai.networks import nets
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastcore import patch
from tests.nn.networks import norms_run, replacing_small_layers
from tests.patch.comparing import patched, same_as_stock

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
NETWORKS = {
    "AttentionUnet": (2, 1, 2, (4, 8, 8), (2, 2)),
    "AutoEncoder": (2, 1, 1, (4, 8), (2, 2)),
    "BasicUNet": (2, 1, 2, (4, 4, 4, 4, 4, 4)),
    "BasicUNetPlusPlus": (2, 1, 2, (4, 4, 4, 4, 4, 4)),
    "DenseNet": (2, 1, 2, 4, 4, (1, 2)),
    "DynUNet": (2, 1, 2, [3, 3, 3], [1, 2, 2], [2, 2], [4, 8, 8]),
    "HighResNet": (2, 1, 2),
    "MedNeXt": (2, 4, 1, 2),
    "Regressor": ((1, 32, 32), (3,), (4, 8), (2, 2)),
    "ResNet": ("basic", [1, 1, 1, 1], [4, 4, 8, 8], 2, 1),
    "SegResNet": (2, 8, 1, 2, 0.1),
    "SegResNetDS": (2, 4, 1, 2),
    "UNETR": (1, 2, 32, 4, 12, 12, 2, "conv", "instance", True, True, 0.0, 2),
    "UNet": (2, 1, 2, (4, 8, 8), (2, 2), 3, 3, 2),
    "VarAutoEncoder": (2, (1, 32, 32), 1, 2, (4, 8), (2, 2)),
}


@pytest.fixture(autouse=True)
def small_layers_are_replaced_too():
    with replacing_small_layers():
        yield


class Handwritten(nn.Module):
    def __init__(self, use=lambda block, x: block(x)):
        super().__init__()
        self.first, self.use, self.calls = nn.Conv3d(1, 4, 3, padding=1), use, 0
        self.block = nn.Sequential(nn.Conv3d(4, 4, 3, padding=1), nn.BatchNorm3d(4), nn.ReLU(), nn.Dropout())

    def forward(self, x):
        self.calls += 1
        x = self.first(x)
        return x + self.use(self.block, x)


def training(build, shape=(2, 1, 6, 6, 6), wrap=torch.clone):
    def program():
        model, results = build(), []
        for _ in range(2):
            output = model(wrap(torch.rand(shape)))
            (output if torch.is_tensor(output) else output[0]).square().mean().backward()
            results.append(output)
        gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        return results, gradients / gradients.abs().max(), dict(model.state_dict()), getattr(model, "calls", 0)

    return program


@pytest.mark.parametrize("name", NETWORKS)
def test_monais_networks(calls, name):
    program = training(lambda: getattr(nets, name)(*NETWORKS[name]), (2, 1, 32, 32), MetaTensor)
    assert same_as_stock(program, 5e-3).replaced == {name: 2}
    assert "cpp" in {backend for backend, _ in calls}


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("is_reentrant", [None, False, True])
def test_a_handwritten_network_with_and_without_checkpoints(calls, check, is_reentrant):
    uses = [] if is_reentrant is None else [lambda block, x: checkpoint(block, x, use_reentrant=is_reentrant)]
    report = same_as_stock(training(lambda: Handwritten(*uses)), 1e-4, check=check)
    assert report.replaced == {"Handwritten": 2}
    assert list(report.differences) == ["Handwritten"] * check
    assert "cpp" in {backend for backend, _ in calls}


@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda model: torch.jit.trace(model, torch.rand(2, 1, 6, 6, 6)),
        lambda model: torch.export.export(model, (torch.rand(2, 1, 6, 6, 6),)).module(),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
    ],
    ids=["script", "fx", "trace", "export", "compile"],
)
def test_a_network_that_has_run_can_be_converted(convert):
    def program():
        model, image = nets.UNet(3, 1, 2, (4, 8), (2,), norm="batch").eval(), torch.rand(2, 1, 6, 6, 6)
        return model(image), convert(model)(image)

    same_as_stock(program, 1e-4, check=True)


def test_a_compiled_training_step_has_the_graphs_that_it_has_without_the_patch():
    def program():
        model, graphs = Handwritten().eval(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @torch.compile(backend=lambda graph, inputs: graphs.append(len(graph.graph.nodes)) or graph)
        def step(image):
            DiceLoss(sigmoid=True)(model(image), torch.ones(2, 4, 6, 6, 6)).backward()
            optimizer.step()

        torch.compiler.reset()
        step(torch.rand(2, 1, 6, 6, 6))
        return graphs, dict(model.state_dict())

    assert same_as_stock(program).replaced == {}


def test_a_network_in_a_wrapper_is_listed_once():
    def program():
        model, image = Handwritten(), torch.rand(2, 1, 6, 6, 6)
        for outermost in (nn.DataParallel(model), model, nn.Sequential(model)):
            outermost(image)

    assert patched(program)[1].replaced == {"Handwritten": 3}


def test_lazy_and_added_layers_are_found(calls):
    patch.install()
    model = nn.Sequential(nn.LazyConv2d(4, 3), nn.ReLU())
    model(torch.rand(1, 1, 8, 8))
    model.append(nn.GroupNorm(2, 4))
    model(torch.rand(1, 1, 8, 8))
    assert (calls.count(("cpp", "forward")), norms_run(calls)) == (2, 1)


def test_the_report_says_which_layers_are_left():
    def program():
        model = Handwritten()
        model.first.dilation = 2
        model(torch.rand(2, 1, 6, 6, 6))

    assert patched(program)[1].fallbacks == {"Handwritten": ["1 convolution left to torch: it is dilated"]}


def test_a_network_that_hides_the_method_modules_still_runs():
    def build():
        model = Handwritten()
        model.modules = []
        return model

    same_as_stock(training(build), 1e-4)


def test_a_saved_network_does_not_name_fastcore_and_is_accelerated_when_loaded():
    patch.install()
    model, file = nets.UNet(2, 1, 2, (4, 8), (2,)), io.BytesIO()
    model(torch.rand(1, 1, 8, 8))
    torch.save([model, copy.deepcopy(model)], file)
    assert b"fastcore" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0]
    loaded(torch.rand(1, 1, 8, 8))
    assert patch.report().replaced == {"UNet": 2}


def test_uninstalling_restores_a_network_and_the_patch_keeps_none_alive(calls):
    patch.install()
    model, dropped = Handwritten(), Handwritten()
    for each in (model, dropped):
        each(torch.rand(2, 1, 6, 6, 6))
    reference = weakref.ref(dropped)
    gc.disable()
    try:
        del dropped, each
        assert reference() is None
    finally:
        gc.enable()
    patch.uninstall()
    calls.clear()
    model(torch.rand(2, 1, 6, 6, 6))
    assert calls == []
