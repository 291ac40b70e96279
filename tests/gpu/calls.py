"""One public call for each op of the registry. Given `STOCK`, it makes the same call of MONAI or torch."""

from types import SimpleNamespace
from unittest import mock

import monai
import numpy as np
import torch
from monai import transforms as T
from monai.data import box_utils

import fastcore.boxes
import fastcore.data
import fastcore.inferers
import fastcore.losses
import fastcore.metrics
import fastcore.nn
import fastcore.optim
import fastcore.transforms
from fastcore._ops import zoom
from fastcore._ops.vote import Ballot, vote
from fastcore._ops.warp import Grid, warp
from fastcore._targets.monai import registration
from fastcore._targets.torch.networks import norm
from tests.boxes.samples import corners
from tests.nn.networks import replacing_small_transformers

KEYS = ("image", "label")
STOCK = SimpleNamespace(
    **{name: getattr(monai, name) for name in ("data", "inferers", "losses", "metrics", "transforms")},
    boxes=box_utils,
    optim=torch.optim,
    nn=SimpleNamespace(accelerate=lambda model: model),
)


def volumes(device):
    """Logits and class indices."""
    return torch.randn(2, 3, 6, 7, 9).to(device), torch.randint(3, (2, 1, 6, 7, 9)).float().to(device)


def masks(device):
    return [monai.networks.one_hot(volumes(device)[1], 3) for _ in range(2)]


def with_gradients(value, *inputs):
    return value, torch.autograd.grad(value.square().sum(), inputs)


def dice(library, device):
    logits, label = volumes(device)
    criterion = library.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    return with_gradients(criterion(logits.requires_grad_(), label), logits)


def steps(name, **options):
    def call(library, device):
        params = [torch.randn(size).to(device).requires_grad_() for size in (5, 300)]
        optimizer = getattr(library.optim, name)(params, lr=0.1, weight_decay=0.1, **options)
        for _ in range(3):
            for param in params:
                param.grad = torch.randn(param.shape).to(device)
            optimizer.step()
        return params

    return call


def voted(library, device):
    """Only the patch of nnU-Net reaches this op. A step of one voxel along the last axis."""
    labels = volumes(device)[0][0].mul(3).to(torch.int16)
    if library is STOCK:
        return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=-1)
    affine, shape = torch.eye(3, 4, device=device), labels.shape[1:]
    affine[2, 3] = 1
    return vote(labels, Ballot(shape, (0, 0, 0), shape, affine=affine, outside=-1))


def warped(library, device):
    """Only the patch of TorchIO reaches this op. A step of one voxel along the last axis."""
    volume = volumes(device)[0][0]
    if library is STOCK:
        return torch.nn.functional.pad(volume[..., 1:], (0, 1), value=-1)
    i, j, k = (torch.arange(length, dtype=torch.float64, device=device) for length in volume.shape[1:])
    rows = i.new_zeros(len(i), len(j), 3, 2)
    rows[..., 0, 0], rows[..., 1, 0], rows[..., 2, :] = i[:, None], j, 1
    return warp(volume, Grid(rows, torch.stack([k**0, k]), 0), True, i.new_full((len(volume),), -1), volume.dtype)


def blend(library, device):
    return library.inferers.sliding_window_inference(volumes(device)[0], 4, 3, torch.cos, mode="gaussian")


def box_convert(library, device):
    return library.boxes.convert_box_mode(corners(9).to(device), "xyxy", "ccwh")


def box_overlap(library, device):
    first, second = (corners(9, extent=20).to(device).requires_grad_() for _ in range(2))
    return with_gradients(library.boxes.box_giou(first, second), first, second)


def nms(library, device):
    return library.boxes.non_max_suppression(corners(40, extent=20).to(device), torch.rand(40).to(device), 0.2)


def channels(library, device):
    post, logits = library.transforms, volumes(device)[0][0]
    chain = [post.Activations(softmax=True), post.AsDiscrete(argmax=True, to_onehot=3), post.AsDiscrete(threshold=0.5)]
    chain += [post.Activations(sigmoid=True)]
    cleaning = [post.KeepLargestConnectedComponent(), post.FillHoles()]
    return [each(logits) for each in chain], [each(logits.argmax(0, keepdim=True).float()) for each in cleaning]


def layers(*makers):
    def call(library, device):
        model = library.nn.accelerate(torch.nn.Sequential(*(make() for make in makers)).to(device))
        image = volumes(device)[0].requires_grad_()
        weights = torch.rand(model(image).shape).to(device)
        return with_gradients(model(image) * weights, image, *model.parameters()), list(model.buffers())

    return call


