import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastcore._ops import channels
from fastcore._ops.volume import READABLE
from tests.faults.case import FaultCase
from tests.faults.memory import FLOATS, layouts, lengths


def every_entry_point(logits):
    labels = channels.argmax(logits)
    activated = [channels.softmax(logits), channels.sigmoid(logits), channels.softmax_argmax(logits, torch.uint8)]
    return [*activated, labels, channels.one_hot(labels, len(logits)), channels.threshold(logits, 0.5)]


FAULT_CASE = FaultCase(lambda length: [torch.randn(3, 2, length)], every_entry_point, large=20_000)

shapes = st.tuples(st.sampled_from([1, 2, 3, 5, 14]), st.integers(1, 3), lengths(512, 4096))


@given(shapes, layouts, st.sampled_from([*FLOATS, torch.uint8, torch.int16]))
def test_argmax_takes_the_first_of_equals_and_the_first_nan(backend, shape, layout, dtype):
    values = torch.randint(4, shape).to(dtype)
    if dtype in FLOATS:
        for odd in (torch.nan, torch.inf, -torch.inf):
            values[torch.rand(shape) < 0.05] = odd
    labels = channels.argmax(layout(values).to(backend.device))
    assert_close(labels.cpu(), values.double().argmax(0, keepdim=True).byte())
    assert backend.ran() == ["argmax"]


@given(shapes, layouts, st.sampled_from([torch.uint8, torch.float32, torch.int64]))
def test_the_softmaxs_argmax_takes_the_first_of_those_that_round_alike(backend, shape, layout, dtype):
    logits = torch.randint(3, shape) * torch.where(torch.rand(shape) < 0.5, 1e-9, 1e-4)
    for odd in (torch.nan, torch.inf, -torch.inf):
        logits[torch.rand(shape) < 0.02] = odd
    labels = channels.softmax_argmax(layout(logits).to(backend.device), dtype)
    assert_close(labels.cpu(), logits.softmax(0).argmax(0, keepdim=True).to(dtype))
    assert backend.ran() == ["softmax_argmax"]


@pytest.mark.parametrize(("classes", "dtype"), [(256, torch.uint8), (257, torch.int16), (2**15 + 1, torch.int32)])
def test_the_last_class_fits_the_labels(backend, classes, dtype):
    labels = channels.argmax(torch.arange(classes, device=backend.device).float()[:, None].expand(-1, 3))
    assert (labels.dtype, labels.tolist()) == (dtype, [[classes - 1] * 3])


@given(shapes, layouts, st.sampled_from(READABLE), st.sampled_from(READABLE))
def test_one_hot_between_any_dtypes(backend, shape, layout, given_dtype, dtype):
    classes, *size = shape
    labels = torch.randint(classes, (1, *size)).to(given_dtype)
    masks = channels.one_hot(layout(labels).to(backend.device), classes, dtype)
    assert_close(masks.cpu(), (labels.long() == torch.arange(classes)[:, None, None]).to(dtype))
    assert backend.ran() == ["one_hot"]


def test_one_hot_cuts_off_fractions(backend):
    labels = torch.tensor([[-0.9, 1.5, 2 - 1e-12]], dtype=torch.float64, device=backend.device)
    assert channels.one_hot(labels, 2).tolist() == [[1, 0, 0], [0, 1, 1]]


@pytest.mark.parametrize("label", [3, -1, 2**32, torch.nan])
def test_one_hot_names_a_label_that_is_no_class(backend, label):
    if backend.device != "cpu":
        pytest.skip("torch asserts on the device")
    with pytest.raises(RuntimeError, match="out of bounds for 3 classes") as raised:
        channels.one_hot(torch.tensor([[0] * 40 + [label]]), 3)
    assert f"the label {label:g} " in str(raised.value)


@given(shapes, layouts, st.sampled_from(FLOATS), st.sampled_from([1, 10]))
def test_activations_and_threshold(backend, shape, layout, dtype, scale):
    values = (torch.randn(shape) * scale).to(dtype)
    values[torch.rand(shape) < 0.02] = -torch.inf
    laid = layout(values).to(backend.device)
    expected = values.double().softmax(0).float()
    assert_close(channels.softmax(laid).cpu(), expected, rtol=1e-5, atol=1e-30, equal_nan=True)
    assert_close(channels.sigmoid(laid).cpu(), values.double().sigmoid().float(), rtol=1e-6, atol=1e-30)
    assert_close(channels.threshold(laid, 0.3).cpu(), (values >= 0.3).float())
    assert backend.ran() == ["softmax", "sigmoid", "threshold"]
