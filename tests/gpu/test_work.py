"""On CUDA tensors, no replacement launches more kernels than stock, moves 1.2 times its bytes, or syncs more often."""

import copy
import sys
from functools import partial

import monai
import pytest
import torch
from monai import transforms as T
from monai.data import box_utils

import fastcore.losses
from fastcore import backend as backends
from fastcore import patch
from fastcore._targets.target import TARGETS, Observer
from fastcore._targets.torch.networks import norm
from fastcore._tree import map_leaves
from tests.boxes.samples import corners
from tests.gpu.work import measured, with_patch
from tests.lazy.cases import CASES
from tests.lazy.harness import KEYS, assert_matches, forget_drawn_matrices, volume

pytestmark = pytest.mark.filterwarnings("ignore:.*(foregrounds|no available indices|no invertible transforms)")
DEVICE, CLASSES = "cuda:0", 14


@pytest.fixture(autouse=True)
def chosen_as_for_a_user(gpu, counters):
    with backends.use("auto"):
        yield


def compare(prepare):
    """Our result, the stock one, and the patch's report."""
    (ours, result, report), (stock, expected) = with_patch(prepare), measured(prepare)
    assert ours.is_within(stock), f"{ours} against stock's {stock}"
    return result, expected, report


def to_gpu(tree):
    return map_leaves(lambda leaf: leaf.to(DEVICE) if isinstance(leaf, torch.Tensor) else leaf, copy.deepcopy(tree))


def dense(leaf):
    """Where stock returns a view, whatever takes the result has yet to copy it."""
    return leaf.contiguous() if isinstance(leaf, torch.Tensor) else leaf


# With non_blocking=True, MONAI returns before its download has arrived. Ours waits.
RULES = {name: case for name, case in CASES.items() if name != "structure: to device"}


def widened(leaf):
    return leaf.double() if isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float32 else leaf


@pytest.mark.parametrize("is_float64", [False, True], ids=["as given", "float64"])
@pytest.mark.parametrize("case", RULES.values(), ids=RULES)
def test_a_rule(case, is_float64):
    rank = case.ranks[-1]
    compose, items = T.Compose(case.transforms(rank)), [case.input(rank, seed) for seed in range(2)]
    items = map_leaves(widened, items) if is_float64 else items

    def prepare():
        given = to_gpu(items)
        forget_drawn_matrices(compose.set_random_state(0))
        return lambda: map_leaves(dense, [compose(item) for item in given])

    result, expected, _ = compare(prepare)
    assert_matches(result, expected, case.atol, case.ties)


def test_an_upload_that_is_not_to_block_does_not():
    compose = T.Compose([T.Flip(0), T.ToDevice(DEVICE, non_blocking=True)])
    work, result, _ = with_patch(lambda: partial(compose, torch.rand(1, 5, 6, 7)))
    assert (work.syncs, result.is_cuda) == (0, True)


def logits():
    return torch.randn(2, CLASSES, 8, 12, 16).to(DEVICE)


def labels():
    return logits().argmax(1, keepdim=True).float()


def loss(kind):
    criterion, given, wanted = kind(to_onehot_y=True, softmax=True), logits().requires_grad_(), labels()
    return lambda: torch.autograd.grad(criterion(given, wanted), given)


def on_fields(kind, count):
    return partial(kind(), *(logits()[:, :3] for _ in range(count)))


def metric(kind, *options):
    return partial(kind(*options), *(monai.networks.one_hot(labels() % 3, 3) for _ in range(2)))


