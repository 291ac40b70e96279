"""Winograd's large tiles equal torch in float64, for every tile, and step aside where they would not."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fastcore._ops import buffers, select
from fastcore._ops.convolution import convolve, cpu, reference, sparse, table, uniform, winograd
from fastcore._ops.convolution.spec import OUTPUT, Geometry, Layer
from tests.faults.memory import layouts, on_each_isa, on_the_best_isa
from tests.ops.test_convolution import DOWN, SAME, UP, by_torch, in_float64, needs_avx2, routed, sample, with_gradients
from tests.support import using_threads

BOUND = 5e-6  # in relative norm

pytestmark = pytest.mark.skipif(not select.extension(), reason="it has only the C++ backend")


def by_winograd(input, weight, bias, geometry):
    return convolve(input, weight, bias, geometry, (winograd, winograd, winograd, reference))


@pytest.fixture
def trusted(monkeypatch):
    """For each pass that Winograd's method has run, whether its result was finite."""
    answers = []
    for name in ("winograd_convolve", "winograd_weight_gradient"):
        real = getattr(select.extension(), name)
        monkeypatch.setattr(select.extension(), name, lambda *a, real=real: answers.append(real(*a)) or answers[-1])
    # Stale memory must not reach a result.
    monkeypatch.setattr(winograd, "new_batch", lambda *args: buffers.new_batch(*args).fill_(torch.nan))
    return answers


def errors(found, exact):
    return [float((ours - right).norm() / right.norm()) for ours, right in zip(found, exact, strict=True)]


@st.composite
def layers(draw):
    """The input's shape, the output's channels, the kernel's size, the geometry, and a tile."""
    axes = [draw(st.sampled_from([(3, 4), (3, 4), (3, 2), (1, 1), (5, 2)])) for _ in range(draw(st.integers(2, 3)))]
    axes = draw(st.sampled_from([axes, axes, axes, [*axes[:-2], (4, 3), (4, 3)], [(4, 3)] * len(axes)]))
    odd = [[*axes[:-2], (3, 3), (3, 3)], [(3, 3), *axes[-2:]], [(3, 3)] * 3, [(3, 5)] * 2, [(1, 1), (3, 5), (3, 5)]]
    kernel, tile = zip(*draw(st.sampled_from([axes] * len(odd) + odd)), strict=True)
    dilation = tuple(draw(st.sampled_from([1, 1, 2, 3])) for _ in kernel)
    padding = tuple(draw(st.integers(0, (taps - 1) * d)) for taps, d in zip(kernel, dilation, strict=True))
    inputs, outputs = (draw(st.sampled_from([1, 5, 8, 19, 33, 70])) for _ in range(2))
    width = draw(st.sampled_from([3, 8, 13, 133 if inputs * outputs < 200 else 17]))
    shape = (draw(st.integers(1, 2)), inputs, *(draw(st.integers(2, 6)) for _ in kernel[1:]), width)
    geometry = Geometry((1,) * len(kernel), padding, False, (0,) * len(kernel), dilation)
    assume(min(geometry.output_shape(shape, (1, 1, *kernel))[2:]) > 1)
    return shape, outputs, kernel, geometry, (1, *tile)[-3:]


@on_each_isa
@settings(max_examples=80)
@given(layer=layers(), lay=st.tuples(layouts, layouts, layouts, layouts), seed=st.integers(0, 2**31))
def test_any_layer_and_tile_equals_torch_in_float64(backend, monkeypatch, trusted, layer, lay, seed):
    torch.manual_seed(seed)
    *layer, tile = layer
    # A few values may not seem so.
    monkeypatch.setattr(select.extension(), "is_dense_and_centred", lambda *_: (True, True))
    monkeypatch.setattr(select.extension(), "looks_learned", lambda weight: True)
    monkeypatch.setattr(winograd, "_plan", lambda *_: (0, tile))
    tensors, geometry = sample(*layer), layer[3]
    trusted.clear()
    found = with_gradients(by_winograd, [each(tensor) for each, tensor in zip(lay, tensors, strict=True)], geometry)
    assert trusted == [True] * 3
    assert max(errors(found, in_float64(tensors, geometry))[:3]) < BOUND


