"""MONAI's attention blocks, linear layers and layer norms give stock's results when they are accelerated."""

import pytest
import torch
from monai.data import MetaTensor
from monai.networks import nets
from monai.networks.blocks import CrossAttentionBlock, SABlock
from monai.networks.nets.swin_unetr import BasicLayer, WindowAttention
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fastcore._ops import select
from fastcore._targets.torch.networks import elementwise
from fastcore.nn import explain
from tests.nn.networks import accelerated_copy, assert_same, results, saved_bytes
from tests.ops import test_pooling as pooling_tests
from tests.ops.test_convolution import needs_avx2

pytestmark = needs_avx2

TOKENS = 4, 27, 12
MASK = (torch.rand(2, 27, 27, generator=torch.Generator().manual_seed(0)) > 0.7) * -100.0


class Calling(nn.Module):
    def __init__(self, block, **keywords):
        super().__init__()
        self.block, self.keywords = block, keywords

    def forward(self, input):
        return self.block(input, **self.keywords).mul_(2)


@pytest.fixture
def ran(monkeypatch):
    """The names of the kernels that have run forwards."""
    names = []
    for name in ("attention", "layer_norm", "multiply"):
        real = getattr(select.extension(), name)
        monkeypatch.setattr(select.extension(), name, lambda *a, real=real, name=name: names.append(name) or real(*a))
    return names


def window(**options):
    return Calling(WindowAttention(12, 3, (3, 3, 3), True, **options), mask=MASK)


def hooked(model, name):
    model.get_submodule(name).register_forward_hook(lambda _, inputs, output: output * 0.5)
    return model


def swin(**options):
    return BasicLayer(12, 2, 3, (3, 3, 3), [0.0, 0.0], qkv_bias=True, **options)


def diffusion():
    options = {"num_head_channels": 4, "norm_num_groups": 2}
    model = nets.DiffusionModelUNet(2, 1, 1, 1, (4, 8), (False, True), **options)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)  # MONAI starts the last layers at zero
    return Calling(model, timesteps=torch.tensor([3, 50]))


