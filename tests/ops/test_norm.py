"""The fused norm against torch's own layers in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fastcore._ops.norm import norm, recomputation
from fastcore._ops.norm.spec import LEAKY, NO_ACTIVATION, RELU, NormSpec, Parameters, Running
from fastcore._ops.select import implementation
from tests.faults.case import FaultCase
from tests.faults.memory import FLOATS, layouts, lengths, on_each_isa, split
from tests.support import using_threads

KINDS = ["instance", "tracked instance", "group", "batch", "eval"]
ACTIVATIONS = ["none", "relu", "leaky", "prelu", "prelu per channel"]


def with_gradient(input):
    input = input.detach().requires_grad_()
    output = norm(input, NormSpec(2, False, activation=LEAKY, negative_slope=0.1), Parameters(), Running())
    return [output.detach(), *torch.autograd.grad(output, input, output.detach() + 1)]


FAULT_CASE = FaultCase(lambda length: [torch.randn(2, 4, length)], with_gradient, large=20_000)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


class Case:
    def __init__(self, shape, kind, activation, affine=True, mean=0.0, dtype=torch.float32):
        channels, self.kind, self.activation = shape[1], kind, activation
        self.groups = channels if kind != "group" else next(n for n in (3, 2, 1) if channels % n == 0)
        slope = torch.randn(channels if "channel" in activation else 1) if "prelu" in activation else None
        self.sources = [(torch.randn(shape) + mean).to(dtype), *(torch.randn(2, channels) if affine else [None] * 2)]
        self.sources.append(slope)
        self.grad_output = torch.randn(shape).to(dtype)
        self.running = [] if kind in ("instance", "group") else [torch.randn(channels) + mean, torch.rand(channels) + 1]
        # Rounding decides on which side of the activation's kink a value next to it falls, so those get no gradient.
        self.grad_output *= self.torch_norm(*self.copies(torch.float64)).abs() > 1e-4

    def copies(self, dtype=None, device="cpu"):
        sources = [t if t is None else t.to(device, dtype, copy=True).requires_grad_() for t in self.sources]
        return sources, [t.to(device, dtype, copy=True) for t in self.running]

    def torch_norm(self, sources, running):
        input, weight, bias, _ = sources
        if self.kind == "group":
            return F.group_norm(input, self.groups, weight, bias)
        function = F.instance_norm if "instance" in self.kind else F.batch_norm
        return function(input, *(running or [None] * 2), weight, bias, self.kind != "eval", 0.3)

    def by_torch(self, dtype=torch.float64):
        sources, running = self.copies(dtype)
        z = self.torch_norm(sources, running)
        others = {"none": z.clone, "relu": z.relu, "leaky": lambda: F.leaky_relu(z, 0.2)}
        return self.results(others.get(self.activation, lambda: F.prelu(z, sources[3]))(), sources, running)

    def output(self, sources, running, dtype=None):
        activation = {"none": NO_ACTIVATION, "relu": RELU}.get(self.activation, LEAKY)
        spec = NormSpec(self.groups, self.kind in ("batch", "eval"), self.kind == "eval", 1e-5, activation, 0.2, dtype)
        return norm(sources[0], spec, Parameters(*sources[1:]), Running(*running, 0.3) if running else Running())

    def fused(self, device="cpu", layout=torch.clone, grad_layout=torch.clone, dtype=None):
        sources, running = self.copies(device=device)
        sources[0] = layout(sources[0].detach()).requires_grad_()
        return self.results(self.output(sources, running, dtype), sources, running, grad_layout)

    def results(self, output, sources, running, grad_layout=torch.clone):
        sources = [source for source in sources if source is not None]
        gradients = torch.autograd.grad(output, sources, grad_layout(self.grad_output.to(output)))
        return [tensor.detach().cpu() for tensor in (output, *gradients, *running)]


def assert_right(found, expected):
    for ours, exact in zip(found, expected, strict=True):
        rtol = max(torch.finfo(ours.dtype).eps, 1e-5)
        assert_close(ours.double(), exact, rtol=rtol, atol=2e-5 * max(exact.abs().max().item(), 1))


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("index", range(5))
def test_each_norm_and_activation(backend, index, layout):
    activation = ACTIVATIONS[(index + 2 * (layout is channels_last)) % 5]
    case = Case((2, 4, 5, 7), KINDS[index], activation, affine=index > 0)
    found = case.fused(backend.device, layout)
    assert backend.ran() == ["measure", "normalize", "backward"]
    assert_right(found, case.by_torch())
    assert found[0].stride() == layout(case.sources[0]).stride()


@on_each_isa
@settings(max_examples=60)
@given(
    shape=st.builds(
        lambda batch, channels, voxels, axes: (batch, channels, *split(voxels + 3, axes)),
        st.integers(1, 3),
        st.sampled_from([1, 2, 6, 16, 35]),
        lengths(256, 1024),
        st.integers(1, 3),
    ),
    options=st.tuples(st.sampled_from(KINDS), st.sampled_from(ACTIVATIONS), st.booleans()),
    dtype=st.sampled_from(FLOATS),
    lay=st.tuples(layouts, layouts),
    seed=st.integers(0, 2**31),
)
def test_any_shape_layout_and_dtype(backend, shape, options, dtype, lay, seed):
    torch.manual_seed(seed)
    case = Case(shape, *options, dtype=dtype)
    assert_right(case.fused("cpu", *lay), case.by_torch())
    assert backend.ran() == ["measure", "normalize", "backward"]


@pytest.mark.parametrize(
    ("given_dtype", "dtype"),
    [(torch.half, None), (torch.bfloat16, None), (torch.half, torch.float), (torch.float, torch.bfloat16)],
)
def test_the_dtypes_of_autocast(backend, given_dtype, dtype):
    case = Case((1, 4, 37), "group", "prelu", dtype=given_dtype)
    case.grad_output = case.grad_output.bfloat16()
    found = case.fused(backend.device, channels_last, dtype=dtype)
    assert [tensor.dtype for tensor in found[:3]] == [dtype or given_dtype, given_dtype, torch.float32]
    assert_right(found, case.by_torch())


@pytest.mark.parametrize(
    ("kind", "layout"), [("instance", torch.clone), ("group", channels_last), ("batch", torch.clone)]
)
def test_a_mean_far_from_zero_costs_no_accuracy(backend, kind, layout, monkeypatch):
    if backend.name == "cuda":
        cuda = implementation("norm", "cuda")
        monkeypatch.setattr(cuda, "_TARGET_PROGRAMS", 6)  # several blocks for each program
        monkeypatch.setattr(cuda, "_cached_grid", cuda._Grid)
    case = Case((2, 2, 2100 if backend.name == "cuda" else 40_001), kind, "leaky", mean=1e4)
    case.sources[0][:, :, 0] = 0  # the first value, about which sums are taken, is an outlier
    case.grad_output *= case.torch_norm(*case.copies(torch.float64)).abs() > 1e-4
    assert_right(case.fused(backend.device, layout), case.by_torch())
    case = Case((1, 2, 1500), kind, "leaky", mean=1e5)
    assert_right(case.fused(backend.device, layout), case.by_torch())


def test_more_channels_than_a_tile_holds(backend):
    case = Case((1, 70, 19), "group", "prelu per channel")
    assert_right(case.fused(backend.device, channels_last), case.by_torch())


@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("kind", ["instance", "eval"])
def test_nan_and_infinity_spread_as_in_torch(backend, kind):
    case = Case((1, 4, 21), kind, "relu", affine=False)
    case.sources[0][0, :3, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_close(case.fused(backend.device), case.by_torch(torch.float32), equal_nan=True)


@on_each_isa
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_the_number_of_threads_changes_no_bit(backend, layout):
    case, results = Case((2, 3, 35_001), "batch", "prelu"), []
    for count in (1, 3):
        with using_threads(count):
            results.append(case.fused(layout=layout))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["group", "eval"])
def test_one_gradient_at_a_time(backend, kind):
    case = Case((1, 2, 9), kind, "prelu")
    expected = case.by_torch()
    for index in range(4):
        sources, running = case.copies(device=backend.device)
        sources = [source.requires_grad_(place == index) for place, source in enumerate(sources)]
        case.output(sources, running).backward(case.grad_output.to(backend.device))
        assert_right([sources[index].grad.cpu()], [expected[1 + index]])


def test_only_the_input_is_saved_and_the_output_can_be_recomputed(backend):
    case, saved = Case((2, 3, 50), "batch", "prelu"), []
    sources, running = case.copies(device=backend.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = case.output(sources, running)
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 9] == [sources[0].data_ptr()]
    assert torch.equal(recomputation(output)(), output)
    assert recomputation(output + 1) is None


@on_each_isa
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_overwriting_changes_no_bit(backend, layout):
    input, grad_output = layout(torch.randn(2, 5, 1100)), layout(torch.randn(2, 5, 1100))
    spec = NormSpec(5, False, activation=RELU)
    expected = norm(input.requires_grad_(), spec, Parameters(), Running())
    (gradient,) = torch.autograd.grad(expected, input, grad_output)
    torch.autograd.grad(
        norm(input, spec._replace(may_overwrite_gradient=True), Parameters(), Running()), input, grad_output
    )
    assert torch.equal(grad_output, gradient)
    with torch.no_grad():
        assert norm(input, spec._replace(may_overwrite_input=True), Parameters(), Running()) is input
    assert torch.equal(input, expected)
