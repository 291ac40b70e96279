"""Areas and overlaps, against MONAI computing in float64."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import box_utils as stock
from torch.testing import assert_close

from fastcore import boxes as fast
from fastcore._compat import releases
from tests.boxes.samples import array_layouts, corners, layouts, needs_older_clamp

NAMES = ["box_iou", "box_giou", "box_pair_giou"]


@pytest.fixture
def exact(monkeypatch):
    """MONAI, with its working dtype raised to float64 but its epsilon kept."""
    monkeypatch.setattr(stock, "COMPUTE_DTYPE", torch.float64)
    finfo = torch.finfo
    monkeypatch.setattr(torch, "finfo", lambda dtype: finfo(torch.float32 if dtype == torch.float64 else dtype))
    return lambda name, *boxes: getattr(stock, name)(*(b.double() for b in boxes))


def compare(name, exact, *boxes, scale=1):
    dtype = boxes[0].dtype
    boxes = [b.requires_grad_() for b in boxes]
    result, expected = getattr(fast, name)(*boxes), exact(name, *boxes).to(dtype)
    tolerance = {"rtol": 1e-10, "atol": 1e-12 * scale} if dtype == torch.float64 else {"rtol": 1e-5, "atol": 1e-6}
    assert_close(result, expected, **tolerance)
    upstream = torch.randn_like(result) / (1000 if name == "box_area" else 1)
    assert_close(*(torch.autograd.grad(out, boxes, upstream) for out in (result, expected)), **tolerance)


@pytest.mark.parametrize("name", [*NAMES, "box_area"])
@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_and_gradients(backend, exact, name, axes, dtype):
    counts = {"box_area": [37], "box_pair_giou": [37, 37]}.get(name, [9, 21])
    compare(name, exact, *(corners(n, axes=axes, dtype=dtype, extent=40).to(backend.device) for n in counts))
    assert backend.ran() == ["overlap"] + ["gradient"] * len(counts)


@needs_older_clamp
@given(n=st.integers(1, 12), m=st.integers(1, 18), axes=st.integers(2, 3), name=st.sampled_from(NAMES))
def test_ties_touching_and_flat_boxes(backend, exact, n, m, axes, name):
    lows = [torch.randint(3, (count, axes)) for count in (n, n if name == "box_pair_giou" else m)]
    boxes = [torch.cat([low, low + torch.randint(3, low.shape)], 1) for low in lows]
    # Between flat boxes the gradient's terms are as large as 1 / epsilon, and so is their rounding.
    flat = any((b[:, :axes] == b[:, axes:]).any() for b in boxes)
    compare(name, exact, *(b.to(backend.device, torch.float64) for b in boxes), scale=2**16 if flat else 1)


@pytest.mark.parametrize(
    ("name", "n", "m"), [("box_giou", 131, 4200), ("box_iou", 700, 3), ("box_pair_giou", 40001, 0)]
)
def test_many_tiles(exact, calls, name, n, m):
    compare(name, exact, corners(n, axes=3, dtype=torch.float64), corners(m or n, axes=3, dtype=torch.float64))


def test_more_than_one_tile_on_every_backend(backend, exact):
    compare("box_giou", exact, *(corners(n, dtype=torch.float64).to(backend.device) for n in (10, 131)))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8])
def test_float32_and_less_give_monais_bits(backend, name, dtype):
    if not (dtype.is_floating_point or releases.SINCE_1_6_0):
        pytest.skip("this MONAI truncates the overlaps of integer boxes to 0 or 1")
    a, b = (corners(17, axes=3, dtype=dtype, extent=20).to(backend.device) for _ in range(2))
    assert_close(getattr(fast, name)(a, b).cpu(), getattr(stock, name)(a.cpu(), b.cpu()), rtol=0, atol=0)


def test_leading_axes_broadcast_and_a_lone_box_has_no_axis(backend):
    a, b = corners(2, 1, 3).to(backend.device), corners(3, 5).to(backend.device)
    expected = torch.stack([torch.stack([stock.box_iou(x[0], y) for y in b]) for x in a])
    assert_close(fast.box_iou(a, b), expected)
    assert_close(fast.box_iou(a[1, 0, 2], b), expected[1, :, 2])
    assert_close(fast.box_iou(a[1, 0, 2], b[0, 4]), expected[1, 0, 2, 4])
    assert_close(fast.box_area(a), stock.box_area(a.view(-1, 4)).view(2, 1, 3))
    assert fast.box_pair_giou(b, b.flip(0)).shape == (3, 5)


def test_layouts_and_containers(backend):
    boxes = corners(11, axes=3, dtype=torch.float64)
    expected = fast.box_giou(*[boxes.to(backend.device)] * 2).cpu()
    for name, other in layouts(boxes).items():
        assert_close(fast.box_giou(*[other.to(backend.device)] * 2).cpu(), expected, msg=name)
    for name, other in array_layouts(boxes.numpy()).items() if backend.device == "cpu" else ():
        np.testing.assert_array_equal(fast.box_giou(other, other), expected.numpy(), name, strict=True)


def test_empty_input(backend):
    some, none = (corners(n, axes=3).to(backend.device).requires_grad_() for n in (3, 0))
    assert (fast.box_iou(none, some).shape, fast.box_pair_giou(none, none).shape) == ((0, 3), (0,))
    assert not torch.autograd.grad(fast.box_giou(some, none).sum(), some)[0].any()
    assert fast.box_iou(some.new_empty(0), some).shape == (0, 3)


@pytest.mark.parametrize("name", NAMES)
def test_every_kind_of_derivative(name):
    boxes = [corners(3, dtype=torch.float64, extent=10).requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(getattr(fast, name), boxes, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(getattr(fast, name), boxes)
    assert torch.autograd.gradgradcheck(lambda b: fast.box_giou(b, b)[0, 1:], boxes[0])


@pytest.mark.parametrize(("value", "message"), [(-1, "non-negative"), (torch.nan, "NaN or Inf"), (torch.inf, "NaN or")])
def test_a_bad_box_raises_on_cpu_and_is_nan_on_cuda(backend, value, message):
    good, bad = corners(20).to(backend.device), corners(20).to(backend.device)
    bad[19, 2] = value
    for call in (
        lambda: fast.box_iou(good, bad)[0],
        lambda: fast.box_giou(bad, good)[:, 0],
        lambda: fast.box_area(bad),
    ):
        if backend.name == "cuda":
            assert call().isnan().tolist() == [False] * 19 + [True]
        else:
            with pytest.raises(ValueError, match=message):
                call()


def test_areas_of_narrow_types():
    assert_close(fast.box_area(torch.tensor([[0, 0, 200, 200]], dtype=torch.uint8)), torch.tensor([40000.0]))
    np.testing.assert_array_equal(fast.box_area([[0, 0, 3, 2]]), stock.box_area(np.array([[0, 0, 3, 2]])), strict=True)
    with pytest.raises(ValueError, match="float16 cannot hold"):
        fast.box_area(torch.tensor([[0, 0, 300, 300]]).half())


def test_mixed_containers_warn_and_follow_the_first():
    with pytest.warns(UserWarning, match="boxes1 is"):
        assert isinstance(fast.box_iou(corners(2).numpy(), corners(2)), np.ndarray)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fast.box_iou(corners(2), corners(2, axes=3)), r"both be 2D.*\(2, 4\) and \(2, 6\)"),
        (lambda: fast.box_iou(corners(2, 1), corners(3, 1)), "do not broadcast"),
        (lambda: fast.box_iou(corners(2), corners(2).to("meta")), "on cpu but boxes2 is on meta"),
        (lambda: fast.box_pair_giou(corners(2), corners(3)), "paired"),
        (lambda: fast.box_area(torch.ones(2, 5)), r"got \(2, 5\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.skipif("FASTCORE_TEST_BOXES" not in os.environ, reason="needs a CSV with xmin, xmax, ymin and ymax")
def test_real_boxes():
    with Path(os.environ["FASTCORE_TEST_BOXES"]).open(newline="", encoding="utf-8-sig") as file:
        rows = np.array([[int(row[key]) for key in ("xmin", "xmax", "ymin", "ymax")] for row in csv.DictReader(file)])
    boxes, scores = fast.convert_box_to_standard_mode(rows, "xxyy"), np.random.default_rng(0).random(len(rows))
    np.testing.assert_array_equal(boxes, stock.convert_box_to_standard_mode(rows, "xxyy"), strict=True)
    for name in ("box_iou", "box_giou"):
        np.testing.assert_array_equal(
            getattr(fast, name)(boxes, boxes), getattr(stock, name)(boxes, boxes), strict=True
        )
    kept = stock.non_max_suppression(boxes.astype(float), scores, 0.3)
    np.testing.assert_array_equal(fast.non_max_suppression(boxes.astype(float), scores, 0.3), kept, strict=True)