def batches(*makers, cached=()):
    def call(library, device):
        items = [{"image": torch.rand(1, 21, 22, 23), "label": torch.rand(1, 21, 22, 23).round()} for _ in range(2)]
        chain = [T.EnsureTyped(KEYS, device=device), *(make() for make in (*cached, *makers))]
        dataset = library.data.CacheDataset(items, T.Compose(chain).set_random_state(0), progress=False)
        return [[batch[key].as_tensor() for key in KEYS] for batch in library.data.DataLoader(dataset, batch_size=2)]

    return call


def surface(library, device):
    kinds = library.metrics.HausdorffDistanceMetric(percentile=95), library.metrics.SurfaceDistanceMetric()
    pair = masks(device)
    return [metric(*pair) for metric in (*kinds, library.metrics.SurfaceDiceMetric([1.0, 1.0]))]


def zoomed(library, device):
    """Only the patch of nnU-Net reaches this op."""
    logits, shape = volumes(device)[0], (9, 7, 12)
    if library is STOCK:
        return torch.nn.functional.interpolate(logits, shape, mode="trilinear")[0, 0]
    zoom.interpolate(logits[0, 0], zoom.make_grid(logits.shape[2:], shape), (), out := logits.new_empty(shape))
    return out


def registered(make, inputs):
    """Only the patch reaches these ops."""

    def call(library, device):
        module, field = make(), torch.randn(inputs, 1, 3, 5, 6, 7).to(device)
        target = next(each for each in (registration.WARP, registration.BENDING) if each.kind is type(module))
        return module(*field) if library is STOCK else target(module, *field)

    return call


CALLS = {
    "adam": steps("AdamW"),
    "attention": layers(lambda: torch.nn.Flatten(1, 3), lambda: monai.networks.blocks.SABlock(9, 3)),
    "bernoulli": layers(lambda: torch.nn.Dropout(0)),
    "blend": blend,
    "box_convert": box_convert,
    "box_overlap": box_overlap,
    "channels": channels,
    "convolution": layers(lambda: torch.nn.Conv3d(3, 8, 3), lambda: torch.nn.ConvTranspose3d(8, 2, 2, 2)),
    "dice": dice,
    "dice_metric": lambda library, device: library.metrics.DiceMetric()(*masks(device)),
    "gather": batches(
        lambda: T.RandCropByPosNegLabeld(KEYS, "label", (8, 8, 8), num_samples=2),
        lambda: T.RandFlipd(KEYS, 0.5),
        lambda: T.RandAffined(KEYS, prob=1.0, rotate_range=np.pi / 9, padding_mode="border"),
        lambda: T.RandStdShiftIntensityd("image", 0.5, prob=1.0),
        lambda: T.NormalizeIntensityd("image"),
        cached=[lambda: T.Spacingd(KEYS, (1.0, 1.0, 1.3), mode=("bilinear", "nearest"))],
    ),
    "grid_sample": registered(monai.networks.blocks.Warp, 2),
    "iou": lambda library, device: library.metrics.MeanIoU()(*masks(device)),
    "layer_norm": layers(lambda: torch.nn.LayerNorm(9)),
    "narrow": batches(lambda: T.RandFlipd(KEYS, 0.5), cached=[lambda: T.Flipd(KEYS, 0)]),
    "nms": nms,
    "norm": layers(
        lambda: torch.nn.InstanceNorm3d(3, affine=True), torch.nn.PReLU, lambda: torch.nn.BatchNorm3d(3), torch.nn.ReLU
    ),
    "normal": batches(lambda: T.RandGaussianNoised("image", 1.0)),
    "pooling": layers(lambda: torch.nn.Conv3d(3, 4, 1), lambda: torch.nn.MaxPool3d(2)),
    "product": layers(lambda: torch.nn.Linear(9, 20)),
    "registration": registered(monai.losses.BendingEnergyLoss, 1),
    "sgd": steps("SGD", momentum=0.9),
    "surface": surface,
    "transposition": layers(lambda: torch.nn.LayerNorm(9)),
    "vote": voted,
    "voxel_bits": batches(lambda: T.RandCropByLabelClassesd(KEYS, "label", (8, 8, 8), num_classes=2)),
    "warp": warped,
    "zoom": zoomed,
}


def results(op, device, library=fastcore):
    torch.manual_seed(0)
    # Small inputs are otherwise left to torch.
    limits = {"MIN_SIZES": dict.fromkeys(norm.MIN_SIZES, (1, 2)), "MIN_CUDA_BYTES": 0, "_LANES": 1}
    with mock.patch.multiple(norm, **limits), replacing_small_transformers():
        return CALLS[op](library, device)
