"""The gather's compiled backends against `reference`, and `reference` against plain torch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from fastcore._ops import select
from fastcore._ops.gather import bounding_box, gather, gather_labels, spec, statistics
from fastcore._ops.gather.spec import Instruction, Plan, Taps
from fastcore._ops.gather.tables import tables
from tests.faults.memory import on_each_isa, on_the_best_isa
from tests.ops import plans
from tests.ops.plans import NARROW, WIDE, one_of, result

compiled = pytest.mark.parametrize("backend", [*on_each_isa.args[1], "cuda"], indirect=True)
generators = st.integers(0, 2**32).map(np.random.default_rng)
many = settings(max_examples=60)


def check(backend, plan, dtype=torch.float32, atol=0.0):
    actual = result(backend.name, plan, dtype)
    assert backend.ran() == ["gather"]
    expected = result("reference", plan, dtype)
    backend.calls.clear()
    assert_close(actual, expected, rtol=0, atol=atol, equal_nan=True)


@compiled
@many
@given(rng=generators)
def test_copies_and_lookups_are_exact_between_all_dtypes(backend, rng):
    dtype = one_of(rng, NARROW + WIDE)
    wanted = one_of(rng, [dtype, torch.float32, one_of(rng, NARROW + WIDE)])
    check(backend, plans.exact(rng, dtype, backend.device, finite=not wanted.is_floating_point), wanted)


@compiled
@many
@given(rng=generators)
def test_a_program_rounds_as_separate_torch_ops_do(backend, rng):
    dtype, wanted = one_of(rng, [torch.float32] * 5 + NARROW + WIDE), one_of(rng, [torch.float32] * 8 + NARROW)
    plan = plans.exact(rng, dtype, backend.device)
    narrowing = (Instruction(spec.CAST, torch.float32), Instruction(spec.CLAMP, -99.0, 99.0)) * (dtype in WIDE)
    plan.program = narrowing + plans.program(rng, plan, plans.ELEMENTWISE + plans.POSITIONAL)
    if plan.mode == spec.SEPARABLE:
        plan.source_program = narrowing + plans.program(rng, plan, plans.ELEMENTWISE)
    check(backend, plan, wanted)


@compiled
@pytest.mark.parametrize("opcode", plans.ELEMENTWISE[:-1])
def test_an_instruction_treats_odd_numbers_as_torch_does(backend, opcode):
    odd = [torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0, -2.5]
    pairs = np.array([(a, b) for a in odd for b in odd]).T
    plan = Plan(torch.tensor(odd * 3, device=backend.device).expand(pairs.shape[1], 1, -1))
    plan.program = (Instruction(opcode, *pairs),)
    check(backend, plan)


@on_each_isa
@pytest.mark.parametrize("exponent", [0.0, 0.5, 0.73, 1.0, 2.0, 3.0, 4.4, 37.3, -1.0, -2.0, -1.7, torch.inf, torch.nan])
def test_a_power_is_within_two_ulp(backend, exponent):
    odd = torch.tensor([0.0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan, 1e-42, -1e-42, 3e38])
    image = torch.cat([odd, torch.rand(9000), torch.randn(1000) * 3, (torch.rand(9000) * 250 - 125).exp2()])
    plan = Plan(image.view(1, 1, -1))
    plan.program = (Instruction(spec.POWER, exponent),)
    expected = image.double().pow(torch.tensor(exponent).double()).float()
    assert_close(result("cpp", plan).flatten(), expected, rtol=2**-22, atol=3e-45, equal_nan=True)
    assert backend.ran() == ["gather"]


@compiled
@many
@given(rng=generators)
def test_a_separable_resampling_equals_reference(backend, rng):
    dtype = one_of(rng, [torch.float32] * 4 + NARROW + [torch.float64])
    plan = plans.separable(rng, plans.window(rng, dtype, backend.device, finite=rng.random() < 0.7))
    if dtype not in WIDE:
        plan.source_program = plans.program(rng, plan, [spec.ADD, spec.CLAMP, spec.KEEP_ABOVE])
        plan.program = plans.program(rng, plan, [spec.ADD, *plans.POSITIONAL])
    check(backend, plan, atol=1e-4)


@compiled
@many
@given(rng=generators)
def test_a_linear_warp_equals_reference(backend, rng):
    dtype = one_of(rng, [torch.float32] * 4 + NARROW + [torch.float64])
    plan = plans.warp(rng, plans.window(rng, dtype, backend.device), spec.LINEAR)
    if dtype not in WIDE:
        plan.program = plans.program(rng, plan, [spec.ADD, *plans.POSITIONAL])
    check(backend, plan, atol=1e-4)


@compiled
@pytest.mark.parametrize("mode", [spec.NEAREST, spec.LINEAR])
def test_a_warp_takes_no_nan_from_a_voxel_that_is_no_neighbour(backend, mode):
    image = torch.rand(1, 6, 6, 20, device=backend.device)
    image[0, 0, 0, 0] = image[0, 1, 4, 1] = image[0, 4, 1, 18] = torch.nan
    plan = Plan(image)
    plan.mode, plan.size = mode, (10, 10, 24)
    plan.steps = tuple(np.outer(np.eye(3)[axis], np.arange(size) - 2.25) for axis, size in enumerate(plan.size))
    check(backend, plan, atol=1e-6)


@compiled
def test_one_call_takes_plans_of_different_shapes_and_kinds(backend):
    rng = np.random.default_rng(0)
    batch = [plans.exact(rng, dtype, backend.device) for dtype in NARROW + WIDE]
    batch[-1].program = (Instruction(spec.ADD, 1.0),)  # in float64, which only reference has
    outs = [plan.source.new_empty((len(plan.source), *plan.size)) for plan in batch]
    gather(backend.name, batch, outs)
    assert backend.calls[0] == (backend.name, "gather")
    assert backend.calls[-1] == ("reference", "gather")
    assert_close(outs, [result("reference", plan, plan.source.dtype) for plan in batch], rtol=0, atol=0)


def test_int64_keeps_all_its_bits(backend):
    labels = torch.randint(2**62, (2, 3, 4, 20), device=backend.device)
    plan = Plan(labels)
    plan.mode, plan.size = spec.SEPARABLE, (3, 4, 2)
    plan.taps = (None, None, Taps(np.int32([[19], [0]])))
    assert torch.equal(result(backend.name, plan, torch.int64), labels[..., [19, 0]])
    assert torch.equal(result(backend.name, Plan(labels.transpose(1, 3)), torch.int64), labels.transpose(1, 3))
    assert backend.ran() == ["gather"] * 2


def test_float64_arithmetic_is_not_rounded_to_float32(calls):
    image = torch.rand(1, 4, 20)
    for source, dtype in [(image.double() / 3, torch.float64), (image, torch.float64)]:
        plan = Plan(source)
        plan.program = (Instruction(spec.DIVIDE, 0.7),)
        assert torch.equal(result("cpp", plan, dtype)[:, 0], source.double() / 0.7)
    assert calls == [("reference", "gather")] * 2


def test_the_modes_are_those_of_torch(backend):
    image = torch.randn(2, 5, 6, 20, device=backend.device)
    padded = Plan(image)
    padded.origin, padded.size = (-1, 2, -3), (7, 3, 24)
    assert torch.equal(result(backend.name, padded), F.pad(image, (3, 1, -2, -1, 1, 1)))
    filtered, kernel = Plan(image), np.float32([0.2, 0.5, 0.3])
    indices = [np.arange(length)[:, None] + [-1, 0, 1] for length in filtered.window]
    filtered.mode, filtered.source_program = spec.SEPARABLE, (Instruction(spec.CLAMP, 0.0),)
    filtered.taps = tuple(Taps(np.int32(i % len(i)), np.float32(kernel * (i >= 0) * (i < len(i)))) for i in indices)
    weights = torch.from_numpy(np.einsum("i,j,k->ijk", kernel, kernel, kernel)).to(backend.device, torch.float64)
    expected = F.conv3d(image.double().relu()[:, None], weights[None, None], padding=1)[:, 0]
    assert_close(result(backend.name, filtered), expected.float())
    shifted = Plan(image)
    shifted.mode, shifted.displacement = spec.LINEAR, torch.zeros(3, 5, 6, 20, device=backend.device)
    shifted.steps = tuple(np.outer(np.eye(3)[axis], range(size)) for axis, size in enumerate(shifted.size))
    shifted.displacement[1] = 0.5
    assert_close(result(backend.name, shifted), (image + F.pad(image, (0, 0, -1, 1))) / 2)


def measured(rng, device):
    plan = plans.exact(rng, one_of(rng, [torch.float32] * 5 + NARROW), device, finite=rng.random() < 0.7)
    plan.program = plans.program(rng, plan, [spec.SUBTRACT, spec.KEEP_ABOVE, *plans.POSITIONAL])[: rng.integers(3)]
    return plan


@given(rng=generators, nonzero=st.booleans())
def test_statistics_are_those_of_the_output(backend, rng, nonzero):
    batch = [measured(rng, backend.device) for _ in range(2)]
    found = statistics(backend.name, batch, nonzero)
    assert backend.ran() == ["statistics"]
    for plan, table in zip(batch, found, strict=True):
        expected = []
        for channel in result("reference", plan).double():
            v = channel[channel != 0] if nonzero else channel.flatten()
            row = [len(v), v.min(), v.max(), v.mean(), (v - v.mean()).square().sum()] if len(v) else None
            expected.append(row or [0, torch.inf, -torch.inf, 0, 0])
        assert_close(table, table.new_tensor(expected), rtol=1e-11, atol=1e-11, equal_nan=True)
    backend.calls.clear()


def test_a_large_mean_does_not_spoil_the_deviations(backend):
    image = torch.randn(1, 20, 50, 70, device=backend.device) + 1e6
    (found,) = statistics(backend.name, [Plan(image)], False)
    assert_close(found[0, 4], image.double().var() * (image.numel() - 1), rtol=1e-9, atol=0)


@given(rng=generators)
def test_the_bounding_box_holds_what_is_above_zero(backend, rng):
    plan = plans.exact(rng, one_of(rng, [torch.float32, torch.int16, torch.int64]), backend.device)
    plan.source.copy_(torch.where(torch.rand(plan.source.shape) < 2 / plan.source.numel(), 1, -torch.tensor(1)))
    if plan.source.dtype != torch.int64:
        plan.program = plans.program(rng, plan, [spec.MULTIPLY, spec.FILL_BOX])[: rng.integers(2)]
    found = bounding_box(backend.name, plan)
    assert backend.ran() == ["bounding_box"]
    places = (result("reference", plan) > 0).nonzero()[:, 1:]
    backend.calls.clear()
    assert found == ((tuple(places.amin(0).tolist()), tuple((places.amax(0) + 1).tolist())) if len(places) else None)


@given(rng=generators)
def test_labels_are_the_argmax_of_the_output(backend, rng):
    plan, kind = measured(rng, backend.device), rng.integers(3)
    if kind and plan.mode == spec.COPY:
        plan.origin, plan.program = (0, 0, 0), ()
        plans.separable(rng, plan) if kind == 1 else plans.warp(rng, plan, spec.LINEAR)
    out = plan.source.new_empty((1, *plan.size), dtype=one_of(rng, [torch.uint8, torch.int64, torch.float32]))
    gather_labels(backend.name, plan, out)
    assert backend.ran() == ["gather_labels"]
    assert torch.equal(out.long(), result(backend.name, plan).argmax(0, keepdim=True))
    backend.calls.clear()


@on_the_best_isa
@pytest.mark.parametrize("seed", range(8))
def test_many_blocks_give_the_same_on_any_number_of_threads(backend, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    plan = plans.window(rng, NARROW[seed % 2], shape=(2, *map(int, rng.permutation([20, 70, 290]))))
    plan = plans.pad(rng, plan) if seed < 3 else plans.separable(rng, plan)
    found = []
    for threads in (1, 3):
        monkeypatch.setattr(select.implementation("gather", "cpp"), "threads", lambda threads=threads: threads)
        gather_labels("cpp", plan, labels := torch.empty(1, *plan.size))
        found.append([result("cpp", plan), labels, *statistics("cpp", [plan], True)])
    assert_close(*found, rtol=0, atol=0)
    assert set(backend.ran()) == {"gather", "gather_labels", "statistics"}
    assert_close(found[0][0], result("reference", plan), rtol=0, atol=1e-4)
    assert torch.equal(found[0][1][0].long(), found[0][0].argmax(0))


def test_an_empty_window_or_output_is_no_error(calls):
    plan = Plan(torch.ones(2, 0, 5))
    assert result("cpp", plan).shape == (2, 1, 0, 5)
    assert bounding_box("cpp", plan) is None
    plan.size = (1, 2, 5)
    assert torch.equal(result("cpp", plan), torch.zeros(2, 1, 2, 5))


@on_the_best_isa
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"offset": 1}, "outside its source"),
        ({"mode": spec.SEPARABLE, "taps": (None, None, Taps(np.full((5, 1), 5)))}, "outside its window"),
        ({"mode": spec.SEPARABLE, "taps": (None, None, Taps(np.zeros((4, 1))))}, r"must have the shape \(5, 1\)"),
        ({"mode": spec.SEPARABLE, "size": (3, 4, 6)}, "without taps"),
        ({"mode": spec.LINEAR}, "steps must be"),
        ({"program": (Instruction(spec.ADD, np.ones(3)),)}, "one for each channel"),
        ({"program": (Instruction(spec.ADD_BUFFER, torch.ones(7)),)}, "must have 60 or 120 elements"),
        ({"program": (Instruction(99),)}, "opcode"),
    ],
)
def test_a_wrong_plan_is_refused(backend, fields, message):
    plan = Plan(torch.ones(2, 3, 4, 5))
    vars(plan).update(fields)
    with pytest.raises(ValueError, match=message):
        result("cpp", plan)


@pytest.mark.parametrize("out", [torch.empty(2, 3, 5, 4), torch.empty(2, 3, 5, 4).mT, torch.empty(2, 4, 5)])
def test_a_wrong_output_is_refused(out):
    with pytest.raises(ValueError, match=r"contiguous, of shape \(2, 3, 4, 5\)"):
        gather("reference", [Plan(torch.ones(2, 3, 4, 5))], [out])


@pytest.mark.parametrize("change", [-(2**40), 2**23 + 1])
def test_the_extension_checks_each_number_of_its_tables(change):
    extension = pytest.importorskip("fastcore._C")
    plan, out = Plan(torch.ones(2, 3, 4, 5)), torch.empty(2, 3, 4, 5)
    plan.program = (Instruction(spec.CLAMP, torch.ones(2), np.ones(2)),)
    packed = tables([plan], [out])
    for field in ("plans", "instructions"):
        numbers = np.frombuffer(getattr(packed, field), np.int64)
        for damaged in numbers + change * np.eye(len(numbers), dtype=np.int64):
            with pytest.raises(ValueError, match=r"window|source|table|mode"):
                extension.gather(packed._replace(**{field: damaged.tobytes()}), [out], False, 1)
