"""What users pass by mistake gives an error or the right answer, and never ends the interpreter."""

import os

import pytest
import torch
from monai.data import MetaTensor
from torch.testing import assert_close

from fastcore import boxes, losses, optim
from fastcore._ops import select
from fastcore.metrics import DiceMetric
from tests.faults.memory import Layout, by_reference, on_each_isa, on_the_best_isa
from tests.faults.ops import OPS, corners, dice, volume

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, on its prototype tensors

ERRORS = (TypeError, ValueError, RuntimeError, AssertionError, IndexError, BufferError)
each_op = pytest.mark.parametrize("name", OPS)


def variants(name, change):
    """The op's inputs, with each changed in turn."""
    inputs = list(OPS[name].inputs(20))
    return [[*inputs[:i], change(tensor), *inputs[i + 1 :]] for i, tensor in enumerate(inputs)]


def outcome(function, *inputs):
    try:
        return function(*inputs)
    except ERRORS as error:
        return error


def test_every_op_is_in_the_table():
    assert set(OPS) == {name for name, op in select.OPS.items() if "cpp" in op.backends}


VIEWS = {
    "expanded": lambda t: t[:1].expand(t.shape),
    "negated": lambda t: torch.complex(t, -t).conj().imag,
    "misaligned": Layout(shift=1),
    "copy on write": torch._lazy_clone,
    "shared": lambda t: t.clone().share_memory_(),
}


@on_the_best_isa
@each_op
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_what_its_copy_does(backend, name, view):
    for inputs in variants(name, VIEWS[view]):
        copies = [torch.empty(tensor.shape).copy_(tensor) for tensor in inputs]
        assert_close(OPS[name].run(*inputs), OPS[name].run(*copies))


DISGUISES = {
    "sparse": torch.Tensor.to_sparse,
    "nested": lambda t: torch.nested.as_nested_tensor(list(t)),
    "conjugate": lambda t: t.cfloat().conj(),
    "MetaTensor": MetaTensor,
}
if torch.backends.mkldnn.is_available():
    DISGUISES["mkldnn"] = torch.Tensor.to_mkldnn


@each_op
@pytest.mark.parametrize("kind", DISGUISES)
def test_another_kind_of_tensor_is_refused_or_read_rightly(name, kind):
    torch.manual_seed(0)
    expected = OPS[name].run(*OPS[name].inputs(20))
    torch.manual_seed(0)
    for inputs in variants(name, DISGUISES[kind]):
        found = outcome(OPS[name].run, *inputs)
        assert isinstance(found, ERRORS) or agrees(found, expected)


def agrees(found, expected):
    found = [torch.stack(t.unbind()) if getattr(t, "is_nested", False) else torch.as_tensor(t) for t in found]
    return all(torch.allclose(a.to_dense().to(b.dtype), b) for a, b in zip(found, expected, strict=True))


@each_op
def test_a_meta_tensor_is_refused_or_gives_another(name):
    for inputs in variants(name, lambda t: t.to("meta")):
        found = outcome(OPS[name].run, *inputs)
        assert isinstance(found, ERRORS) or all(tensor.is_meta for tensor in found)


def starved(tensor, offset, share):
    """A tensor whose storage was freed or shrunk, as offloading and sharding wrappers do between uses."""
    tensor = torch.cat([tensor.new_zeros(offset), tensor.flatten()])[offset:].view(tensor.shape)
    storage = tensor.untyped_storage()
    storage.resize_(int(storage.nbytes() * share))
    return tensor


starving = pytest.mark.parametrize(("offset", "share"), [(0, 0), (4, 0), (0, 0.5), (4, 0.999)])
NO_MEMORY = ("no memory for them", "out of bounds for storage")  # ours, or torch's where a view comes first


@on_the_best_isa
@each_op
@starving
def test_a_storage_that_is_too_small_is_refused(backend, name, offset, share):
    for inputs in variants(name, lambda t: starved(t, offset, share)):
        found = outcome(OPS[name].run, *inputs)
        assert isinstance(found, ERRORS)
        assert any(words in str(found) for words in NO_MEMORY)


@on_the_best_isa
@starving
@pytest.mark.parametrize("key", ["param", "exp_avg", "step"])
def test_a_step_refuses_a_starved_parameter_or_state_and_changes_nothing(backend, key, offset, share):
    first, second = params = [torch.ones(40), torch.ones(40)]
    first.grad, second.grad = torch.ones(40), torch.ones(40)
    optimizer = optim.Adam(params)
    optimizer.step()
    before, state = first.clone(), optimizer.state[second]
    if key == "param":
        second.data = starved(second, offset, share)
    else:
        state[key] = starved(state[key], offset, share)
    assert "no memory for them" in str(outcome(optimizer.step))
    assert torch.equal(first, before)


@on_the_best_isa
@pytest.mark.parametrize("share", [0, 0.5, 0.999])
@pytest.mark.parametrize("key", ["param", "grad", "exp_avg", "exp_avg_sq", "step"])
def test_a_storage_that_shrinks_after_some_steps_is_refused(backend, key, share):
    params = [torch.ones(40), torch.ones(40)]
    optimizer = optim.Adam([{"params": [param]} for param in params])
    for param in params:
        param.grad = torch.ones(40)
    for _ in range(3):
        optimizer.step()
    storage = ({"param": params[1], "grad": params[1].grad} | optimizer.state[params[1]])[key].untyped_storage()
    storage.resize_(int(storage.nbytes() * share))
    with pytest.raises(ValueError, match="no memory for them"):
        optimizer.step()


