"""The box ops equal `reference` over shapes, strides, alignments and dtypes, on each instruction set."""

from functools import partial

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastcore import boxes as fast
from tests.boxes.samples import corners
from tests.faults.memory import FLOATS, as_array, by_reference, layouts, lengths, on_each_isa, split

seeds = st.integers(0, 2**31)
dtypes = st.sampled_from([torch.float32, torch.float64]) | st.sampled_from([*FLOATS, torch.int16, torch.int64])
containers = st.just(None) | st.tuples(st.booleans(), st.booleans())

# With the widths that each takes.
CONVERSIONS = [
    (fast.xyxy2xywh, [4, 5, 6, 7, 8, 9, 16, 17]),
    (partial(fast.xyxy2xywhn, w=64, h=128, clip=True), [4, 5, 8]),
    (partial(fast.xywhn2xyxy, w=2, h=4, padw=3), [4, 6]),
    (partial(fast.convert_box_mode, dst_mode="ccwh"), [4, 6]),
    (partial(fast.convert_box_to_standard_mode, mode="xywh"), [4, 6]),
    (lambda boxes: fast.clip_boxes_to_image(boxes, [70] * (boxes.shape[-1] // 2), False)[0], [4, 6]),
]


def held(values, layout, container):
    """As a tensor, or as an array if `container` has the options for one."""
    return (
        layout(values) if container is None or values.dtype is torch.bfloat16 else as_array(values, layout, *container)
    )


def twin(values, given):
    return values if isinstance(given, torch.Tensor) else values.numpy()


@on_each_isa
@given(
    conversion=st.sampled_from(CONVERSIONS).flatmap(lambda c: st.tuples(st.just(c[0]), st.sampled_from(c[1]))),
    leading=st.builds(split, st.just(0) | lengths(4096), st.integers(1, 3)) | st.just(()),
    dtype=dtypes,
    layout=layouts,
    container=containers,
    seed=seeds,
)
def test_conversions(backend, conversion, leading, dtype, layout, container, seed):
    torch.manual_seed(seed)
    function, width = conversion
    boxes = (torch.rand(*leading, width) * 100).sort(-1).values.to(dtype)
    given = held(boxes, layout, container)
    actual = function(given)
    assert set(backend.ran()) <= {"convert"}  # a float array skips the spy
    assert_close(actual, by_reference(backend, function, twin(boxes, given)))


def with_gradients(function, sets, upstream):
    values = function(*(boxes.requires_grad_() for boxes in sets))
    return values, *torch.autograd.grad(values, sets, upstream(torch.rand(values.shape).to(values.dtype)))


@on_each_isa
@given(
    name=st.sampled_from(["box_iou", "box_giou", "box_pair_giou", "box_area"]),
    batch=st.sampled_from([(), (), (1,), (3,)]),
    counts=st.tuples(st.just(0) | lengths(128), st.just(0) | lengths(512)),
    axes=st.integers(2, 3),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    lay=st.tuples(layouts, layouts, layouts),
    seed=seeds,
)
def test_overlaps_and_their_gradients(backend, name, batch, counts, axes, dtype, lay, seed):
    torch.manual_seed(seed)
    counts = {"box_area": counts[1:], "box_pair_giou": counts[1:] * 2}.get(name, counts)
    sets = [corners(*batch, count, axes=axes, dtype=dtype, extent=40) for count in counts]
    function = getattr(fast, name)
    torch.manual_seed(seed)
    actual = with_gradients(function, [layout(boxes) for layout, boxes in zip(lay, sets, strict=False)], lay[2])
    assert set(backend.ran()) == {"overlap", "gradient"}
    torch.manual_seed(seed)
    expected = by_reference(backend, with_gradients, function, [boxes.double() for boxes in sets], lambda u: u)
    assert_close(actual, tuple(t.to(dtype) for t in expected))


@on_each_isa
@given(
    count=lengths(300),
    axes=st.integers(2, 3),
    extent=st.sampled_from([0, 40, 1000]),
    dtypes=st.tuples(dtypes, dtypes, st.sampled_from([torch.int64, torch.uint8, torch.float32])),
    lay=st.tuples(layouts, layouts, layouts),
    container=containers,
    limit=st.sampled_from([-0.1, 0, 0.1, 0.5, 1]),
    most=st.sampled_from([-1, 1, 7, 2**70]),
    seed=seeds,
)
def test_suppression(backend, count, axes, extent, dtypes, lay, container, limit, most, seed):
    torch.manual_seed(seed)
    plain = corners(count, axes=axes, extent=extent), torch.randn(count) * 5, torch.randint(3, (count,))
    plain = [values.to(dtype) for values, dtype in zip(plain, dtypes, strict=True)]
    given = [held(values, layout, container) for values, layout in zip(plain, lay, strict=True)]
    actual = fast.non_max_suppression(*given[:2], limit, most), fast.batched_nms(*given, limit, most)
    assert backend.ran() == ["suppress"] * 2
    plain[0] = twin(plain[0], given[0])
    assert_close(actual[0], by_reference(backend, fast.non_max_suppression, *plain[:2], limit, most))
    assert_close(actual[1], by_reference(backend, fast.batched_nms, *plain, limit, most))
