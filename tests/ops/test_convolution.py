"""The convolution and its gradients equal torch's in float64, and the table chooses their kernels."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fastcore._ops import select
from fastcore._ops.convolution import convolve, cpu, reference, table
from fastcore._ops.convolution.spec import OUTPUT, Geometry, Layer
from tests.faults.case import FaultCase
from tests.faults.memory import layouts, on_each_isa, on_the_best_isa
from tests.support import using_threads

SAME = Geometry((1, 1, 1), (1, 1, 1), False, (0, 0, 0))
VALID = SAME._replace(padding=(0, 0, 0))
DOWN = SAME._replace(stride=(2, 2, 2))
UP = Geometry((2, 2, 2), (1, 1, 1), True, (1, 1, 1))
ENTRY_POINTS = ["convolve", "convolution_weight_gradient", "convolution_bias_gradient"]

needs_avx2 = pytest.mark.skipif(
    not select.extension() or "avx2" not in select.extension().supported_isas(), reason="torch runs every layer here"
)


def by_torch(input, weight, bias, geometry):
    return torch.convolution(input, weight, bias, *geometry.torch_arguments())


def routed(input, weight, bias, geometry):
    kernels = table.choose(input, weight, bias, geometry).kernels
    return convolve(input, weight, bias, geometry, kernels) if kernels else by_torch(input, weight, bias, geometry)


def sample(shape, outputs, kernel, geometry):
    """An input, a weight, a bias and the output's gradient."""
    weight = torch.randn(*((shape[1], outputs) if geometry.transposed else (outputs, shape[1])), *kernel)
    return torch.randn(shape), weight, torch.randn(outputs), torch.randn(geometry.output_shape(shape, weight.shape))


def with_gradients(function, tensors, geometry):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    output = function(*leaves, geometry)
    return [output.detach(), *torch.autograd.grad(output, leaves, tensors[3])]


def in_float64(tensors, geometry):
    return with_gradients(by_torch, [tensor.double() for tensor in tensors], geometry)


def spy_on(monkeypatch, names):
    """A list that grows by the name of each of these functions of the extension when it is called."""
    called = []
    for name in names:
        real = getattr(select.extension(), name)
        monkeypatch.setattr(select.extension(), name, lambda *a, real=real, name=name: (called.append(name), real(*a)))
    return called


def assert_near(found, expected):
    for ours, exact in zip(found, expected, strict=True):
        assert_close(ours.double(), exact, rtol=0, atol=3e-6 * max(exact.abs().max().item(), 1))


# Unpadded, since torch's own paths disagree on whether the padding's zeros meet an infinite weight.
FAULT_CASE = FaultCase(
    lambda n: list(sample((2, 2, 4, 4, n + 2), 8, (3, 3, 3), VALID)),
    lambda *tensors: with_gradients(convolve, tensors, VALID),
    large=600,
)


@st.composite
def layers(draw):
    """The input's shape, the output's channels, the kernel's size and the geometry."""
    axes, transposed = draw(st.integers(2, 3)), draw(st.booleans())
    kernel = [draw(st.sampled_from([3, 3, 1, 2, 4, 5, 7])) for _ in range(axes)]
    stride = tuple(draw(st.integers(1, 2)) for _ in kernel)
    padding = tuple(draw(st.integers(0, size - 1)) for size in kernel)
    extra = tuple(draw(st.integers(0, step - 1)) if transposed else 0 for step in stride)
    inputs, outputs = (draw(st.sampled_from([1, 2, 3, 7, 16, 19, 33])) for _ in range(2))
    size = [*(draw(st.integers(1, 7)) for _ in kernel[1:]), draw(st.sampled_from([1, 5, 8, 16, 23, 33]))]
    shape, geometry = (draw(st.integers(1, 3)), inputs, *size), Geometry(stride, padding, transposed, extra)
    assume(min(geometry.output_shape(shape, (1, 1, *kernel))) > 0)
    return shape, outputs, kernel, geometry


