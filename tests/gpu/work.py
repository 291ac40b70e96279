"""What a call asks of the stand-in's GPU, with the patch and without."""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import torch

from fastcore import patch
from fastcore._ops.gather import cuda, spec
from tools import cuda_standin
from tools.cuda_standin import traffic

TABLE_BYTES = 4096  # for the tables that describe a kernel's work, which do not grow with the volume


class Work(NamedTuple):
    launches: int
    moved: int  # bytes
    syncs: int
    downloaded: int  # bytes

    def is_within(self, stock):
        is_lean = self.launches <= stock.launches and self.moved <= 1.2 * stock.moved + TABLE_BYTES
        # Where stock takes the volume to the host, that costs more than any kernel.
        spares_a_trip = stock.downloaded > TABLE_BYTES and self.downloaded <= stock.downloaded
        return self.syncs <= stock.syncs and (is_lean or spares_a_trip)


def bytes_read(plan):
    """The most that one of the gather's kernels reads for a plan."""
    voxels, channels = math.prod(plan.size), len(plan.source)
    taps = 8 if plan.mode == spec.LINEAR else math.prod(each.indices.shape[1] for each in plan.taps if each)
    read = channels * min(voxels * taps, math.prod(plan.window)) * plan.source.itemsize
    buffers = [plan.displacement, *(step.a for step in plan.program if step.opcode == spec.ADD_BUFFER)]
    return read + sum(each.nbytes for each in buffers if each is not None)


@contextlib.contextmanager
def counting_gathers():
    write, totals, launch = cuda._write, cuda._totals, cuda._launch_plans

    def counted_write(plans, outs, labels):
        traffic.add(sum(out.nbytes for out in outs))
        write(plans, outs, labels)

    def counted_launch(name, plans, *rest):
        traffic.add(sum(map(bytes_read, plans)))
        launch(name, plans, *rest)

    def counted_totals(summaries, fan_in):
        traffic.add(2 * summaries.nbytes)
        return totals(summaries, fan_in)

    with mock.patch.multiple(cuda, _write=counted_write, _launch_plans=counted_launch, _totals=counted_totals):
        yield


def measured(prepare):
    """The work and the result of the call that `prepare()` returns. An earlier call takes the first-use checks."""
    for _ in range(2):
        torch.manual_seed(0)
        call = prepare()
        with traffic.counting() as moved, counting_gathers():
            before = cuda_standin.counters()
            result = call()
            asked = cuda_standin.counters().since(before)
    return Work(asked.launches, sum(moved), asked.syncs, asked.downloaded_bytes), result


def with_patch(prepare):
    """As `measured`, and the patch's report."""
    patch.install(quiet=True)
    try:
        return *measured(prepare), patch.report()
    finally:
        patch.uninstall()