@on_each_isa
@pytest.mark.parametrize(("taps", "tile"), [(1, 1), (3, 2), (5, 2)])
def test_the_longest_runs_of_narrow_tiles(backend, monkeypatch, trusted, taps, tile):
    monkeypatch.setattr(winograd, "_plan", lambda *_: (0, (4, 4, tile)))
    geometry = SAME._replace(padding=(1, 1, taps // 2))
    tensors = sample((1, 5, 4, 4, 124), 250, (3, 3, taps), geometry)
    assert max(errors(with_gradients(by_winograd, tensors, geometry), in_float64(tensors, geometry))[:3]) < BOUND
    assert trusted == [True] * 3


@on_each_isa
@pytest.mark.parametrize("tile", [3, 4, 5])
def test_the_widest_group_of_tiles(backend, monkeypatch, trusted, tile):
    monkeypatch.setattr(winograd, "_plan", lambda *_: (0, (1, tile, tile)))
    geometry = Geometry((1, 1), (2, 32), False, (0, 0), (2, winograd.LARGEST_DILATION))
    tensors = sample((1, 5, 27, 331), 9, (3, 3), geometry)
    assert max(errors(with_gradients(by_winograd, tensors, geometry), in_float64(tensors, geometry))[:3]) < BOUND
    assert trusted == [True] * 3


@pytest.mark.parametrize(
    ("size", "tile"), [((6, 6, 6), (3, 3, 3)), ((10, 10), (1, 5, 5)), ((40, 40), (1, 4, 4)), ((20, 20, 20), (4, 4, 4))]
)
def test_a_tile_fits_the_image_and_five_is_only_for_a_clear_gain_in_a_plane(size, tile):
    layer = Layer((8, 256, *size), (256, 256, *[3] * len(size)), SAME if len(size) == 3 else PICTURE, "avx2", True)
    assert winograd._plan(layer, OUTPUT)[1] == tile


@st.composite
def strided_layers(draw):
    """Those that halve the height and the width, or double them. The depth may keep its size."""
    depth = draw(st.sampled_from([[], [(3, 2)], [(4, 2)], [(3, 1)], [(1, 1)]]))
    axes = depth + [(draw(st.integers(3, 4)), 2)] * 2
    (kernel, stride), transposed = zip(*axes, strict=True), draw(st.booleans())
    output_padding = tuple(draw(st.integers(0, step - 1)) * transposed for step in stride)
    inputs, outputs = (draw(st.sampled_from([1, 5, 8, 19, 33, 70])) for _ in range(2))
    width = draw(st.sampled_from([3, 8, 13, 133 if inputs * outputs < 200 else 18]))
    shape = (draw(st.integers(1, 2)), inputs, *(draw(st.integers(max(taps, 3), 7)) for taps in kernel[:-1]), width)
    return shape, outputs, kernel, Geometry(stride, tuple(int(taps > 1) for taps in kernel), transposed, output_padding)


@on_each_isa
@settings(max_examples=40)
@given(layer=strided_layers(), lay=st.tuples(layouts, layouts, layouts, layouts), seed=st.integers(0, 2**31))
def test_any_strided_layer_equals_torch_in_float64(backend, monkeypatch, trusted, layer, lay, seed):
    torch.manual_seed(seed)
    monkeypatch.setattr(select.extension(), "looks_learned", lambda weight: True)
    tensors, geometry = sample(*layer), layer[3]
    trusted.clear()
    found = with_gradients(by_winograd, [each(tensor) for each, tensor in zip(lay, tensors, strict=True)], geometry)
    assert trusted == [True] * 3
    assert max(errors(found, in_float64(tensors, geometry))[:3]) < BOUND


@on_the_best_isa
@pytest.mark.parametrize("geometry", [DOWN, UP], ids=["down", "up"])
def test_a_strided_layer_far_from_zero(backend, trusted, geometry):
    input, weight, bias, upstream = sample((2, 19, 7, 10, 12), 32, (3, 3, 3), geometry)
    tensors = input + 100, weight - weight.mean((2, 3, 4), keepdim=True), bias, upstream + 100
    assert max(errors(with_gradients(by_winograd, tensors, geometry), in_float64(tensors, geometry))[:3]) < BOUND
    assert trusted == [True] * 3


PICTURE = Geometry((1, 1), (1, 1), False, (0, 0))
LARGE = {
    "several slabs": ((2, 16, 18, 21, 30), 24, (3, 3, 3), SAME),
    "several blocks of channels": ((1, 130, 8, 8, 9), 70, (3, 3, 3), SAME),
    "few voxels": ((1, 160, 4, 4, 4), 160, (3, 3, 3), SAME),
    "five taps": ((1, 32, 8, 9, 10), 32, (5, 5, 5), SAME._replace(padding=(2, 2, 2))),
    "dilated": ((1, 32, 9, 16, 16), 32, (3, 3, 3), SAME._replace(padding=(2, 2, 2), dilation=(2,))),
    "thick slices": ((1, 32, 5, 24, 24), 32, (1, 3, 3), SAME._replace(padding=(0, 1, 1))),
    "pictures": ((5, 200, 14, 14), 48, (3, 3), PICTURE),
    "tiles of three": ((2, 130, 6, 5, 6), 70, (3, 3, 3), SAME),
    "tiles of five": ((4, 520, 10, 10), 70, (3, 3), PICTURE),
    "halving": ((2, 40, 13, 18, 21), 70, (3, 3, 3), DOWN),
    "doubling": ((2, 70, 6, 9, 11), 40, (3, 3, 3), UP),
    "four taps": ((2, 40, 9, 10, 13), 24, (4, 4, 4), SAME),
    "halving by four taps": ((2, 40, 18, 21), 70, (4, 4), PICTURE._replace(stride=(2, 2))),
    "doubling by four taps": ((2, 70, 6, 9, 11), 40, (4, 4, 4), UP._replace(output_padding=(0, 0, 0))),
}


@on_each_isa
@pytest.mark.parametrize("name", LARGE)
def test_a_large_layer_is_right_and_has_the_same_bits_on_any_number_of_threads(backend, trusted, name):
    tensors, geometry = sample(*LARGE[name]), LARGE[name][3]
    results = []
    for count in (1, 5):
        with using_threads(count):
            results.append(with_gradients(by_winograd, tensors, geometry)[:3])
    assert trusted == [True] * 6
    assert_close(*results, rtol=0, atol=0)
    assert max(errors(results[0], in_float64(tensors, geometry)[:3])) < BOUND


@on_the_best_isa
@pytest.mark.parametrize("mean", [1.5, 3, 100])
def test_a_mean_that_the_weights_and_the_gradient_cancel(backend, trusted, mean):
    geometry = SAME._replace(padding=(0, 0, 0))
    input, weight, bias, upstream = sample((1, 32, 14, 14, 14), 32, (3, 3, 3), geometry)
    tensors = input + mean, *(t - t.mean((2, 3, 4), keepdim=True) for t in (weight, upstream))
    tensors = (*tensors[:2], bias, tensors[2])
    exact = in_float64(tensors, geometry)[:3]
    ours, stock = (errors(with_gradients(each, tensors, geometry)[:3], exact) for each in (by_winograd, by_torch))
    assert trusted == [True] * (3 if mean < 2 else 1)
    assert all(error <= max(BOUND, 3 * stocks) for error, stocks in zip(ours, stock, strict=True))


@on_the_best_isa
@pytest.mark.parametrize("mean", [0, 1.5, 3, 100])
@pytest.mark.parametrize("tile", [3, 5])
def test_odd_tiles_with_many_channels_and_a_mean_that_cancels(backend, monkeypatch, trusted, tile, mean):
    monkeypatch.setattr(winograd, "_plan", lambda *_: (0, (1, tile, tile)))
    input, weight, bias, upstream = sample((2, 512, 15, 15), 32, (3, 3), PICTURE)
    weight, upstream = (t - t.mean((2, 3), keepdim=True) for t in (weight, upstream))
    tensors = input + mean, weight, bias, upstream
    assert max(errors(with_gradients(by_winograd, tensors, PICTURE), in_float64(tensors, PICTURE))[:3]) < BOUND
    assert trusted == [True] * 3


@on_each_isa
@pytest.mark.parametrize("mean", [3, 100])
def test_a_padded_layer_takes_the_mean_out_of_its_input(backend, trusted, mean):
    input, weight, bias, _ = sample((2, 19, 10, 13, 14), 32, (3, 3, 3), SAME)
    tensors = input + mean * torch.randn(19, 1, 1, 1), weight - weight.mean((2, 3, 4), keepdim=True), bias
    exact, ours, stock = (
        by_torch(*(t.double() for t in tensors), SAME),
        by_winograd(*tensors, SAME),
        by_torch(*tensors, SAME),
    )
    assert trusted == [True]
    assert errors([ours], [exact])[0] < BOUND
    inner = (..., slice(4, 8), slice(4, 8), slice(4, 12))  # tiles that read no padding, where the mean cancels
    our_error, stock_error = errors([ours[inner], stock[inner]], [exact[inner]] * 2)
    assert our_error <= max(BOUND, 3 * stock_error)


@on_the_best_isa
def test_one_samples_mean_does_not_reach_another(backend, trusted):
    input, weight, _, _ = sample((3, 16, 8, 13, 14), 16, (3, 3, 3), SAME)
    input[0] += 1000
    input[2] = 0
    found, exact = by_winograd(input, weight, None, SAME), by_torch(input.double(), weight.double(), None, SAME)
    assert trusted == [True]
    assert max(errors(found[:2], exact[:2])) < BOUND
    assert not found[2].any()


@on_each_isa
@pytest.mark.parametrize("mean", [3, 100])
@pytest.mark.parametrize("depth", [4, 30])
def test_and_so_does_its_weights_gradient(backend, trusted, mean, depth):
    input, weight, bias, upstream = sample((2, 19, depth, 13, 14), 32, (3, 3, 3), SAME)
    for gradient in (upstream, upstream - upstream.mean((0, 2, 3, 4), keepdim=True)):  # the second as from a norm
        tensors = input + mean * torch.randn(19, 1, 1, 1), weight, bias, gradient
        assert max(errors(with_gradients(by_winograd, tensors, SAME), in_float64(tensors, SAME))[:3]) < BOUND
    assert trusted == [True] * 6


@on_each_isa
@given(layer=layers(), spread=st.sampled_from([0, 0.01, 0.2]), lay=layouts, seed=st.integers(0, 2**31))
def test_a_gradient_far_from_zero_is_split_into_a_level_and_the_rest(backend, layer, spread, lay, seed):
    torch.manual_seed(seed)
    (input, weight, bias, upstream), geometry = sample(*layer[:4]), layer[3]
    upstream = upstream * spread + torch.randn(*upstream.shape[:2], *[1] * (input.dim() - 2))
    rest, *shares = uniform.split(lay(upstream), lay(input), weight, geometry, (True, True, False))
    whole, of_rest = (in_float64((input, weight, bias, each), geometry)[1:3] for each in (upstream, rest))
    assert max(errors(map(torch.add, shares, of_rest), whole)) < BOUND
    assert rest.abs().max() <= 10 * spread


@on_the_best_isa
@pytest.mark.parametrize("spike", [1e6, 1e10])
def test_an_outlier_in_such_a_gradient_leaves_the_voxels_beyond_its_reach(backend, spike):
    *tensors, upstream = sample((2, 32, 40, 40), 32, (3, 3), PICTURE)
    tensors.append(1 + upstream / 10)
    tensors[3][0, 3, 0, 0] = tensors[3][0, 4, 5, 5] = spike
    found, exact = with_gradients(by_winograd, tensors, PICTURE), in_float64(tensors, PICTURE)
    assert errors([found[1][0, :, 8:]], [exact[1][0, :, 8:]])[0] < BOUND


@on_the_best_isa
def test_a_filter_written_by_hand_keeps_the_zeros_of_such_a_gradient(backend):
    input, weight, bias, upstream = sample((2, 32, 63, 63), 32, (3, 3), PICTURE)
    upstream.fill_(0.7)[..., :15, :15] = 0
    assert not with_gradients(by_winograd, (input, weight.fill_(0.1), bias, upstream), PICTURE)[1][..., :14, :14].any()


@on_the_best_isa
@pytest.mark.parametrize("value", [0, 1])
def test_a_sparse_gradient_of_a_channels_last_layer_is_channels_last(backend, value):
    tensors = [t.to(memory_format=torch.channels_last) if t.dim() > 1 else t for t in sample(*LARGE["pictures"])]
    tensors[3].zero_()[1, 2, 3, 4] = value
    input, weight, _, upstream = tensors
    found = sparse.backward(upstream, input, weight, PICTURE._replace(is_channels_last=True), (True, True, False))
    stock = reference.backward(upstream, input, weight, PICTURE, (True, True, False))
    assert_close(found[:2], stock[:2], check_stride=True)


@on_the_best_isa
@pytest.mark.parametrize("spread", [0, 0.1])
@pytest.mark.parametrize("spoilt", [None, 0, 1, 3])
def test_winograd_takes_the_rest_unless_a_value_is_infinite(backend, trusted, spread, spoilt):
    *tensors, upstream = sample((2, 19, 9, 10, 13), 32, (3, 3, 3), SAME)
    tensors.append(upstream * spread + 10 * torch.randn(2, 32, 1, 1, 1))
    if spoilt is not None:
        tensors[spoilt][0, 1, 1, 1, 1] = torch.inf
    found, exact = with_gradients(by_winograd, tensors, SAME)[1:3], in_float64(tensors, SAME)[1:3]
    assert spoilt is not None or trusted == [True] * 3
    assert all(ours.isfinite().equal(right.isfinite()) for ours, right in zip(found, exact, strict=True))
    assert max(errors(*([t.nan_to_num(0, 0, 0) for t in each] for each in (found, exact)))) < BOUND


@on_each_isa
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("spoilt", [0, 1, 3])
def test_what_is_not_finite_reaches_the_voxels_that_it_reaches_in_torch(backend, trusted, spoilt, value):
    geometry = SAME._replace(padding=(0, 0, 0))
    tensors = [tensor / 100 for tensor in sample((1, 16, 7, 6, 13), 16, (3, 3, 3), geometry)]
    tensors[spoilt][0, 1, 2, 1, 2] = value
    found = with_gradients(by_winograd, tensors, geometry)
    assert trusted.count(False) == 2 or value == 3e38
    for ours, exact in zip(found, in_float64(tensors, geometry), strict=True):
        assert torch.equal(ours.isnan(), exact.isnan())
        assert torch.equal(ours.isinf(), exact.isinf())


@on_the_best_isa
def test_a_dilated_mask_and_one_outputs_gradient_keep_their_zeros(backend, trusted):
    mask, weight = (torch.rand(1, 1, 12, 12, 12) < 0.1).float().repeat(1, 16, 1, 1, 1), torch.ones(16, 16, 3, 3, 3)
    mask[..., :6] = 0
    assert torch.equal(by_winograd(mask, weight, None, SAME), by_torch(mask, weight, None, SAME))
    input, weight, bias, upstream = sample((1, 16, 12, 12, 12), 16, (3, 3, 3), SAME)
    upstream.zero_()[0, :, 5, 5, 5] = 1
    assert with_gradients(by_winograd, (input, weight, bias, upstream), SAME)[1].count_nonzero() == 16 * 27
    assert trusted == [True]


@on_the_best_isa
@pytest.mark.parametrize("mean", [0, 100])
def test_weights_that_are_zero_or_nearly_all_zero_give_exact_results(backend, trusted, mean):
    input, weight, bias, _ = sample((2, 64, 6, 9, 10), 64, (3, 3, 3), SAME)
    assert (by_winograd(input + mean, weight.zero_(), bias, SAME) == bias.view(-1, 1, 1, 1)).all()
    weight[3, 5, 0, 1, 2] = 1
    assert by_winograd(input + mean, weight, None, SAME).equal(by_torch(input + mean, weight, None, SAME))
    assert trusted == [True, False]


@on_the_best_isa
@given(layer=layers(), share=st.sampled_from([0, 0.05]), seed=st.integers(0, 2**31))
def test_a_gradient_at_few_voxels_is_taken_from_those_alone(backend, layer, share, seed):
    torch.manual_seed(seed)
    (input, weight, bias, upstream), geometry = sample(*layer[:4]), layer[3]
    upstream *= torch.randperm(upstream[:, :1].numel()).view_as(upstream[:, :1]) < int(share * upstream[:, 0].numel())
    found = sparse.backward(upstream, input, weight, geometry, (True, True, False))
    for ours, exact in zip(found[:2], in_float64((input, weight, bias, upstream), geometry)[1:3], strict=True):
        assert (ours - exact).norm() <= BOUND * exact.norm()
        assert ours.is_contiguous()
        assert torch.equal(ours == 0, exact == 0)
    input[0, 0, 0] = torch.inf
    assert sparse.backward(upstream, input, weight, geometry, (True, True, False)) is None


@on_the_best_isa
@pytest.mark.parametrize("samples", [1, 4, 16, 32])
def test_a_dead_channel_does_not_make_a_batch_look_sparse(backend, trusted, samples):
    input, weight, bias, _ = sample((samples, 16, 8, 8), 16, (3, 3), PICTURE)
    input[:, 0] = 0
    assert errors([by_winograd(input, weight, bias, PICTURE)], [by_torch(input, weight, bias, PICTURE)])[0] < BOUND
    assert trusted == [True]


@on_the_best_isa
def test_an_outlier_leaves_the_outputs_beyond_its_reach(backend, trusted):
    input, weight, bias, _ = sample((1, 16, 12, 12, 12), 16, (3, 3, 3), SAME)
    input[0, 3, 5, 5, 5] = -1e9
    assert_close(by_winograd(input, weight, bias, SAME), by_torch(input, weight, bias, SAME))
    assert trusted == [False]


@needs_avx2
@pytest.mark.parametrize(
    ("depth", "taps", "geometry"), [(1, 3, SAME), (2, 5, SAME._replace(padding=(2, 2, 2))), (2, 3, DOWN), (1, 3, UP)]
)
def test_taps_that_meet_only_the_padding_get_no_gradient(depth, taps, geometry):
    input, *others = sample((4, 64, depth, 8, 8), 64, (taps,) * 3, geometry)
    found, exact = with_gradients(routed, (input + 5, *others), geometry), in_float64((input + 5, *others), geometry)
    assert not exact[2][:, :, 0].any()
    assert torch.equal(found[2] == 0, exact[2] == 0)


@needs_avx2
@pytest.mark.parametrize("name", [name for name in LARGE if "doubling" not in name])
def test_the_table_chooses_it(name):
    kernel, geometry = LARGE[name][2:]
    tensors = sample((2, 64, *[24] * len(kernel)), 64, kernel, geometry)
    kernels = table.choose(*tensors[:3], geometry).kernels
    assert kernels[:3] == (winograd,) * 3
    assert kernels[3] in (cpu, reference)
