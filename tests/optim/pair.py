"""What the tests of the optimizers share."""

import torch

import fastcore.optim

SHAPES = [(), (0,), (7,), (4, 3, 5, 2), (2100,)]


class Pair:
    """The same parameters under our optimizer and, in float64, under torch's unfused one."""

    def __init__(self, tensors, groups=lambda params: params, kind="Adam", **options):
        self.params = [t.requires_grad_() for t in tensors]
        self.exact = [t.detach().cpu().to(torch.float64, copy=True).requires_grad_() for t in tensors]
        self.ours = getattr(fastcore.optim, kind)(groups(self.params), **options)
        unfused = {k: v for k, v in options.items() if k not in ("fused", "capturable", "max_grad_norm")}
        self.theirs = getattr(torch.optim, kind)(groups(self.exact), **unfused | {"foreach": False})
        self.norm = None

    def step(self, count=1, layout=lambda grad: grad, skip=(), scale=None, found_inf=False):
        """With a scale, ours is driven as GradScaler drives it."""
        for _ in range(count):
            for index, (param, exact) in enumerate(zip(self.params, self.exact, strict=True)):
                grad = torch.randn_like(param)
                both = layout(grad * (scale or 1)), grad.to("cpu", torch.float64, copy=True)
                param.grad, exact.grad = (None, None) if index in skip else both
            if scale:
                self.ours.grad_scale, self.ours.found_inf = torch.tensor(
                    [scale, found_inf], device=param.device
                ).float()
            self.ours.step()
            self.ours.grad_scale = self.ours.found_inf = None
            if self.ours.max_grad_norm:
                self.norm = torch.nn.utils.clip_grad_norm_(self.exact, self.ours.max_grad_norm)
            if not found_inf:
                self.theirs.step()

    def check(self, rtol=1e-5, atol=1e-6):
        sides = []
        for params, optimizer in ((self.params, self.ours), (self.exact, self.theirs)):
            sides.append([{"param": p, "grad": p.grad, **optimizer.state.get(p, {})} for p in params])
        torch.testing.assert_close(*sides, rtol=rtol, atol=atol, check_dtype=False, check_device=False)
        torch.testing.assert_close(
            self.ours.grad_norm, self.norm, check_dtype=False, check_device=False, rtol=1e-5, atol=0
        )


def tensors(backend, shapes=SHAPES, dtype=torch.float32):
    return [torch.randn(shape, device=backend.device).to(dtype) for shape in shapes]