@on_the_best_isa
def test_the_storage_check_is_exact_to_the_byte(backend):
    memory = torch.ones(10)
    param = memory[3:8].requires_grad_()
    param.grad = torch.ones(5)
    optimizer = optim.SGD([param], lr=0.5)
    memory.untyped_storage().resize_(8 * 4)
    optimizer.step()
    assert param.tolist() == [0.5] * 5
    memory.untyped_storage().resize_(8 * 4 - 1)
    with pytest.raises(ValueError, match="freed, shrunk or never allocated"):
        optimizer.step()


@on_the_best_isa
def test_the_storage_check_ignores_a_patched_tensor_method(backend, monkeypatch):
    given = corners(5)
    monkeypatch.setattr(torch.Tensor, "untyped_storage", None)
    assert_close(boxes.xyxy2xywh(given)[:, 2:], given[:, 2:] - given[:, :2])


@on_the_best_isa
def test_logits_may_be_freed_before_the_backward_pass(backend):
    logits = torch.randn(3, 2, 50, requires_grad=True)
    hidden = logits * 1
    loss = losses.DiceLoss(sigmoid=True)(hidden[1:], torch.ones(2, 2, 50))
    expected = torch.autograd.grad(loss, logits, retain_graph=True)
    hidden.untyped_storage().resize_(0)
    assert_close(torch.autograd.grad(loss, logits), expected)


def test_a_lazily_negated_gradient_from_autograd_keeps_its_sign():
    results = []
    for kind in (optim.SGD, torch.optim.SGD):
        phase = torch.ones((), requires_grad=True)
        (torch.complex(torch.ones(()), phase).conj() * 1j).real.backward()
        kind([phase], lr=0.1).step()
        results.append(phase)
    assert_close(*results)


@pytest.mark.parametrize(
    "function", [lambda x: losses.DiceLoss()(x[None], x[None].detach() / 2), boxes.box_area, boxes.xyxy2xywh]
)
def test_a_gradient_of_zeros_without_memory_is_read_as_zeros(function):
    given = corners(20).requires_grad_()
    function(given).sgn().sum().backward()
    assert not given.grad.any()


@on_the_best_isa
@pytest.mark.parametrize("key", ["exp_avg", "step"])
@pytest.mark.parametrize(
    "value",
    [
        torch.ones(3),
        torch.ones(5, 4),
        torch.ones(0),
        torch.ones(4, 5, device="meta"),
        torch.ones(4, 5).to_sparse(),
        "x",
    ],
    ids=["short", "transposed", "empty", "meta", "sparse", "text"],
)
def test_a_state_that_does_not_fit_is_refused(backend, key, value):
    param = torch.ones(4, 5)
    param.grad = torch.ones(4, 5)
    optimizer = optim.Adam([param])
    optimizer.step()
    before, optimizer.state[param][key] = param.clone(), value
    with pytest.raises((*ERRORS, AttributeError)):
        optimizer.step()
    assert torch.equal(param, before)


@on_the_best_isa
def test_a_parameter_that_grew_is_refused(backend):
    param = torch.ones(4)
    param.grad = torch.ones(4)
    optimizer = optim.SGD([param], momentum=0.9)
    optimizer.step()
    param.data = torch.ones(4000)
    with pytest.raises(ValueError, match=r"has shape \(4000,\) but its gradient has shape \(4,\)"):
        optimizer.step()


@on_each_isa
@each_op
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_number_that_is_not_finite_has_the_effect_that_it_has_in_reference(backend, name, value):
    for inputs in variants(name, lambda t: t.flatten().index_fill(0, torch.tensor(7), value).view(t.shape)):
        found, expected = outcome(OPS[name].run, *inputs), by_reference(backend, outcome, OPS[name].run, *inputs)
        if isinstance(expected, ERRORS):
            assert repr(found) == repr(expected)
        else:
            assert_close(found[0], expected[0], equal_nan=True)


@on_each_isa
@pytest.mark.parametrize("index", [3, -1, 2**31, 2**32 + 1, -(2**63), 2**63 - 1])
def test_a_huge_class_index_is_refused_by_the_loss_and_counts_for_no_class(backend, index):
    logits, labels = volume(40)
    labels = labels.long().index_fill(2, torch.tensor(17), index)
    with pytest.raises(RuntimeError, match="out of bounds for 3 classes"):
        dice(logits, labels)
    metric = DiceMetric(from_logits=True)
    assert_close(metric(logits, labels), by_reference(backend, metric, logits, labels))


@on_the_best_isa
def test_a_result_too_large_for_memory_raises(backend):
    many = corners(1).expand(2**31, 4)
    with pytest.raises(RuntimeError, match=r"overflow|allocate"):
        boxes.box_iou(many, many)


@on_the_best_isa
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer's operator new aborts in place of throwing")
def test_working_memory_that_cannot_be_had_raises(backend):
    logits = torch.zeros(1, 1, 1).expand(1, 1, 2**61)
    with pytest.raises(MemoryError):
        losses.DiceLoss()(logits, logits)


@on_each_isa
@pytest.mark.parametrize("scale", [1e-44, 1e-20, 1e17, 2e36])
def test_suppression_of_boxes_at_the_ends_of_float32(backend, scale):
    given = torch.cat([corners(200) * scale, corners(200), (corners(200) - 130) * scale])
    scores = torch.randn(600)
    expected = by_reference(backend, boxes.non_max_suppression, given, scores, 0.1)
    assert_close(boxes.non_max_suppression(given, scores, 0.1), expected)
