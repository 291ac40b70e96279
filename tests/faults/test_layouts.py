"""Every op of the extension equals `reference` over shapes, strides, alignments and dtypes, on each instruction set."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import transforms as T
from torch.testing import assert_close

from fastcore import losses, optim
from fastcore.data import CacheDataset, DataLoader
from fastcore.metrics import DiceMetric
from tests.faults.memory import (
    ALL,
    FLOATS,
    as_array,
    by_reference,
    gaps_are_untouched,
    layouts,
    lengths,
    on_each_isa,
    on_the_best_isa,
    split,
)
from tests.losses.contract import TOLERANCE, assert_gradient, sample, with_gradient

seeds = st.integers(0, 2**31)
volumes = st.builds(
    lambda batch, channels, voxels, axes: (batch, channels, *split(voxels, axes)),
    st.integers(1, 3),
    st.sampled_from([2, 3, 4, 5, 7, 33]),
    lengths(256, 512, 4096),
    st.integers(1, 3),
)

LOSSES = [
    ("DiceBceMultilabelLoss", {"reduction": "none", "pos_weight": 2.0}, "masks"),
    ("DiceLoss", {"sigmoid": True, "soft_label": True}, "masks"),
    ("DiceLoss", {"softmax": True, "to_onehot_y": True, "reduction": "none"}, "indices"),
    ("DiceCELoss", {"softmax": True, "to_onehot_y": True}, "indices"),
    ("DiceCELoss", {"softmax": True, "squared_pred": True, "label_smoothing": 0.1}, "one-hot"),
    ("DiceFocalLoss", {"sigmoid": True, "batch": True}, "masks"),
    ("TverskyLoss", {"softmax": True, "to_onehot_y": True, "alpha": 0.3}, "indices"),
]


@on_each_isa
@given(
    loss=st.sampled_from(LOSSES),
    shape=volumes,
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(ALL)),
    lay=st.tuples(layouts, layouts, layouts),
    one_label=st.booleans(),
    seed=seeds,
)
def test_losses(backend, loss, shape, dtypes, lay, one_label, seed):
    torch.manual_seed(seed)
    name, options, kind = loss
    criterion = getattr(losses, name)(**options)
    pred, label = (t.to(dtype) for t, dtype in zip(sample(shape, kind), dtypes, strict=True))
    label = lay[1](label[:1]).expand(label.shape) if one_label else lay[1](label)
    x = lay[0](pred).requires_grad_()
    value = criterion(x, label)
    upstream = torch.rand(value.shape) + 0.5
    (gradient,) = torch.autograd.grad(value, x, lay[2](upstream))
    assert backend.ran() == ["forward", "backward"]
    expected = by_reference(backend, with_gradient, criterion, pred.double(), label.double(), upstream.double())
    assert_close(value.double(), expected[0], rtol=TOLERANCE, atol=1e-12)
    assert_gradient(gradient, expected[1])


@on_each_isa
@given(
    reading=st.sampled_from(["masks", "indices", "sigmoid", "softmax"]),
    kind=st.sampled_from(["masks", "indices"]),
    shape=volumes,
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(ALL), st.sampled_from(ALL)),
    lay=st.tuples(layouts, layouts),
    ignore_index=st.sampled_from([None, 1, 255]),
    seed=seeds,
)
def test_the_metric(backend, reading, kind, shape, dtypes, lay, ignore_index, seed):
    torch.manual_seed(seed)
    logits, label = sample(shape, kind)
    from_logits = reading if reading in ("sigmoid", "softmax") else False
    pred = logits.to(dtypes[0]) if from_logits else sample(shape, reading)[1].to(dtypes[1])
    label = label.to(dtypes[2])
    metric = DiceMetric(num_classes=shape[1], ignore_index=ignore_index, from_logits=from_logits)
    scores = metric(lay[0](pred), lay[1](label))
    assert backend.ran() == ["count"]
    assert_close(scores, by_reference(backend, metric, pred, label), rtol=0, atol=0, equal_nan=True)


OPTIMIZERS = [
    (optim.Adam, {}),
    (optim.AdamW, {"amsgrad": True}),
    (optim.SGD, {"weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
]
parameters = st.tuples(
    st.builds(split, st.just(0) | lengths(1024, 8192), st.integers(1, 4)) | st.just(()),
    st.sampled_from([*FLOATS, torch.float64]),
    layouts.filter(lambda layout: not layout.negated),
    layouts,
)


@on_each_isa
@given(
    kind=st.sampled_from(OPTIMIZERS),
    specs=st.lists(parameters, min_size=1, max_size=3),
    state=layouts.filter(lambda layout: not layout.negated),
    seed=seeds,
)
def test_the_step(backend, kind, specs, state, seed):
    torch.manual_seed(seed)
    plain = [torch.randn(shape).to(dtype) for shape, dtype, _, _ in specs]
    laid = [spec[2](values) for spec, values in zip(specs, plain, strict=True)]
    ours, theirs = (kind[0](params, lr=0.1, **kind[1]) for params in (laid, plain))
    for _ in range(2):
        for spec, a, b in zip(specs, laid, plain, strict=True):
            b.grad = torch.randn_like(b)
            a.grad = spec[3](b.grad)
        ours.step()
        assert backend.ran() == ["step"]
        by_reference(backend, theirs.step)
        for a, b in zip(laid, plain, strict=True):
            assert_close([a.clone(), ours.state[a]], [b, theirs.state[b]])
            assert gaps_are_untouched(a)
            # Both start the next step from the same numbers, and ours from a state that lies elsewhere.
            a.copy_(b)
            ours.state[a] = {key: state(value) for key, value in theirs.state[b].items()}


def batch(image, steps):
    torch.manual_seed(1)  # the loader seeds the transforms from it
    steps = T.Compose([make() for make in steps])
    loader = DataLoader(CacheDataset([{"image": image}] * 2, steps, progress=False), batch_size=2)
    return torch.as_tensor(next(iter(loader))["image"]).as_subclass(torch.Tensor)


MOVES = [
    lambda: T.RandFlipd("image", 1.0),
    lambda: T.RandSpatialCropd("image", 19),
    lambda: T.RandRotate90d("image", 1.0, max_k=1, spatial_axes=(0, -1)),
    lambda: T.RandCoarseDropoutd("image", 2, 2, fill_value=1, prob=1.0),
]
images = st.builds(
    lambda channels, middle, last: (channels, *middle, last),
    st.integers(1, 3),
    st.lists(st.integers(1, 5), min_size=1, max_size=2),
    lengths(256),
)


@on_each_isa
@given(
    shape=images,
    dtype=st.sampled_from([*FLOATS, torch.uint8, torch.int8, torch.int16]),
    result=st.sampled_from([dtype for dtype in ALL if dtype is not torch.bool]),
    layout=layouts,
    moves=st.lists(st.sampled_from(MOVES), min_size=1, max_size=3),
    seed=seeds,
)
def test_the_gather_copies(backend, shape, dtype, result, layout, moves, seed):
    torch.manual_seed(seed)
    moves = [move for move in moves if result != torch.float64 or move is not MOVES[-1]] or MOVES[:1]  # torch's job
    image, steps = (torch.rand(shape) * 100).to(dtype), [*moves, lambda: T.EnsureTyped("image", dtype=result)]
    actual = batch(layout(image), steps)
    assert (backend.name, "gather") in backend.calls
    assert_close(actual, by_reference(backend, batch, image, steps), rtol=0, atol=0)


@on_each_isa
@given(
    shape=images,
    dtype=st.sampled_from([*FLOATS, torch.uint8]),
    layout=layouts,
    padding=st.sampled_from(["zeros", "border", "reflection"]),
    seed=seeds,
)
def test_the_gather_resamples(backend, shape, dtype, layout, padding, seed):
    torch.manual_seed(seed)
    image = torch.rand(shape).to(dtype) if dtype.is_floating_point else torch.rand(shape).round().to(dtype)
    steps = [
        MOVES[0],
        lambda: T.RandAffined("image", prob=1.0, rotate_range=0.3, translate_range=3, padding_mode=padding),
    ]
    actual = batch(layout(image), steps)
    assert (backend.name, "gather") in backend.calls
    assert_close(actual, by_reference(backend, batch, image, steps), rtol=0, atol=1e-4)


@on_the_best_isa  # this loop has one build
@given(
    shape=st.builds(split, st.sampled_from([1024, 1031, 4095, 4096, 4098, 8200]), st.integers(1, 4)),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.int16, torch.int32, torch.int64]),
    odd=st.sampled_from([0, 255, 256, -1, -(2**15), 2**15, 2**31, 2**62, 0.5, -0.0, torch.nan, torch.inf]),
    place=st.sampled_from([0, 1023, -1]),
    layout=layouts,
    array=st.booleans(),
)
def test_the_cache_narrows_without_loss(backend, shape, dtype, odd, place, layout, array):
    values = torch.randint(4, shape).to(dtype)
    values.view(-1)[place] = torch.tensor(odd, dtype=torch.float64).to(dtype)
    # A transform makes the array, since the cache does not narrow memory that its caller can change unnoticed.
    make = T.Lambda(lambda _: {"x": as_array(values, layout) if array else layout(values)})
    dataset = CacheDataset([0], make, progress=False)
    assert np.asarray(torch.as_tensor(dataset[0]["x"]).resolve_neg()).tobytes() == values.numpy().tobytes()
    fits = (d for d in (torch.uint8, torch.int16, torch.int32) if d.itemsize < dtype.itemsize)
    exact = (d for d in fits if values.to(d).to(dtype).numpy().tobytes() == values.numpy().tobytes())
    assert dataset._cache[0]["x"].values.dtype == next(exact, dtype)
