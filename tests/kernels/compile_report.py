"""Prints, as JSON, what the kernels compile to for the architecture given, such as 90. It needs no GPU.

The real launch code runs on CPU tensors, over a driver that compiles each launch instead of running it. So the
specialisations are the ones that users get. TRITON_INTERPRET must be unset.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastcore._backends import dice as op
from fastcore._backends import dice_metric as readings
from fastcore._backends.cuda import dice, dice_metric, step
from fastcore._backends.schedule import Schedule
from fastcore._backends.step import Group, Guard


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    wide = r"\.global[.\w:]*\.(?:v4\.[bfu]32|v2\.[bfu]64)"
    return {
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_loads": len(re.findall("ld" + wide, kernel.asm["ptx"])),
        "wide_stores": len(re.findall("st" + wide, kernel.asm["ptx"])),
    }


def run_dice(logits, labels, weighted=False, **fields):
    spec = op.DiceSpec(indices=labels.shape[1] < logits.shape[1], **{"form": op.SQUARED, "term": op.BINARY} | fields)
    loss, slopes = op._outputs(logits, spec)
    weights = op.Weights(*[torch.ones(logits.shape[1])] * 3 * weighted)
    dice.forward(logits, labels, weights, spec, loss, slopes)
    dice.backward(logits, labels, weights.positive, spec, slopes, loss, torch.empty_like(logits))


def run_classes(classes, dtype=torch.float32, last=False, **fields):
    logits = torch.empty(2, 4096, classes, dtype=dtype).mT if last else torch.empty(2, classes, 4096, dtype=dtype)
    fields = {"activation": op.SOFTMAX, "form": op.PLAIN, "term": op.CATEGORICAL} | fields
    run_dice(logits, torch.empty(2, 1, 4096, dtype=torch.uint8), **fields)


def run_step(dtype, adam=True, guarded=False):
    param, moments = torch.empty(5001, dtype=dtype), ("a", "b", "c") if adam else ("a",)
    param.grad = torch.empty_like(param)
    state = {param: {key: torch.empty_like(param) for key in moments} | {"step": torch.zeros(())}}
    schedule, guard = None, Guard()
    if guarded:
        schedule = Schedule({"kind": "cosine", "period": 10, "floor": 0.0}, [0.1], 0)
        schedule.bind([{}])
        guard = Guard(torch.ones(()), torch.zeros(()), 1.0, torch.zeros(()))
    assert step.step([Group([param], moments, 0.1, adam)], state, schedule, guard, param.device)


odd, even, last = torch.empty(2, 3, 5001), torch.empty(1, 3, 4096), torch.empty(2, 5001, 3).mT
CASES = {
    "fp32, odd length": lambda: run_dice(odd, odd),
    "fp16 and bool, weighted": lambda: run_dice(even.half(), even.bool(), True, form=op.PLAIN, reduce=False),
    "bf16 and uint8": lambda: run_dice(odd.bfloat16(), odd.byte()),
    "fp32 and int64, soft": lambda: run_dice(odd, odd.long(), form=op.SOFT),
    "focal": lambda: run_dice(odd, odd, True, term=op.FOCAL),
    "softmax, 2 classes": lambda: run_classes(2),
    "softmax, 14 classes, weighted": lambda: run_classes(14, weighted=True, by_mass=True),
    "softmax, 128 classes, fp16": lambda: run_classes(128, torch.float16),
    "strided: softmax, 32 classes, bf16, channels last": lambda: run_classes(32, torch.bfloat16, last=True),
    "softmax, focal": lambda: run_classes(5, term=op.FOCAL),
    "softmax, ignored index": lambda: run_classes(5, term=op.NO_TERM, ignore_index=255),
    "no activation, ignored mask": lambda: run_dice(
        even, even, activation=op.IDENTITY, term=op.NO_TERM, ignore_index=1
    ),
    "strided: softmax, odd length": lambda: run_dice(odd, odd, activation=op.SOFTMAX, term=op.CATEGORICAL),
    "metric, masks": lambda: dice_metric.count(odd, odd.bool(), readings.MASKS, 3, None),
    "metric, threshold": lambda: dice_metric.count(even, even, readings.THRESHOLD, 3, 0),
    "metric, argmax": lambda: dice_metric.count(even.half(), even[:, :1].long(), readings.ARGMAX, 3, 255),
    "strided: metric, indices of 100 classes": lambda: dice_metric.count(
        even[:, :1], even[:, :1], readings.INDICES, 100, None
    ),
    "strided: channels last": lambda: run_dice(last, odd),
    "strided: one voxel": lambda: run_dice(odd[:, :, :1], odd[:, :, :1]),
    **{
        f"{'adam' if adam else 'sgd'} {dtype}{', scheduled, scaled and clipped' * guarded}": functools.partial(
            run_step, dtype, adam, guarded
        )
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)
        for adam in (True, False)
        for guarded in (False, True)
    },
}

if __name__ == "__main__":
    report, launch = [], triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        report.append({"case": case, **describe(launch(self, *args, grid=grid, warmup=True, **options))})

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    for case in CASES:
        CASES[case]()
    print(json.dumps(report))