@on_each_isa
@settings(max_examples=60)
@given(layer=layers(), lay=st.tuples(layouts, layouts, layouts, layouts), seed=st.integers(0, 2**31))
def test_any_layer_equals_torch_in_float64(backend, layer, lay, seed):
    torch.manual_seed(seed)
    tensors, geometry = sample(*layer), layer[3]
    found = with_gradients(convolve, [layout(tensor) for layout, tensor in zip(lay, tensors, strict=True)], geometry)
    assert backend.ran() == ["forward", "backward"]
    assert all(tensor.is_contiguous() for tensor in found)
    assert_near(found, in_float64(tensors, geometry))


@st.composite
def winograd_layers(draw):
    """Like `layers`, but with three taps, a stride of 1, and mostly enough voxels for Winograd's method."""
    kernel, transposed = draw(st.sampled_from([(3, 3, 3), (3, 3, 3), (1, 3, 3), (3, 3)])), draw(st.booleans())
    padding = tuple(draw(st.integers(0, size - 1)) for size in kernel)
    inputs, outputs = (draw(st.sampled_from([4, 8, 9, 14, 16, 21, 35])) for _ in range(2))
    width = draw(st.sampled_from([3, 7, 15, 16, 17, 33, 48, 195]))
    size = [draw(st.integers(5, 8)), draw(st.integers(6, 9))] if len(kernel) == 3 else [draw(st.integers(30, 33))]
    geometry = Geometry((1,) * len(kernel), padding, transposed, (0,) * len(kernel))
    return (draw(st.integers(1, 2)), inputs, *size, width), outputs, kernel, geometry


@on_each_isa
@settings(max_examples=30)
@given(layer=winograd_layers(), seed=st.integers(0, 2**31))
def test_any_layer_of_three_taps_equals_torch_in_float64(backend, layer, seed):
    torch.manual_seed(seed)
    tensors, geometry = sample(*layer), layer[3]
    assert_near(with_gradients(convolve, tensors, geometry), in_float64(tensors, geometry))
    assert backend.ran() == ["forward", "backward"]


@on_each_isa
@pytest.mark.parametrize("value", [torch.inf, 3e38])
def test_a_huge_value_does_not_turn_into_nan(backend, value):
    input, weight, bias, _ = sample((2, 8, 6, 8, 16), 8, (3, 3, 3), SAME)
    input[1, 2, 3, 2:4, 5], weight = value, weight.abs() / 100  # Winograd adds these two rows
    found, exact = convolve(input, weight, bias, SAME), by_torch(input.double(), weight.double(), bias.double(), SAME)
    assert backend.ran() == ["forward"]
    assert_close(found, exact.float())


# Large enough for several tiles, chunks of input channels and groups of output channels.
LARGE = {
    "thin": ((2, 2, 21, 30, 43), 2, (3, 3, 3), SAME),
    "first": ((2, 1, 33, 32, 48), 16, (3, 3, 3), DOWN),
    "middle": ((1, 16, 15, 16, 24), 14, (3, 3, 3), SAME),
    "wide": ((2, 70, 6, 6, 6), 80, (3, 3, 3), SAME),
    "wide and large": ((2, 130, 8, 8, 9), 70, (3, 3, 3), SAME),
    "beyond the cache": ((1, 8, 21, 34, 50), 9, (3, 3, 3), SAME),
    "down": ((2, 16, 17, 16, 16), 32, (3, 3, 3), DOWN),
    "up": ((2, 40, 7, 8, 9), 32, (3, 3, 3), UP),
    "last": ((1, 32, 10, 12, 16), 2, (3, 3, 3), UP),
    "up without overlap": ((1, 70, 8, 8, 8), 16, (2, 2, 2), Geometry((2, 2, 2), (0, 0, 0), True, (0, 0, 0))),
    "pointwise": ((2, 70, 9, 15, 17), 19, (1, 1, 1), SAME._replace(padding=(0, 0, 0))),
    "five taps": ((1, 16, 9, 10, 11), 16, (5, 5, 5), SAME._replace(padding=(2, 2, 2))),
    "long rows": ((1, 3, 9, 2101), 5, (3, 3), Geometry((1, 1), (1, 1), False, (0, 0))),
    "many images": ((37, 32, 7, 7), 32, (3, 3), Geometry((1, 1), (1, 1), False, (0, 0))),
}


