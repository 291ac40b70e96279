"""Prints the CPU time that the host spends on each GPU call, beside its peer's. It never waits for the GPU.

Run `python -m tools.host_cost` on a GPU, or without one under `python -m tools.cuda_standin --kernels skip`. The
stand-in's launches cost less than a driver's, which flatters whichever side launches more kernels.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import monai.losses
import torch
from monai.networks.blocks import ADN
from monai.networks.nets import DenseNet121, UNet

import fastcore.backend
import fastcore.losses
import fastcore.nn
import fastcore.optim
from fastcore._compat.loss_modules import assert_without_sync
from fastcore._ops import select
from fastcore._ops.registry import OPS
from tools import cuda_standin

TURNS, CALLS = 15, 20  # few enough calls in a turn that a GPU's queue does not fill

Call = Callable[[], object]


def adam(model: Callable[[], torch.nn.Module]) -> Iterator[Call]:
    """One step, beside torch's with fused=True."""
    for kind in (fastcore.optim.Adam, torch.optim.Adam):
        params = list(model().cuda().parameters())
        for param in params:
            param.grad = torch.zeros_like(param)
        yield kind(params, weight_decay=1e-5, fused=True).step


def loss(name: str) -> Iterator[Call]:
    """The loss and its gradient, beside MONAI's."""
    logits = torch.zeros(2, 3, 16, 16, 16, device="cuda", requires_grad=True)
    labels = torch.zeros_like(logits[:, :1])
    # A skipped kernel does not write the flag that the loss asserts, so it asserts a true one.
    dice, true = select.implementation("dice", "cuda"), labels.new_ones(())
    dice.assert_without_sync = lambda _, message: assert_without_sync(true, message)
    for package in (fastcore.losses, monai.losses):
        criterion = getattr(package, name)(softmax=True, to_onehot_y=True)
        yield partial(lambda criterion: torch.autograd.grad(criterion(logits, labels), logits), criterion)


def norm() -> Iterator[Call]:
    """The forward and backward pass of MONAI's block, accelerated and as it is."""
    block = ADN("NDA", 16, "PRELU", "INSTANCE", 3).cuda()
    input = torch.empty(2, 16, 96, 96, 96, device="cuda", requires_grad=True)  # a small one is left to torch
    for each in (fastcore.nn.accelerate(copy.deepcopy(block)), block):
        yield partial(lambda m, leaves: torch.autograd.grad(m(input), leaves, input), each, [input, *each.parameters()])


CASES: dict[str, Callable[[], Iterator[Call]]] = {
    "Adam, DenseNet121": partial(adam, lambda: DenseNet121(2, 3, 2)),
    "Adam, UNet": partial(adam, lambda: UNet(3, 1, 3, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2)),
    "Dice loss and gradient": partial(loss, "DiceLoss"),
    "DiceCE loss and gradient": partial(loss, "DiceCELoss"),
    "Instance norm, PReLU and gradient": norm,
}


def milliseconds(calls: list[Call]) -> list[float]:
    """Each call's median over the turns, in the CPU time of all threads. The calls take turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(TURNS):
        for call, taken in zip(calls, times, strict=True):
            call()
            torch.cuda.synchronize()
            start = time.process_time()
            for _ in range(CALLS):
                call()
            taken.append((time.process_time() - start) / CALLS * 1e3)
    return [statistics.median(taken) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.host_cost", description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="only the cases whose name holds this, such as Adam")
    words = parser.parse_args().words
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU; run this under `python -m tools.cuda_standin --kernels skip`")
    if cuda_standin.active():
        print("Host time on the stand-in runtime. No kernel runs, and this is not a GPU result.")
        for name in (name for name, op in OPS.items() if "cuda" in op.backends):
            select.implementation(name, "cuda").self_check = lambda device: None  # it would find no results
    print(f"{'ms per call':<36}{'fastcore':>9}{'peer':>9}{'ratio':>7}")
    # Waking autograd's thread for the GPU costs both sides the same, and once for a whole network.
    with fastcore.backend.use("cuda"), torch.autograd.set_multithreading_enabled(False):
        for name in (name for name in CASES if words in name):
            ours, theirs = milliseconds(list(CASES[name]()))
            print(f"{name:<36}{ours:>9.3f}{theirs:>9.3f}{ours / theirs:>7.2f}", flush=True)


if __name__ == "__main__":
    main()
