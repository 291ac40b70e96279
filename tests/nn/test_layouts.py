"""A convolution's output has the layout that torch gives it, whichever of its tensors is channels-last."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.networks.nets import AutoencoderKL
from torch import nn

from fastcore._compat import convolution_layout
from fastcore.nn import explain
from tests.nn.networks import accelerated_copy, assert_same, results
from tests.ops.test_convolution import needs_avx2
from tests.ops.test_groups_and_layouts import among_others, channels_last

pytestmark = needs_avx2


def as_torch_converts(tensor):
    """It differs from `channels_last` along axes of one element."""
    return tensor.to(memory_format=torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d)


LAYOUTS = [torch.clone, channels_last, as_torch_converts, lambda tensor: among_others(tensor, channels_last)]


@st.composite
def layers(draw):
    axes, transposed, taps = draw(st.integers(2, 3)), draw(st.booleans()), draw(st.sampled_from([3, 3, 3, 1, 4, 5]))
    inputs, outputs, groups = draw(
        st.sampled_from([(32, 32, 1), (64, 64, 1), (1, 32, 1), (32, 1, 1), (64, 64, 2), (32, 32, 32)])
    )
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    stride, dilation = draw(st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 2)]))
    size = [draw(st.sampled_from([1, 9, 12] if taps in (1, 3) and dilation == 1 else [9, 12])) for _ in range(axes)]
    layer = kind(inputs, outputs, taps, stride, min(taps - 1, 1), groups=groups, dilation=dilation)
    return layer, (draw(st.integers(1, 2)), inputs, *size)


@settings(max_examples=120)
@given(
    layer=layers(),
    layouts=st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS[:3])),
    has_onednn=st.sampled_from([True, True, True, False]),
)
def test_any_layer_has_torchs_strides_and_values(monkeypatch, layer, layouts, has_onednn):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", has_onednn)
    (stock, shape), (lay_input, lay_weight) = layer, layouts
    stock.weight.data, input = lay_weight(stock.weight.data), lay_input(torch.randn(shape))
    found, expected = results(accelerated_copy(stock), input), results(stock, input)
    assert found["output"].stride() == expected["output"].stride()
    assert found["weight"].squeeze().stride() == expected["weight"].squeeze().stride()
    for name, right in expected.items():
        assert (found[name] - right).norm() <= 1e-4 * max(right.norm(), 10)


@pytest.mark.parametrize("is_known", [True, False])
def test_it_is_replaced_only_if_torch_tells_the_layout(monkeypatch, is_known):
    monkeypatch.setattr(convolution_layout, "_WHY_UNKNOWN", convolution_layout._WHY_UNKNOWN if is_known else "a reason")
    model = accelerated_copy(nn.Sequential(nn.Conv2d(64, 64, 3, padding=1)).to(memory_format=torch.channels_last))
    reason = explain(model, torch.randn(2, 64, 16, 16)).layers[0].reason
    assert reason.startswith("Winograd kernel" if is_known else "it may be channels-last")


def test_an_autoencoder_whose_attention_turns_it_channels_last():
    stock = AutoencoderKL(2, 1, 1, 1, (32, 64), (False, True), norm_num_groups=8)
    ours, input = accelerated_copy(stock), torch.randn(2, 1, 24, 24)
    found, expected = (results(model, input, lambda x, model=model: model(x)[0]) for model in (ours, stock))
    assert_same(found["output"], expected["output"])
    assert (found["input"] - expected["input"]).norm() < 1e-4 * expected["input"].norm()
    last = [row for row in explain(ours, input).layers if row.name.endswith("conv2.conv")][-1]
    assert last.reason.startswith("Winograd kernel")


def test_elu_gives_one_channel_torchs_strides():
    stock, input = nn.Sequential(nn.ELU()), channels_last(torch.randn(2, 1, 200, 200))
    assert accelerated_copy(stock)(input).stride() == stock(input).stride()
