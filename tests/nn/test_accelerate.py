"""What users do with a model, and what `accelerate` must therefore leave working."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.networks.blocks import ResidualUnit, UnetBasicBlock
from monai.networks.nets import DenseNet
from torch import nn

from fastcore import backend as backends
from fastcore._targets.torch.networks import plan, tokens
from fastcore.nn import accelerate, restore
from tests.nn.networks import NETWORKS, accelerated_copy, assert_same, chain, image, norms_run, results
from tests.ops.test_convolution import needs_avx2


def assert_like_stock(stock, calls, fused, input=None):
    ours, input = accelerated_copy(stock), image() if input is None else input
    assert_same(results(ours, input), results(stock, input))
    assert norms_run(calls) == fused


def test_the_model_and_its_parameters_stay_the_same_objects(calls):
    model, input = chain(nn.BatchNorm3d), image()
    stock, before, text = copy.deepcopy(model), model.state_dict(keep_vars=True), repr(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01, momentum=0.9) for each in (model, stock)]
    assert accelerate(accelerate(model)) is model
    for _ in range(2):
        for each, optimizer in zip((model, stock), optimizers, strict=True):
            optimizer.zero_grad()
            each(input).square().mean().backward()
            optimizer.step()
    assert norms_run(calls) == 2
    after = model.state_dict(keep_vars=True)
    assert [(key, id(value)) for key, value in after.items()] == [(key, id(value)) for key, value in before.items()]
    assert all(p.is_contiguous() and p.grad.is_contiguous() for p in model.parameters())
    assert repr(model) == text
    assert_same(model.state_dict(), stock.state_dict())


def test_restore_leaves_no_trace(calls):
    stock, input = chain(), image()
    model = restore(accelerated_copy(stock))
    assert [vars(module).keys() for module in model.modules()] == [vars(module).keys() for module in stock.modules()]
    assert torch.equal(model(input), stock(input))
    assert calls == []


@pytest.mark.parametrize("function", [accelerate, restore])
@pytest.mark.parametrize(("model", "words"), [(nn.Conv3d, "the class Conv3d"), ({}, "a dict")])
def test_only_a_module_is_taken(function, model, words):
    with pytest.raises(TypeError, match=f"got {words}"):
        function(model)


def test_a_copy_stays_accelerated_and_has_its_own_weights(calls):
    model, input = accelerate(chain()), image()
    twin, expected = copy.deepcopy(model), model(input)
    nn.init.zeros_(model[0].weight)
    assert torch.equal(twin(input), expected)
    assert norms_run(calls) == 2


def test_a_pickle_is_the_stock_models(calls):
    class WithoutFastcore(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("fastcore")
            return super().find_class(module, name)

    stock, input, file = chain(), image(), io.BytesIO()
    model = accelerated_copy(stock)
    model(input)
    torch.save(model, file)
    assert b"fastcore" not in file.getvalue()
    assert torch.equal(WithoutFastcore(io.BytesIO(pickle.dumps(model))).load()(input), stock(input))
    assert norms_run(calls) == 1


def test_a_deleted_model_and_its_graph_are_freed_without_the_collector():
    model, input = accelerate(chain()), image()
    gc.disable()
    try:
        output = model(input)
        references = [weakref.ref(each) for each in (model, model[0], input, output)]
        del model, input, output
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


NORM_LAYERS = [
    lambda: nn.InstanceNorm2d(4),
    lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True, momentum=0.3),
    lambda: nn.BatchNorm2d(4, momentum=None),
    lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False, eps=0.1),
    lambda: nn.GroupNorm(2, 4),
]
OTHER_LAYERS = [
    lambda: nn.ReLU(inplace=True),
    lambda: nn.LeakyReLU(0.3),
    lambda: nn.PReLU(4, -0.5),
    lambda: nn.Dropout(0.3),
    nn.Identity,
    nn.Tanh,
    lambda: nn.Conv2d(4, 4, 3, padding=1),
    lambda: nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect", groups=2),
    lambda: nn.ConvTranspose2d(4, 4, 2, bias=False),
    lambda: ResidualUnit(2, 4, 4, subunits=1, norm=None, act="relu"),
    lambda: ResidualUnit(2, 4, 4, subunits=1, last_conv_only=True),
]


@given(
    makers=st.lists(st.sampled_from(NORM_LAYERS * 2 + OTHER_LAYERS), min_size=1, max_size=6),
    cut=st.integers(0, 6),
    modes=st.lists(st.booleans(), min_size=2, max_size=2),
    seed=st.integers(0, 2**31),
)
def test_any_sequence_of_layers(calls, makers, cut, modes, seed):
    torch.manual_seed(seed)
    layers = [layer for make in makers for layer in [nn.Identity(), make()]]
    layers = [
        nn.ReLU() if type(layer) is nn.ReLU and type(before) in (nn.Tanh, nn.ReLU) else layer  # stock could not
        for before, layer in zip([None, None, *layers], layers, strict=False)
    ]
    stock = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Sequential(*layers[:cut]), nn.Sequential(*layers[cut:]))
    ours, input = accelerated_copy(stock), torch.randn(2, 2, 5, 7)
    for training in modes:
        assert_same(results(ours.train(training), input), results(stock.train(training), input))
        assert norms_run(calls) == sum(make in NORM_LAYERS for make in makers)
    with torch.no_grad():
        assert_same(ours.eval()(input), stock.eval()(input))
    calls.clear()


@pytest.mark.parametrize(
    ("options", "is_folded"),
    [({}, True), ({"kernel_size": (1, 3, 5), "bias": False}, True), ({"dilation": 2}, False), ({"subunits": 2}, False)],
)
def test_a_shortcut_around_one_convolution_joins_its_kernel(options, is_folded):
    stock, input = ResidualUnit(3, 2, 2, **{"subunits": 1, "last_conv_only": True} | options), image()
    ours = accelerated_copy(stock)
    assert_same(results(ours, input), results(stock, input))
    assert ("Convolution" in ours(input).grad_fn.name()) == is_folded
    with torch.autocast("cpu"):  # in which the sum keeps the input's precision
        assert ours(input).dtype == stock(input).dtype == torch.float32


def test_the_callers_gradient_is_left_alone(calls):
    model = accelerate(
        nn.Sequential(chain(), nn.InstanceNorm3d(3), ResidualUnit(3, 3, 3, 1, 3, 1, last_conv_only=True))
    )
    for part in (model, model[:2]):
        output = accelerate(part)(image())
        gradient = torch.randn_like(output)
        before = gradient.clone()
        output.backward(gradient)
        assert torch.equal(gradient, before)
    assert norms_run(calls) == 4


def test_on_each_backend(backend):
    stock, input = chain().to(backend.device), image().to(backend.device)
    assert_same(results(accelerated_copy(stock), input), results(stock, input))
    assert backend.ran().count("normalize") == 2  # the second is in place of the convolution's saved input


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_the_input_is_left_alone(calls, mode):
    stock, input = nn.Sequential(nn.Identity(), nn.GroupNorm(1, 2), nn.ReLU(), ResidualUnit(3, 2, 2)), image()
    ours, before = accelerated_copy(stock), input.clone()
    with mode():
        assert_same(ours(input), stock(input))
    assert torch.equal(input, before)
    assert norms_run(calls) == 3


@pytest.mark.parametrize("frozen", [(0,), (1,), (0, 1, 2), (3,), (0, 1, 2, 3)])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.PReLU])
def test_frozen_parameters(calls, frozen, activation):
    stock, input = chain(activation=activation), image()
    for index in frozen:
        stock[index].requires_grad_(False)
    assert_like_stock(stock, calls, 1)
    ours = accelerated_copy(stock)
    assert ours(input).requires_grad == stock(input).requires_grad


def test_a_frozen_batch_norm_keeps_its_statistics(calls):
    stock = chain(nn.BatchNorm3d)
    stock[1].track_running_stats = False
    assert_like_stock(stock, calls, 1)
    assert_like_stock(stock.eval(), calls, 1)


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_sees_and_changes_what_it_would(calls, index, kind):
    stock, input = chain(), image()
    ours, seen = accelerated_copy(stock), []

    def hook(module, first, *rest):
        seen.append([first[0].clone(), *(each[0].clone() for each in rest)])
        return rest[0] * 2 if kind == "forward_hook" else (first[0] * 2,)

    handles = [getattr(model[index], f"register_{kind}")(hook) for model in (ours, stock)]
    assert_same(results(ours, input), results(stock, input))
    assert_same(*seen)
    assert norms_run(calls) == 1
    handles[0].remove()
    ours(input)
    assert norms_run(calls) == 1


def test_a_global_hook_sees_every_module():
    model, seen = accelerate(chain()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(image())
    assert seen == [*model, model]


def test_layers_may_be_swapped_or_patched_afterwards(calls):
    class Doubled(nn.PReLU):
        def forward(self, input):
            return 2 * super().forward(input)

    stock, input = nn.Sequential(chain(), UnetBasicBlock(3, 3, 3, 3, 1, "instance")), image()
    ours = accelerated_copy(stock)
    for model in (ours, stock):
        model[0][2] = Doubled()
        model[1].lrelu.forward = torch.sin
    assert_same(results(ours, input), results(stock, input))
    assert norms_run(calls) == 3


def test_a_patched_class_runs_its_patch(calls, monkeypatch):
    stock = UnetBasicBlock(3, 2, 3, 3, 1, "instance")
    ours, input = accelerated_copy(stock), image()
    monkeypatch.setattr(UnetBasicBlock, "forward", lambda self, x: self.norm1(self.conv1(x)).sin())
    assert_same(results(ours, input), results(stock, input))


@pytest.mark.parametrize("wrap", [nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm])
def test_a_reparametrized_convolution(calls, wrap):
    stock, input = chain(), image()
    ours = accelerated_copy(stock)
    for model in (ours, stock):
        torch.manual_seed(0)
        wrap(model[3])
    assert_same(results(copy.deepcopy(ours), input), results(stock, input))
    assert norms_run(calls) == 1


def test_threads_may_share_a_model(calls):
    model, inputs = accelerate(chain()), [image() for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(model, inputs), map(model, inputs)))


@pytest.mark.parametrize(
    ("change", "input"),
    [
        (nn.Module.double, lambda: image().double()),
        (lambda model: model.to("meta"), lambda: image().to("meta")),
    ],
    ids=["float64", "meta"],
)
def test_other_input_is_left_to_torch(calls, change, input):
    stock, input = change(chain()), input()
    torch.testing.assert_close(accelerated_copy(stock)(input), stock(input), rtol=0, atol=0)
    assert calls == []


def test_input_without_a_batch_axis(calls):
    stock, input = chain(), image()[0]
    assert_same(results(accelerated_copy(stock), input), results(stock, input))


@pytest.mark.parametrize("shape", [(2, 3, 5, 6, 7), (2, 2, 1, 1, 1), (2, 2, 5), (0, 2, 5, 6, 7)])
def test_bad_input_gets_torchs_error(calls, shape):
    stock, messages = chain(), []
    for model in (accelerated_copy(stock), stock):
        with pytest.raises((RuntimeError, ValueError, IndexError)) as caught:
            model(torch.zeros(shape))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(4), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)], ids=str)
@pytest.mark.parametrize(
    "lay", [lambda x: x.contiguous(memory_format=torch.channels_last), lambda x: x.mT, lambda x: x[..., ::2]]
)
@pytest.mark.parametrize(
    "wrap", [lambda norm: norm, lambda norm: nn.Sequential(norm, nn.ReLU())], ids=["alone", "fused"]
)
def test_the_output_has_torchs_strides(norm, lay, wrap):
    stock, input = wrap(copy.deepcopy(norm)), lay(torch.randn(2, 4, 6, 6))
    torch.testing.assert_close(accelerated_copy(stock)(input), stock(input), check_stride=True)


def test_small_inputs_are_left_to_torch(calls, default_sizes):
    assert_like_stock(chain(), calls, 0)
    accelerate(chain())(torch.randn(1, 2, 24, 24, 24))
    assert norms_run(calls) == 1


@needs_avx2
@pytest.mark.parametrize("samples", [1, 2])
def test_a_batch_of_single_voxels_is_never_small(calls, default_sizes, samples):
    stock, input = nn.Sequential(nn.Conv2d(32, 4, 1), nn.SiLU(), nn.Conv2d(4, 32, 1)), torch.randn(samples, 32, 1, 1)
    torch.testing.assert_close(results(accelerated_copy(stock), input), results(stock, input), check_stride=True)
    assert calls.count(("cpp", "forward")) == 2 * (samples > 1)


@needs_avx2
@pytest.mark.parametrize(("rows", "outputs", "is_ours"), [(1, 2048, False), (2, 1024, True), (8, 256, False)])
def test_a_linear_layer_of_few_rows_needs_many_weights(calls, default_sizes, monkeypatch, rows, outputs, is_ours):
    monkeypatch.setattr(tokens, "why_no_products", lambda rows: None)
    tokens.take_products()
    stock, input = nn.Sequential(nn.Linear(2048, outputs)), torch.randn(rows, 2048)
    assert_same(results(accelerated_copy(stock), input), results(stock, input))
    assert (("cpp", "multiply") in calls) == is_ours


def test_a_classifier_of_one_small_image_is_left_to_torch(calls, default_sizes):
    stock, input = DenseNet(2, 1, 2, block_config=(2,)).eval(), torch.randn(1, 1, 64, 64)
    ours = accelerated_copy(stock)
    assert torch.equal(ours(input), stock(input))
    assert calls == []
    ours(input.repeat(8, 1, 1, 1))
    assert norms_run(calls) > 0


def test_an_idle_part_runs_as_stock_until_the_input_changes_or_it_is_tried_again(calls, default_sizes, monkeypatch):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.large, self.small, self.shared, self.side = chain(), chain(), chain(), 5

        def forward(self, input):
            corner = input[..., : self.side, : self.side, : self.side].contiguous()
            return [self.large(input), self.small(corner), self.shared(input), self.shared(corner)]

    def plans_read(input):
        roots.clear()
        assert_same(ours(input), stock(input))
        return [name for name, child in ours.named_children() if child in roots]

    stock, input, roots, read = Two(), torch.randn(1, 2, 24, 24, 24), [], plan.read
    ours = accelerated_copy(stock)
    monkeypatch.setattr(plan, "read", lambda root, *rest: roots.append(root) or read(root, *rest))
    assert [plans_read(input) for _ in range(2)] == [["large", "small", "shared"], ["large", "shared"]]
    assert "small" in plans_read(input := input.view(1, 2, 12, 48, 24))
    stock.side = ours.side = 48
    assert ["small" in plans_read(input) for _ in range(62)] == [False] * 60 + [True] * 2


def test_a_bare_plan_gives_stocks_bits():
    for name in ("UNet", "DenseNet121"):
        make, shape = NETWORKS[name]
        model, input = make().eval(), torch.randn(shape)
        bare, modules, _ = plan.read(model, set(), is_bare=True)
        assert torch.equal(bare.run(0, modules, input), model(input))


def test_a_backend_forced_for_a_gpu_leaves_a_cpu_model_to_torch(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    stock, input = chain(), image()
    with backends.use("cuda"):
        assert torch.equal(accelerated_copy(stock)(input), stock(input))
