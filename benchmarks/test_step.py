"""One step of an optimizer and of its cosine schedule."""

import functools
import time

import torch
from monai.networks.nets import DenseNet121, UNet

from fastcore import optim

TITLE = "An optimizer and its cosine schedule, one step"
MODELS = {
    "3D UNet": lambda: UNet(3, 1, 3, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2),
    "DenseNet121": lambda: DenseNet121(2, 3, 2),
    "small UNet": lambda: UNet(2, 1, 2, (16, 32, 64), (2, 2), num_res_units=1, norm="batch"),
}
# class, arguments, and whether GradScaler and clipping take part
STEPS = {
    "Adam": ("Adam", {}, False),
    "AdamW": ("AdamW", {}, False),
    "SGD": ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 1e-4}, False),
    "Adam+scaler+clip": ("Adam", {}, True),
}
CASES = {f"{step} {model}": (MODELS[model], *STEPS[step]) for step in STEPS for model in MODELS}
UNUSUAL = {
    "3D UNet of 49M": lambda: UNet(3, 1, 3, (51, 102, 204, 408, 816), (2, 2, 2, 2), num_res_units=2),
    "Linear(3, 1)": lambda: torch.nn.Linear(3, 1),
    "DenseNet121 channels last": lambda: MODELS["DenseNet121"]().to(memory_format=torch.channels_last),
    "3D UNet one thread": MODELS["3D UNet"],
}
CASES |= {f"Adam {name}": (model, *STEPS["Adam"]) for name, model in UNUSUAL.items()}
# In training, a forward and a backward pass push the optimizer's code and tensors out of the CPU's caches.
BETWEEN_PASSES = {f"Adam+decay {model}, between passes": model for model in ("DenseNet121", "small UNet")}
CASES |= {case: (MODELS[model], "Adam", {"weight_decay": 1e-5}, False) for case, model in BETWEEN_PASSES.items()}
INPUTS = {"DenseNet121": (2, 3, 32, 32), "small UNet": (4, 1, 96, 96)}
STEPS_PER_TURN = 2
TORCH = {"torch default": {}, "torch foreach": {"foreach": True}, "torch fused": {"fused": True}}
CONTENDERS = ["fastcore", *TORCH, "floor"]
PERIOD = 1_000_000


def build(contender, params, kind, options, scaled):
    ours = contender == "fastcore"
    extra = {"fused": True, "max_grad_norm": 1.0 if scaled else None} if ours else TORCH[contender]
    optimizer = getattr(optim if ours else torch.optim, kind)(params, **options, **extra)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, PERIOD, fused=ours)
    if not scaled:
        return optimizer.step if ours else lambda: (optimizer.step(), scheduler.step())

    scaler = torch.amp.GradScaler(params[0].device.type, growth_interval=PERIOD)
    fresh = [scaler.scale(param.grad) for param in params]

    def step():
        # The step shrinks the gradients in place, so each contender pays for this stand-in for a backward pass.
        torch._foreach_copy_([param.grad for param in params], fresh)
        if not ours:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=None if contender == "torch default" else True)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()

    return step


def floor(params, kind):
    """The memory traffic of a step without scaling or clipping: read the gradient; read and write the rest."""
    size = sum(param.numel() for param in params)
    grad, param, *moments = (params[0].new_ones(size).detach() for _ in range(3 if kind == "SGD" else 4))
    return lambda: (param.add_(grad, alpha=1e-9), [moment.neg_() for moment in moments])


@functools.lru_cache(maxsize=1)
def contenders(case, device):
    model, kind, options, scaled = CASES[case]
    runs, stepped = {}, []
    for name in CONTENDERS[:-1]:
        torch.manual_seed(0)
        params = list(model().to(device).parameters())
        for param in params:
            param.grad = torch.randn_like(param)
        runs[name] = build(name, params, kind, options, scaled)
        for _ in range(3):
            runs[name]()
        stepped.append(params)
        torch.testing.assert_close(params, stepped[0])
    return runs | {"floor": floor(params, kind)}


@functools.lru_cache(maxsize=1)
def training_pass(name, device):
    """A forward and a backward pass of another copy of the model, so that the contenders' gradients stay equal."""
    model, input = MODELS[name]().to(device), torch.randn(INPUTS[name], device=device)
    return lambda: torch.autograd.grad(model(input).square().mean(), list(model.parameters()))


def test_step(request, record, entry):
    case, device, contender = entry
    step = contenders(case, device)[contender]
    if case not in BETWEEN_PASSES:
        request.getfixturevalue("race")(step)
        return
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for _ in range(STEPS_PER_TURN):
        training_pass(BETWEEN_PASSES[case], device)()
        wait()
        start = time.perf_counter()
        step()
        wait()
        record([time.perf_counter() - start])
