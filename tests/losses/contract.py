"""What the tests of the losses share."""

import monai.losses
import torch

import fastcore.losses

TOLERANCE = 2e-5
OLD_MONAI = not hasattr(monai.losses.DiceLoss(), "ignore_index")  # 1.6.0

LAYOUTS = {
    "contiguous": lambda t: t,
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.mT.contiguous().mT,
    "channel slice": lambda t: torch.cat([t, t], 1)[:, t.shape[1] :],
    "every other voxel": lambda t: t.repeat_interleave(2, 3)[..., ::2],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "expanded": lambda t: t[:1, :1].expand(t.shape),
}


def with_gradient(function, pred, label, upstream=None):
    pred = pred.detach().requires_grad_()
    loss = function(pred, label)
    return loss.detach().cpu(), torch.autograd.grad(loss, pred, upstream)[0].cpu()


def assert_gradient(actual, expected):
    """To 2e-5 of the largest element, plus the rounding to the gradient's own dtype."""
    info = torch.finfo(actual.dtype)
    floor = TOLERANCE * expected.abs().max().item() + info.smallest_normal * info.eps
    torch.testing.assert_close(actual.double(), expected, rtol=info.eps / 2, atol=floor)


def stock_loss(name, options):
    """MONAI's loss, with all of its arithmetic in float64."""
    criterion = getattr(monai.losses, name)(**options).double()
    return lambda x, t: criterion(x.as_subclass(StaysDouble), t.as_subclass(StaysDouble)).as_subclass(torch.Tensor)


class StaysDouble(torch.Tensor):
    """MONAI's focal loss calls .float() on whatever it is given."""

    def float(self):
        return self.double()


def sample(shape, labels, device="cpu", scale=3.0):
    """Logits, and labels of the kind named."""
    indices = torch.randint(shape[1], (shape[0], 1, *shape[2:]))
    target = {
        "indices": indices.float(),
        "one-hot": torch.zeros(shape).scatter_(1, indices, 1),
        "masks": (torch.rand(shape) < 0.3).float(),
        "soft": torch.rand(shape),
    }[labels]
    return (scale * torch.randn(shape)).to(device), target.to(device)


def check(backend, name, pred, label, passes=1, **options):
    """The fused loss and gradient equal MONAI's in float64, and the backend computed them."""
    criterion = getattr(fastcore.losses, name)(**options)
    x = pred.detach().requires_grad_()
    loss = criterion(x, label)
    upstream = torch.rand(loss.shape) + 0.5
    (gradient,) = torch.autograd.grad(loss, x, upstream.to(loss.device))
    assert backend.ran() == ["forward"] * passes + ["backward"] * passes
    expected = with_gradient(stock_loss(name, options), pred.cpu().double(), label.cpu().double(), upstream.double())
    assert (loss.dtype, gradient.dtype) == (torch.float32, pred.dtype)
    torch.testing.assert_close(loss.cpu().double(), expected[0], rtol=TOLERANCE, atol=1e-12)
    assert_gradient(gradient.cpu(), expected[1])
    return gradient, expected[1]