def step(kind, **options):
    params = [torch.randn(size).to(DEVICE).requires_grad_() for size in (5, 3000)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = kind(params, lr=0.1, weight_decay=0.1, **options)
    optimizer.step()
    return optimizer.step


def on_boxes(name, *arguments):
    given = [corners(60, extent=60).to(DEVICE), *(each() if callable(each) else each for each in arguments)]
    return lambda: getattr(box_utils, name)(*given)


def more_boxes():
    return corners(60, extent=60).to(DEVICE)


def scores():
    return torch.rand(60).to(DEVICE)


def cache():
    steps = [T.Spacingd(KEYS, 1.1, mode=("bilinear", "nearest")), T.NormalizeIntensityd("image")]
    steps += [T.RandCropByPosNegLabeld(KEYS, "label", (8, 8, 8), num_samples=2), T.RandFlipd(KEYS, 0.5)]
    items = to_gpu([volume((20, 21, 22), seed) for seed in range(2)])
    return partial(monai.data.CacheDataset, items, T.Compose(steps).set_random_state(0), progress=False)


def export():
    forth = T.Compose([T.CenterSpatialCropd("image", 18), T.Spacingd("image", 1.5)])
    item = forth(to_gpu(volume((20, 21, 22))))
    item["pred"] = monai.data.MetaTensor(torch.randn(CLASSES, *item["image"].shape[1:]).to(DEVICE))
    return T.Invertd("pred", forth, "image", nearest_interp=False), item


def small_unet():
    return monai.networks.nets.UNet(3, 1, 2, (4, 8, 8), (2, 2), num_res_units=2)


def unet(wrap):
    model = small_unet().to(DEVICE)
    image = wrap(torch.randn(2, 1, 16, 16, 16).to(DEVICE))
    return lambda: model(image).sum().backward()


# By the target's name. Each prepares a call.
CALLS = {
    "Activations": lambda: partial(T.Activations(softmax=True), logits()[0]),
    "Adam": partial(step, torch.optim.AdamW),
    "Adam, fused": partial(step, torch.optim.AdamW, fused=True),
    "AsDiscrete": lambda: partial(T.AsDiscrete(argmax=True, to_onehot=CLASSES), logits()[0]),
    "BendingEnergyLoss": partial(on_fields, monai.losses.BendingEnergyLoss, 1),
    "CacheDataset, filled": cache,
    "CacheDataset, read": lambda: partial(cache()().__getitem__, 0),
    "Compose": lambda: partial(T.Compose([T.Flip(0), T.ScaleIntensityRange(0, 1, 2, 3)]), logits()[0]),
    "DiceCELoss": partial(loss, monai.losses.DiceCELoss),
    "DiceFocalLoss": partial(loss, monai.losses.DiceFocalLoss),
    "DiceLoss": partial(loss, monai.losses.DiceLoss),
    "DiceMetric": partial(metric, monai.metrics.DiceMetric),
    "DiffusionLoss": partial(on_fields, monai.losses.DiffusionLoss, 1),
    "FillHoles": lambda: partial(T.FillHoles(), labels()[0] % 3),
    "FocalLoss": partial(on_fields, monai.losses.FocalLoss, 2),
    "HausdorffDistanceMetric": partial(metric, monai.metrics.HausdorffDistanceMetric),
    "Invertd": lambda: partial(*export()),
    "KeepLargestConnectedComponent": lambda: partial(T.KeepLargestConnectedComponent(), labels()[0] % 3),
    "LocalNormalizedCrossCorrelationLoss": partial(on_fields, monai.losses.LocalNormalizedCrossCorrelationLoss, 2),
    "MeanIoU": partial(metric, monai.metrics.MeanIoU),
    "Module": partial(unet, torch.as_tensor),
    "Module, on a MetaTensor": partial(unet, monai.data.MetaTensor),
    "Novograd": partial(step, monai.optimizers.Novograd),
    "RemoveSmallObjects": lambda: partial(T.RemoveSmallObjects(5), labels()[0] % 2),
    "SGD": partial(step, torch.optim.SGD, momentum=0.9),
    "SGD, fused": partial(step, torch.optim.SGD, momentum=0.9, fused=True),
    "SurfaceDiceMetric": partial(metric, monai.metrics.SurfaceDiceMetric, [1.0, 1.0]),
    "SurfaceDistanceMetric": partial(metric, monai.metrics.SurfaceDistanceMetric),
    "TverskyLoss": partial(loss, monai.losses.TverskyLoss),
    "Warp": partial(on_fields, monai.networks.blocks.Warp, 2),
    "_MapDatasetFetcher": lambda: partial(list, monai.data.DataLoader(cache()(), batch_size=2)),
    "batched_nms": partial(on_boxes, "batched_nms", scores, lambda: (scores() * 3).long(), 0.3),
    "binary_cross_entropy_with_logits": partial(on_fields, torch.nn.BCEWithLogitsLoss, 2),
    "box_area": partial(on_boxes, "box_area"),
    "box_giou": partial(on_boxes, "box_giou", more_boxes),
    "box_iou": partial(on_boxes, "box_iou", more_boxes),
    "box_pair_giou": partial(on_boxes, "box_pair_giou", more_boxes),
    "clip_boxes_to_image": partial(on_boxes, "clip_boxes_to_image", (40, 40)),
    "convert_box_mode": partial(on_boxes, "convert_box_mode", "xyxy", "ccwh"),
    "compute_ssim_and_cs": partial(on_fields, partial(monai.losses.SSIMLoss, 3, win_size=3), 2),
    "soft_skel": partial(on_fields, monai.losses.SoftclDiceLoss, 2),
    "cross_entropy": partial(on_fields, torch.nn.CrossEntropyLoss, 2),
    "non_max_suppression": partial(on_boxes, "non_max_suppression", scores, 0.3),
    "collate_meta_tensor_fn": lambda: partial(monai.data.list_data_collate, [monai.data.MetaTensor(logits())] * 2),
    "decollate_batch": lambda: partial(monai.data.decollate_batch, {"pred": monai.data.MetaTensor(logits())}),
    "sliding_window_inference": lambda: partial(monai.inferers.sliding_window_inference, logits(), 8, 3, torch.cos),
}
ON_THE_HOST = {"LoadImage", "NibabelWriter"}


def test_every_target_has_a_call():
    patch.install(quiet=True)
    patch.uninstall()
    replacing = [each for each in TARGETS if each.library in ("torch", "monai") and not isinstance(each, Observer)]
    assert {each.title for each in replacing} - {name.partition(",")[0] for name in CALLS} == ON_THE_HOST


@pytest.mark.parametrize("name", CALLS)
def test_a_target(name):
    compare(CALLS[name])


def test_an_export_stores_the_labels_and_not_the_resampled_channels():
    def prepare():
        invert, item = export()
        compose = T.Compose([invert, T.AsDiscreted("pred", argmax=True)])

        def call():
            torch.cuda.reset_peak_memory_stats()
            before, result = torch.cuda.memory_allocated(), compose(item)["pred"]
            return result, torch.cuda.max_memory_allocated() - before

        return call

    (result, peak), (expected, _), _ = compare(prepare)
    assert_matches(result, expected, ties=1e-3)
    assert peak < 3 * result.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_blending_launches_one_kernel_for_each_window(dtype):
    def prepare():
        image, outputs = logits()[:1, :1], torch.randn(15, 1, CLASSES, 8, 4, 8).to(DEVICE, dtype)
        remaining = iter(outputs)
        return partial(monai.inferers.sliding_window_inference, image, (8, 4, 8), 1, lambda _: next(remaining), 0.5)

    (ours, result, _), (stock, expected) = with_patch(prepare), measured(prepare)
    assert torch.equal(result, expected)
    assert (ours.launches < stock.launches / 2, ours.moved < 0.6 * stock.moved) == (True, True), (ours, stock)


def test_a_fused_norm_moves_less_and_waits_no_more(monkeypatch):
    """It launches more kernels, which is why only a large one is fused."""
    monkeypatch.setattr(norm, "MIN_CUDA_BYTES", 0)

    def prepare():
        block = torch.nn.Sequential(torch.nn.InstanceNorm3d(CLASSES, affine=True), torch.nn.PReLU()).to(DEVICE)
        image = logits().requires_grad_()
        return lambda: torch.autograd.grad(block(image), [image, *block.parameters()], image)

    (ours, *_), (stock, _) = with_patch(prepare), measured(prepare)
    assert (ours.moved < 0.85 * stock.moved, ours.syncs) == (True, 0), f"{ours} against stock's {stock}"


def test_a_drop_in_loss_without_its_kernel_does_stocks_work(monkeypatch):
    monkeypatch.setattr("fastcore._ops.select._load_errors", {("dice", "cuda", torch.device(DEVICE)): "no Triton"})
    monkeypatch.setattr("fastcore._ops.select._warned", {"no Triton"})
    ours, stock = (measured(partial(loss, package.DiceCELoss))[0] for package in (fastcore.losses, monai.losses))
    assert ours.is_within(stock), f"{ours} against stock's {stock}"


def python_calls(wrap):
    """In a third pass of a UNet. Those that stand in for CUDA's kernels do not count."""
    call, count, depth = unet(wrap), 0, 0

    def profile(frame, event, _):
        nonlocal count, depth
        if event == "call" and (depth or "cuda_standin" in frame.f_code.co_filename):
            depth += 1
        elif event == "call":
            count += 1
        elif event == "return" and depth:
            depth -= 1

    call(), call()
    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return count


def python_calls_with_patch(wrap):
    patch.install(quiet=True)
    try:
        return python_calls(wrap)
    finally:
        patch.uninstall()


def test_a_network_of_small_layers_costs_no_more_python_calls_than_stock():
    assert python_calls_with_patch(torch.as_tensor) <= python_calls(torch.as_tensor)


def test_a_network_on_a_meta_tensor_takes_under_half_of_stocks_python_calls():
    assert python_calls_with_patch(monai.data.MetaTensor) < python_calls(monai.data.MetaTensor) / 2
