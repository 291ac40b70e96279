"""The conversions under YOLO's and torchvision's names, against slicing formulas in float64."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from torch.testing import assert_close

from fastcore import backend as backends
from fastcore import boxes as fast
from fastcore._ops import select
from tests.boxes.samples import array_layouts, corners, layouts
from tests.support import python


def halves(x):
    return x[..., :2], x[..., 2:4], x[..., 4:]


def centred(x):
    low, high, rest = halves(x.double())
    return torch.cat([(low + high) / 2, high - low, rest], -1)


def cornered(x):
    centre, size, rest = halves(x.double())
    return torch.cat([centre - size / 2, centre + size / 2, rest], -1)


def fractions(x, w, h, limit=None):
    box, size = x[..., :4].double(), x.new_tensor([w, h, w, h], dtype=torch.float64)
    box = box if limit is None else box.clamp(size * 0, size - limit)
    return torch.cat([centred(box) / size, x[..., 4:]], -1)


def pixels(x, w, h, *pad):
    box = cornered(x[..., :4])
    return torch.cat([box * box.new_tensor([w, h] * 2) + box.new_tensor(pad * 2), x[..., 4:]], -1)


CASES = {
    "xyxy2xywh": (fast.xyxy2xywh, centred),
    "xywh2xyxy": (fast.xywh2xyxy, cornered),
    "xyxy2xywhn": (lambda x: fast.xyxy2xywhn(x, 90, 70), lambda x: fractions(x, 90, 70)),
    "clipped": (lambda x: fast.xyxy2xywhn(x, 90, 70, True, 1e-3), lambda x: fractions(x, 90, 70, 1e-3)),
    "xywhn2xyxy": (lambda x: fast.xywhn2xyxy(x, 0.9, 0.7, 3.1, 5), lambda x: pixels(x, 0.9, 0.7, 3.1, 5)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [4, 5, 6, 19])
def test_values_and_gradients(backend, name, dtype, width):
    ours, formula = CASES[name]
    boxes = torch.cat([corners(37, dtype=dtype), torch.rand(37, width - 4)], 1).to(backend.device).requires_grad_()
    before, upstream = boxes.detach().clone(), torch.randn_like(boxes)
    result, expected = ours(boxes), formula(boxes).to(dtype)
    assert_close(result, expected, **{"rtol": 1e-13, "atol": 1e-13} if dtype == torch.float64 else {})
    assert_close(*(torch.autograd.grad(out, boxes, upstream) for out in (result, expected)))
    assert backend.ran() == ["convert", "convert"]
    assert torch.equal(boxes, before)


@given(
    shape=st.lists(st.integers(0, 5), max_size=3),
    width=st.integers(4, 9),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32]),
    order=st.randoms(use_true_random=False),
    step=st.integers(1, 2),
)
def test_any_leading_axes_strides_and_dtype(backend, shape, width, dtype, order, step):
    sizes = [*shape, width]
    axes = order.sample(range(len(sizes)), len(sizes))
    stored = (torch.rand([sizes[a] * step for a in axes]) * 200).to(backend.device, dtype)
    boxes = stored[(slice(None, None, step),) * len(sizes)].permute([axes.index(a) for a in range(len(sizes))])
    expected = centred(boxes).to(torch.float32 if dtype == torch.int32 else dtype)
    assert_close(fast.xyxy2xywh(boxes), expected, rtol=0, atol=0)
    if dtype in (torch.float32, torch.float64) and backend.device == "cpu":
        np.testing.assert_array_equal(fast.xyxy2xywh(boxes.numpy()), expected.numpy(), strict=True)


def test_no_boxes_with_permuted_leading_axes(backend):
    boxes = torch.empty(0, 3, 2, 4, device=backend.device).transpose(1, 2)
    assert fast.xyxy2xywh(boxes).shape == (0, 2, 3, 4)


def test_layouts_and_containers(backend):
    boxes = corners(21, dtype=torch.float64)
    for name, other in layouts(boxes).items():
        assert_close(fast.xyxy2xywh(other.to(backend.device)).cpu(), centred(boxes), msg=name)
    for name, other in array_layouts(boxes.numpy()).items() if backend.device == "cpu" else ():
        np.testing.assert_array_equal(fast.xyxy2xywh(other), centred(boxes).numpy(), name, strict=True)


def test_many_boxes_on_threads(calls):
    boxes = corners(3, 20001)
    assert_close(fast.xyxy2xywh(boxes), centred(boxes).float(), rtol=0, atol=0)
    np.testing.assert_array_equal(fast.xywh2xyxy(boxes.numpy()[:, ::2]), cornered(boxes[:, ::2]).float())


def test_a_float_array_goes_straight_to_the_extension(calls):
    pytest.importorskip("fastcore._C")
    boxes = corners(9).numpy()
    assert (
        select.cpu_implementation("box_convert").convert_array(boxes[::-1], fast._convert._TO_CENTRE, None) is not None
    )
    quick = fast.xyxy2xywh(boxes)
    assert calls == []
    with backends.use("reference"):
        np.testing.assert_array_equal(fast.xyxy2xywh(boxes), quick)
    assert calls == [("reference", "convert")]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(["xyxy", "xywh", "cxcywh"], repeat=2)))
def test_box_convert(backend, source, target):
    forms = {"xyxy": [10, 20, 15, 28], "xywh": [10, 20, 5, 8], "cxcywh": [12.5, 24, 5, 8]}
    boxes = torch.tensor([forms[source]] * 5, device=backend.device)
    result = fast.box_convert(boxes, source, target)
    assert (result.tolist(), result.dtype) == ([forms[target]] * 5, torch.float32)
    assert result.data_ptr() != boxes.data_ptr()


def test_integers_give_floats():
    assert_close(fast.xyxy2xywh(torch.tensor([[0, 0, 5, 5]])), torch.tensor([[2.5, 2.5, 5, 5]]))
    for dtype in (np.int64, np.uint16, np.uint64):
        result = fast.xyxy2xywh(np.array([[0, 0, 5, 5]], dtype))
        np.testing.assert_array_equal(result, np.array([[2.5, 2.5, 5, 5]]), strict=True)
    assert fast.xyxy2xywh(torch.tensor([2**30, 0, 2**30 + 1, 1]))[2] == 1


@pytest.mark.parametrize(("dtype", "low"), [(torch.uint8, 192), (torch.int16, 24576), (torch.float16, 49152)])
def test_the_corners_do_not_overflow(backend, dtype, low):
    boxes = torch.tensor([[low, low, low * 1.25, low * 1.25]], device=backend.device).to(dtype)
    assert fast.xyxy2xywh(boxes).tolist() == [[low * 1.125, low * 1.125, low / 4, low / 4]]


def test_a_batch_and_a_lone_box(backend):
    boxes = corners(2, 4).to(backend.device)
    assert_close(fast.xyxy2xywh(boxes), centred(boxes).float())
    assert_close(fast.xyxy2xywh(boxes[1, 2]), centred(boxes)[1, 2].float())


def test_nan_and_infinity_stay_in_their_own_numbers(backend):
    boxes = torch.tensor([[1, 2, torch.inf, torch.nan, torch.nan, -0.0]] * 9, device=backend.device)
    assert_close(fast.box_convert(boxes[:, :4].clone(), "xywh", "xyxy"), boxes[:, :4], equal_nan=True)
    result = fast.xyxy2xywhn(boxes, 10, 10, clip=True)
    assert_close(result[0].cpu(), torch.tensor([0.55, torch.nan, 0.9, torch.nan, torch.nan, 0]), equal_nan=True)
    assert result[:, 5].signbit().all()


def test_empty_input_lists_and_meta_tensors():
    assert fast.xyxy2xywh([]).shape == fast.box_convert(torch.empty(0), "xyxy", "xywh").shape == (0, 4)
    assert fast.xywh2xyxy(np.empty((0, 6), np.float32)).shape == (0, 6)
    boxes = corners(3)
    assert_close(fast.xyxy2xywh(list(boxes)), centred(boxes).float())
    result = fast.xyxy2xywh(MetaTensor(boxes, meta={"case": 7}))
    assert result.meta["case"] == 7
    assert_close(result.as_tensor(), centred(boxes).float())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fast.xyxy2xywh(np.ones((4, 3))), ValueError, r"\(\.\.\., 4\).*got \(4, 3\)"),
        (lambda: fast.xyxy2xywh(torch.tensor(1.0)), ValueError, r"got \(\)"),
        (lambda: fast.xyxy2xywh([[1, 2, 3, 4], [1, 2]]), ValueError, "rows of one length"),
        (lambda: fast.xyxy2xywh([["1", "2", "3", "4"]]), TypeError, "real numbers"),
        (lambda: fast.xyxy2xywh(None), TypeError, "got NoneType"),
        (lambda: fast.xyxy2xywh(torch.ones(2, 4).to_sparse()), TypeError, "dense"),
        (lambda: fast.xyxy2xywh(torch.ones(2, 4) * 1j), TypeError, "real numbers"),
        (lambda: fast.xyxy2xywhn(np.ones(4), 0, 5), ValueError, "positive"),
        (lambda: fast.box_convert(np.ones(4), "xyxy", "ccwh"), ValueError, "xyxy, xywh, cxcywh; got 'xyxy', 'ccwh'"),
        (lambda: fast.box_convert(np.ones((2, 6)), "xyxy", "xywh"), ValueError, "convert_box_mode"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_derivative(name):
    boxes = corners(3, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(CASES[name][0], boxes, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(CASES[name][0], boxes)


def test_the_result_can_be_changed_in_place_under_autograd():
    boxes = corners(3).requires_grad_()
    result = fast.xyxy2xywh(boxes)
    result[:, :2] *= 4
    assert torch.autograd.grad(result.sum(), boxes)[0].tolist() == [[1, 1, 3, 3]] * 3


def test_it_compiles_without_a_graph_break():
    def work(a, b):
        a = fast.convert_box_mode(fast.box_convert(fast.xywh2xyxy(fast.xyxy2xywh(a)), "xyxy", "xywh"), "xywh", "xyxy")
        a = fast.clip_boxes_to_image(fast.xywhn2xyxy(fast.xyxy2xywhn(a, 99, 88, True), 99, 88), (90, 80), False)[0]
        return fast.box_iou(a, b).sum() + fast.box_giou(a[None], b).sum() + fast.box_pair_giou(a, b) @ fast.box_area(a)

    a, b = corners(7, dtype=torch.float64).requires_grad_(), corners(7, dtype=torch.float64)
    results = [run(a, b) for run in (work, torch.compile(work, fullgraph=True, backend="aot_eager"))]
    assert_close(*[(result, torch.autograd.grad(result, a)) for result in results])


def test_it_loads_nothing_heavy():
    code = "import sys, fastcore.boxes as b; b.box_iou(*[b.convert_box_mode([[0, 0, 2, 2]], 'ccwh')] * 2)"
    assert python(f"{code}; print({{'monai', 'triton', 'cupy'}} & set(sys.modules))").stdout == "set()\n"


def test_an_id_that_would_be_rounded_is_refused():
    boxes = torch.tensor([[0, 0, 5, 5, 2**24 + 1]])
    with pytest.raises(ValueError, match=r"past the fourth holds an integer that torch\.float32 would round"):
        fast.xyxy2xywh(boxes)
    assert fast.xyxy2xywh(boxes.numpy()).tolist() == [[2.5, 2.5, 5, 5, 2**24 + 1]]
