"""The Dice losses, forward plus backward."""

import functools

import monai.losses
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import fastcore.losses

TITLE = "Losses, forward and backward"

dice = monai.losses.DiceLoss(sigmoid=True, squared_pred=True, batch=True, smooth_nr=0.01, smooth_dr=0.01)


def pair(name, **options):
    return getattr(fastcore.losses, name)(**options), getattr(monai.losses, name)(**options)


LOSSES = {
    "Dice+BCE": (
        fastcore.losses.DiceBceMultilabelLoss(),
        lambda pred, label: 0.5 * dice(pred, label) + 0.5 * binary_cross_entropy_with_logits(pred, label),
    ),
    "DiceCE": pair("DiceCELoss", softmax=True, to_onehot_y=True),
    "DiceFocal": pair("DiceFocalLoss", sigmoid=True),
    "Tversky": pair("TverskyLoss", softmax=True, to_onehot_y=True, alpha=0.3, beta=0.7),
}

# shape, logits' dtype, labels' dtype, memory format. The first word of a case is its loss.
PLAIN = (torch.float32, torch.float32, torch.contiguous_format)
COMPACT = (torch.bfloat16, torch.uint8, torch.contiguous_format)
LAST = (torch.float32, torch.float32, torch.channels_last_3d)
CASES = {
    "Dice+BCE 2x3x96^3": ((2, 3, 96, 96, 96), *PLAIN),
    "Dice+BCE 20x3x96^3": ((20, 3, 96, 96, 96), *PLAIN),
    "Dice+BCE 4x3x160x160x80": ((4, 3, 160, 160, 80), *PLAIN),
    "Dice+BCE 8x3x256^2": ((8, 3, 256, 256), *PLAIN),
    "Dice+BCE 2x2x17^2": ((2, 2, 17, 17), *PLAIN),
    "Dice+BCE 2x3x96^3 bf16, uint8": ((2, 3, 96, 96, 96), *COMPACT),
    "Dice+BCE 2x3x96^3 channels last": ((2, 3, 96, 96, 96), *LAST),
    "Dice+BCE 3x1x61x67x71": ((3, 1, 61, 67, 71), *PLAIN),
    "Dice+BCE 2x3x96^3 one thread": ((2, 3, 96, 96, 96), *PLAIN),
    "DiceCE 2x14x96^3": ((2, 14, 96, 96, 96), *PLAIN),
    "DiceCE 2x14x96^3 bf16, uint8": ((2, 14, 96, 96, 96), *COMPACT),
    "DiceCE 2x14x96^3 channels last": ((2, 14, 96, 96, 96), *LAST),
    "DiceCE 1x118x48^3": ((1, 118, 48, 48, 48), *PLAIN),
    "DiceCE 1x2x3^2": ((1, 2, 3, 3), *PLAIN),
    "DiceFocal 2x3x96^3": ((2, 3, 96, 96, 96), *PLAIN),
    "Tversky 2x3x96^3": ((2, 3, 96, 96, 96), *PLAIN),
}
CONTENDERS = ["fastcore", "MONAI", "MONAI compiled", "floor"]


def step(criterion, pred, label):
    loss = criterion(pred, label)
    return loss, *torch.autograd.grad(loss, pred)


def floor(pred, label):
    """The traffic alone: read both inputs twice, and write a gradient that is already allocated."""
    x, t = (tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.float32) for tensor in (pred, label))
    out = torch.empty_like(x)
    if len(x) == len(t):
        return lambda: (torch.dot(x, t), torch.add(x, t, out=out))
    return lambda: (x.sum(), t.sum(), t.sum(), out.copy_(x))


@functools.lru_cache(maxsize=1)
def contenders(case, device):
    shape, logits, labels, layout = CASES[case]
    torch.manual_seed(0)
    torch.compiler.reset()
    pred = (3 * torch.randn(shape)).to(device, logits, memory_format=layout).requires_grad_()
    name = case.split()[0]
    label = torch.rand(shape) < 0.3 if name in ("Dice+BCE", "DiceFocal") else torch.randint(shape[1], pred[:, :1].shape)
    label = label.to(device, labels, memory_format=layout)
    ours, theirs = LOSSES[name]

    def stock(pred, label):
        # MONAI needs float32 here: it refuses uint8 labels, and its half-precision sums are wrong.
        return theirs(pred.float(), label.float())

    criteria = ours, stock, torch.compile(stock, dynamic=False)
    runs = [functools.partial(step, criterion, pred, label) for criterion in criteria]
    loss, gradient = runs[0]()
    for run in runs[1:]:
        # Loose, since MONAI's float32 norms drift at these sizes. The tests compare with float64.
        torch.testing.assert_close(run(), (loss, gradient), rtol=2e-2, atol=2e-2 * gradient.abs().max().item())
    return dict(zip(CONTENDERS, [*runs, floor(pred, label)], strict=True))


def test_dice(race, entry):
    case, device, contender = entry
    race(contenders(case, device)[contender])
