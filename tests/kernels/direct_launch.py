"""Run as a program: checks that a direct launch gives Triton's launcher what Triton's own launch gives it.

The kernels are compiled, and a mock driver records each launch in place of running it.
"""

import itertools
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from fastcore._compat import triton_launch
from fastcore._ops.box_convert import cuda as box_convert
from fastcore._ops.launch import launch
from fastcore._targets.monai.boxes.formats import PLANS
from fastcore.kernels import _step
from tools.kernel_report.cases import CASES

launches, handles = [], itertools.count(1)


def described(value):
    return (value.dtype, value.shape, value.data_ptr() % 16) if isinstance(value, torch.Tensor) else value


def record(*arguments):
    launches.append([*arguments[:6], *map(described, arguments[9:])])  # between them lie the profiler's hooks


driver = SimpleNamespace(
    get_current_device=lambda: 0,
    stream=7,
    get_current_stream=lambda device: driver.stream,
    get_current_target=lambda: GPUTarget("cuda", 80, 32),
    launcher_cls=lambda source, metadata: record,
    utils=SimpleNamespace(
        load_binary=lambda *_: (object(), next(handles), 32, 0, 1024),
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 1 << 20},
    ),
)


def launched_by(calls):
    launches.clear()
    for call in calls:
        call()
    return launches.copy()


def main():
    triton.runtime.driver.set_active(driver)
    memory, plan = torch.empty(200), PLANS["xyxy", "ccwh"]
    # These differ only in what Triton specialises on: the alignment, the dtype, and a count of 1 or of 16.
    boxes = [memory[:28], memory[1:29], memory[:28].double(), memory[:4], memory[:64]]
    calls = [partial(box_convert.convert, each.view(-1, 4), plan) for each in boxes]
    names = ("Dice: fp32, odd length", "softmax: 2 classes", "metric: threshold", "IoU: 2D", "area: 2D, odd length")
    calls += [CASES[name] for name in (*names, "SGD: fp32, scheduled, clipped")]

    with mock.patch.object(triton_launch, "can_launch_directly", return_value=False):
        expected = launched_by(calls)
    assert launched_by(calls) == expected
    with mock.patch.object(triton.JITFunction, "run", None):
        assert launched_by(calls) == expected
        driver.stream = 8
        assert launched_by(calls[:1])[0][3] == 8

    triton.knobs.runtime.launch_enter_hook.add(print)
    assert not triton_launch.can_launch_directly()
    triton.knobs.runtime.launch_enter_hook.remove(print)

    table, blocks, parts = torch.empty(9, dtype=torch.int64), torch.empty(2, dtype=torch.int32), memory.double()
    with pytest.raises(TypeError, match="takes first at run time"):
        launch(
            _step.grad_norm_kernel, 1, table, blocks, None, parts, first=0, DTYPE=triton.language.float32, BLOCK=1024
        )
    print(f"{len(expected)} launches agree")


if __name__ == "__main__":
    main()