@on_each_isa
@pytest.mark.parametrize("name", LARGE)
def test_a_large_layer_is_right_and_has_the_same_bits_on_any_number_of_threads(backend, name):
    tensors, geometry = sample(*LARGE[name]), LARGE[name][3]
    results = []
    for count in (1, 5):
        with using_threads(count):
            results.append(with_gradients(convolve, tensors, geometry))
    assert backend.ran() == ["forward", "backward"] * 2
    assert_close(*results, rtol=0, atol=0)
    assert_near(results[0], in_float64(tensors, geometry))


@on_the_best_isa
@pytest.mark.parametrize("mean", [0, 100])
@pytest.mark.parametrize("name", ["thin", "middle", "wide", "wide and large", "down", "up"])
def test_errors_are_about_as_small_as_torchs(backend, name, mean):
    tensors, geometry = sample(*LARGE[name]), LARGE[name][3]
    tensors[0].add_(mean)
    runs = [with_gradients(function, tensors, geometry) for function in (convolve, by_torch)]
    assert backend.ran() == ["forward", "backward"]
    for ours, stock, exact in zip(*runs, in_float64(tensors, geometry), strict=True):
        assert (ours - exact).norm() <= max(1.5 * (stock - exact).norm(), 2e-7 * exact.norm())


@on_each_isa
@pytest.mark.parametrize("outputs", [2, 32])
@pytest.mark.parametrize("spoilt", [0, 3])
def test_a_nan_spreads_no_further_than_in_torch(backend, outputs, spoilt):
    geometry = SAME._replace(padding=(0, 0, 0))
    tensors = sample((1, 16, 7, 5, 13), outputs, (3, 3, 3), geometry)
    tensors[spoilt][0, 1, -1, -1, -1] = torch.nan
    for ours, exact in zip(with_gradients(convolve, tensors, geometry), in_float64(tensors, geometry), strict=True):
        assert torch.equal(ours.isnan(), exact.isnan())


@on_the_best_isa
@pytest.mark.parametrize("wanted", range(3))
def test_only_the_needed_gradient_is_computed_from_the_input_and_weight(backend, monkeypatch, wanted):
    tensors = sample((1, 2, 4, 4, 4), 3, (3, 3, 3), SAME)
    expected = in_float64(tensors, SAME)[1 + wanted]
    output = convolve(*(tensor.requires_grad_(i == wanted) for i, tensor in enumerate(tensors[:3])), SAME)
    assert [saved.data_ptr() for saved in output.grad_fn.saved_tensors] == [t.data_ptr() for t in tensors[:2]]
    called = spy_on(monkeypatch, ENTRY_POINTS)
    output.backward(tensors[3])
    assert called == [ENTRY_POINTS[wanted]]
    assert_near([tensors[wanted].grad], [expected])


@on_the_best_isa
@pytest.mark.parametrize("geometry", [SAME, DOWN, UP])
def test_double_backward_and_batched_gradients(backend, geometry):
    tensors = sample((2, 2, 4, 5, 6), 3, (3, 3, 3), geometry)

    def gradients(function, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in tensors[:3]]
        output, upstream = function(*leaves, geometry), tensors[3].to(dtype)
        stacked = torch.stack([upstream, -upstream])
        batched = torch.autograd.grad(output, leaves, stacked, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(output.square(), leaves, upstream, create_graph=True)
        return [*batched, *torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)]

    assert_near(gradients(convolve, torch.float32), gradients(by_torch, torch.float64))


@needs_avx2
@pytest.mark.parametrize("name", ["thin", "first", "last"])
def test_a_thin_layer_takes_the_kernels(calls, name):
    tensors, geometry = sample(*LARGE[name]), LARGE[name][3]
    assert table.choose(*tensors[:3], geometry).text == "direct kernel"
    assert_near(with_gradients(routed, tensors, geometry), in_float64(tensors, geometry))
    assert calls == [("cpp", "forward"), ("cpp", "backward")]