# Each model, its input's shape, and whether its attention is replaced.
MODELS = {
    "window": (window, TOKENS, True),
    "small window": (lambda: Calling(WindowAttention(12, 3, (7, 7)), mask=None), TOKENS, True),
    "self": (lambda: SABlock(12, 3, qkv_bias=True), TOKENS, True),
    "separate": (lambda: SABlock(12, 2, dim_head=5, use_combined_linear=False), TOKENS, True),
    "changed in place": (lambda: Calling(SABlock(12, 1, include_fc=False)), TOKENS, True),
    "cross": (lambda: Calling(CrossAttentionBlock(12, 3), context=torch.randn(4, 19, 12)), TOKENS, True),
    "no context": (lambda: CrossAttentionBlock(12, 3), TOKENS, True),
    "dropout in eval": (lambda: SABlock(12, 3, 0.5).eval(), TOKENS, True),
    "output dropout": (lambda: window(proj_drop=0.5), TOKENS, True),
    "hooked projection": (lambda: hooked(window(), "block.qkv"), TOKENS, True),
    "Swin": (swin, (1, 12, 5, 6, 7), True),
    "diffusion": (diffusion, (2, 1, 8, 12), True),
    "checkpointed": (lambda: swin(use_checkpoint=True), (1, 12, 5, 6, 7), True),
    "dropout": (lambda: SABlock(12, 3, 0.5), TOKENS, False),
    "window dropout": (lambda: window(attn_drop=0.5), TOKENS, False),
    "hooked block": (lambda: hooked(window(), "block"), TOKENS, False),
    "hooked softmax": (lambda: hooked(window(), "block.softmax"), TOKENS, False),
    "hooked dropout": (lambda: hooked(SABlock(12, 3), "drop_weights"), TOKENS, False),
    "causal": (lambda: SABlock(12, 3, causal=True, sequence_length=27), TOKENS, False),
    "masked": (lambda: Calling(SABlock(12, 3), attn_mask=torch.rand(4, 27) > 0.3), TOKENS, False),
    "shared context": (lambda: Calling(CrossAttentionBlock(12, 3), context=torch.randn(1, 19, 12)), TOKENS, False),
    "flash": (lambda: SABlock(12, 3, use_flash_attention=True), TOKENS, False),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_block_gives_stocks_results(ran, name):
    make, shape, is_replaced = MODELS[name]
    stock, input = make(), torch.randn(shape)
    found, expected = results(accelerated_copy(stock), input), results(stock, input)
    assert_same(found, expected)
    assert found["output"].stride() == expected["output"].stride()
    assert ("attention" in ran) == is_replaced
    assert "multiply" in ran


def test_the_scores_are_stored_only_if_they_are_asked_for():
    stock, input = SABlock(12, 3, save_attn=True), torch.randn(1, 200, 12)
    model = accelerated_copy(stock)
    assert_same((model(input), model.att_mat), (stock(input), stock.att_mat))
    model.save_attn = False
    assert saved_bytes(model, input) < stock.att_mat.nbytes / 4


@pytest.mark.parametrize("name", ["window", "self", "separate", "cross"])
@pytest.mark.parametrize("is_batch", [False, True])
def test_metadata_is_stocks(ran, name, is_batch):
    stock, input = MODELS[name][0](), MetaTensor(torch.randn(TOKENS), meta={"name": list("abcd")})
    if is_batch:
        input.affine, input.is_batch = torch.eye(4).repeat(4, 1, 1), True
    found, expected = accelerated_copy(stock)(input), stock(input)
    assert_same(found.as_tensor(), expected.as_tensor())
    assert (found.meta["name"], found.is_batch) == (expected.meta["name"], expected.is_batch)
    assert "attention" in ran


@pytest.mark.parametrize("name", ["window", "changed in place", "cross", "checkpointed"])
def test_under_autocast_it_is_as_close_to_float32_as_stock(ran, name):
    stock, input = MODELS[name][0](), torch.randn(MODELS[name][1])
    found, expected = (results(m, input, torch.autocast("cpu")(m.__call__)) for m in (accelerated_copy(stock), stock))
    assert "attention" in ran
    assert {key: value.dtype for key, value in found.items()} == {key: value.dtype for key, value in expected.items()}
    exact = results(stock, input)
    for key in ("output", "input"):
        assert (found[key] - exact[key]).norm() <= 1.5 * (expected[key] - exact[key]).norm()


def test_float64_is_stocks():
    stock, input = window(), torch.randn(TOKENS)
    assert_close(accelerated_copy(stock.double())(input.double()), stock(input.double()), rtol=0, atol=0)


def test_a_checkpoint_may_recompute_our_ops_with_torchs(ran):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Parameter(torch.randn(7, 12)), nn.Parameter(torch.randn(5, 7))

        def layers(self, input):
            hidden = nn.functional.linear(input, self.first, self.first[:, 0])
            return nn.functional.linear(nn.functional.layer_norm(hidden, [7], *self.second[:2]), self.second)

        def forward(self, input):
            return checkpoint(self.layers, input, use_reentrant=False)

    stock, input = Checkpointed(), torch.randn(TOKENS)
    assert_same(results(accelerated_copy(stock), input), results(stock, input))
    assert ran[:3] == ["multiply", "layer_norm", "multiply"]


def test_scaled_and_broadcast_products_are_torchs(ran):
    class Products(nn.Linear):
        def forward(self, input):
            return torch.addmm(self.bias, input, self.weight, beta=2, alpha=3) + torch.addmm(input, input, self.weight)

    stock, input = Products(12, 12), torch.randn(9, 12)
    assert_same(results(accelerated_copy(stock), input), results(stock, input))
    assert not ran


@pytest.mark.parametrize(
    ("shifts", "dims", "is_ours"),
    [((-3, 2, 9), (1, 2, 3), True), ((0, 5), (3, 1), True), ((1, 2), (1, 1), False), ((1, 2), (-1, 1), False)],
)
def test_a_roll_is_copied_once(monkeypatch, shifts, dims, is_ours):
    monkeypatch.setattr(elementwise, "MIN_ROLL_ELEMENTS", 1)
    stock, input = pooling_tests.Calling(lambda x: x.roll(shifts, dims)), torch.randn(1, 5, 6, 7, 3)
    assert_close(results(accelerated_copy(stock), input), results(stock, input), rtol=0, atol=0, check_stride=True)
    assert (accelerated_copy(stock)(input.requires_grad_()).grad_fn.name() == "_RollBackward") == is_ours


def test_explain_names_each_op():
    model = accelerated_copy(nn.Sequential(nn.LayerNorm(12), SABlock(12, 3), SABlock(12, 3, 0.1)))
    rows = {row.name: (row.replaced, row.reason) for row in explain(model, torch.randn(TOKENS)).layers}
    assert rows["0"] == (True, "layer norm op")
    assert rows["1"] == (True, "attention that stores no scores")
    assert rows["1.qkv"] == (True, "matrix product")
    assert rows["2"] == (False, "its dropout is active, or has hooks")
    assert {"0", "1", "1.qkv"} <= {row.name for row in explain(model).layers if row.replaced}
