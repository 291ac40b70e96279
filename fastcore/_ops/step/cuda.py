"""The step in kernels/_step.py: one tiny launch for the step counts, and one per dtype, or two with clipping."""

from __future__ import annotations

from collections import defaultdict

import torch

from fastcore._ops.launch import capturing, launch, on
from fastcore._ops.step import reference, tables
from fastcore._ops.step.schedule import Schedule
from fastcore._ops.step.spec import GradientScaling, Group, State
from fastcore.kernels import _step as kernels


def step(
    groups: list[Group], state: State, schedule: Schedule | None, scaling: GradientScaling, device: torch.device
) -> bool:
    found = tables.collect(groups, state, device)
    if found is None:
        return False
    rows, sizes, written, grads = found
    with on(device):
        # The rate is a tensor once the position is on the device. A captured upload would reset it at every replay.
        if schedule and not isinstance(groups[0].lr, torch.Tensor) and capturing(device):
            raise RuntimeError(
                "the fused schedule has taken no step since it was built, loaded or changed, so a CUDA graph could "
                "not advance it; call optimizer.step() once before capturing"
            )
        uploads = tables.Uploads(device)
        table, launches = uploads.table(rows), uploads.blocks(sizes)
        scale, found_inf = (t if t is None else t.to(device, non_blocking=True) for t in scaling[:2])
        parts, count, adam = None, 0, groups[0].adam
        if scaling.norm is not None:
            parts = table.new_empty(sum(programs for _, programs, _ in launches) + 1, dtype=torch.float64)
            for dtype, programs, blocks in launches:
                options = {"DTYPE": kernels.DTYPES[dtype], "BLOCK": tables.BLOCK}
                launch(kernels.grad_norm_kernel, programs, table, blocks, scale, parts, count, **options)
                count += programs
        settings = uploads.settings(groups, schedule, scaling.max_norm)
        scalars = settings.new_empty(len(grads) * kernels.SCALARS.value)
        counter = schedule.device_state(device) if schedule else None
        if counter is not None:
            uploads.keep_if_captured(counter)
        launch(
            kernels.step_scalars_kernel,
            1,
            *(table, settings, scalars, counter, scale, found_inf, parts, scaling.norm, len(grads), len(groups), count),
            ADAM=adam,
        )
        for dtype, programs, blocks in launches:
            options = {"ADAM": adam, "DTYPE": kernels.DTYPES[dtype], "BLOCK": tables.BLOCK}
            launch(kernels.step_update_kernel, programs, table, scalars, blocks, found_inf, **options)
    # Autograd cannot see a raw write. Without this, a stale backward pass gives wrong gradients silently.
    torch.autograd.graph.increment_version(written + grads if scaling.rescales else written)
    return True


def self_check(device: torch.device) -> None:
    ramp = torch.arange(tables.BLOCK + 3, dtype=torch.float32, device=device)
    for adam, moments in ((True, ("exp_avg", "exp_avg_sq")), (False, ("momentum_buffer",))):
        results = []
        for run in (step, reference.step):
            param = ramp.sin()
            param.grad = ramp.cos()
            entries = {key: ramp + 1 + index for index, key in enumerate(moments)} | {"step": ramp.new_ones(())}
            group = Group([param], moments, 0.0, adam, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1)
            schedule = Schedule({"kind": "cosine", "period": 5, "floor": 0.01}, [0.5], 2)
            schedule.bind([{}])
            scaling = GradientScaling(ramp[2], ramp[0], 3.0, ramp.new_empty(()))
            with torch.no_grad():
                run([group], defaultdict(dict, {param: entries}), schedule, scaling, param.device)
            results.append((param, entries, scaling.norm, schedule.position))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