@needs_avx2
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"geometry": SAME._replace(dilation=(2, 1, 1))}, "dilated"),
        ({"geometry": SAME._replace(groups=2), "weight": torch.ones(2, 1, 3, 3, 3)}, "grouped"),
        ({"geometry": SAME._replace(stride=(3, 1, 1))}, "unusual"),
        ({"geometry": SAME._replace(padding=(3, 1, 1))}, "unusual"),
        ({"geometry": SAME._replace(stride=(0, 1, 1))}, "fits"),
        ({"input": torch.ones(0, 2, 5, 5, 5)}, "fits"),
        ({"input": torch.ones(1, 2, 5, 5, 5).double(), "weight": torch.ones(2, 2, 3, 3, 3).double()}, "float64"),
        ({"input": torch.ones(1, 2, 5, 5, 5)}, "small"),
        ({"weight": torch.ones(2, 3, 3, 3, 2).movedim(-1, 1)}, "channels-last"),
    ],
)
def test_an_unusual_layer_is_left_to_torch(change, words):
    input, weight, *_ = sample(*LARGE["thin"])
    choice = table.choose(**{"input": input, "weight": weight, "bias": None, "geometry": SAME} | change)
    assert not choice.kernels
    assert words in choice.text


@pytest.mark.parametrize(("weight", "bias"), [((2, 3, 3, 3, 3), 2), ((2, 2, 3, 3, 3), 3), ((2, 2, 3, 3), 2)])
def test_wrong_shapes_get_torchs_error(weight, bias):
    tensors = torch.ones(2, 2, 32, 32, 32), torch.ones(weight), torch.ones(bias)
    with pytest.raises(RuntimeError) as stock:
        by_torch(*tensors, SAME)
    with pytest.raises(RuntimeError) as ours:
        routed(*tensors, SAME)
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize(
    ("isa", "shape", "kernel", "threads", "is_ours"),
    [
        ("baseline", (2, 2, 48, 48, 48), 3, 2, False),
        ("neon", (2, 2, 48, 48, 48), 3, 2, False),
        ("avx2", (2, 32, 48, 48, 48), 3, 2, True),
        ("avx512", (2, 2, 48, 48, 48), 3, 1, True),
        ("avx512", (2, 256, 6, 6, 6), 3, 2, True),
        ("avx512", (2, 16, 24, 24, 24), 5, 2, False),
        ("avx512", (2, 64, 24, 24, 24), 1, 2, True),
        ("avx512", (2, 64, 24, 24, 24), 1, 1, False),
        ("avx2", (2, 64, 24, 24, 24), 1, 2, False),
    ],
)
def test_the_path_depends_on_the_shape_and_the_instruction_set(isa, shape, kernel, threads, is_ours):
    layer = Layer(shape, (shape[1], shape[1], *[kernel] * 3), SAME if kernel > 1 else VALID, isa, threads > 1)
    assert (cpu.why_not(layer, OUTPUT) is None) == is_ours


@needs_avx2
def test_torch_takes_the_passes_that_it_is_faster_at(monkeypatch):
    monkeypatch.setattr(table, "KERNELS", {"direct": cpu})
    monkeypatch.setattr(table, "choose_by_shape", table.choose_by_shape.__wrapped__)
    geometry = SAME._replace(padding=(2, 2, 2))
    tensors = sample((2, 32, 4, 4, 4), 32, (5, 5, 5), geometry)
    assert table.choose(*tensors[:3], geometry).kernels == (reference, reference, cpu, cpu)
    called = spy_on(monkeypatch, ENTRY_POINTS)
    assert_near(with_gradients(routed, tensors, geometry), in_float64(tensors, geometry))
    assert torch.equal(routed(*tensors[:3], geometry), by_torch(*tensors[:3], geometry))
    assert called == ENTRY_POINTS[1:]
