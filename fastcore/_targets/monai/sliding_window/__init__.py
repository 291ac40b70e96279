"""MONAI's `sliding_window_inference`, which its inferers call, with each window weighed and added in one pass."""

from __future__ import annotations

import inspect
import math
from collections import deque
from types import SimpleNamespace
from typing import Any

import torch
from monai.data import MetaTensor
from monai.utils import convert_to_dst_type
from torch import Tensor

from fastcore._compat.tracing import is_plain_eager
from fastcore._ops.errors import BackendError
from fastcore._ops.select import select_if_compiled
from fastcore._ops.volume import FLOATS, plain
from fastcore._targets.compare import compare, copies
from fastcore._targets.monai.sliding_window.stitching import ValueStitcher, add_outputs, output_grids
from fastcore._targets.monai.sliding_window.windows import Grid, Outputs, WindowPredictor, pack, unpack
from fastcore._targets.target import Reporter, Target, Unsupported, summary
from fastcore._targets.torch.networks.calls import keeps_samples_apart
from fastcore._targets.upstream import Upstream
from fastcore._tree import map_leaves

_MERGED_VOXELS = 3 << 16  # small batches join up to this size, as each call of a network has a fixed cost
_CHECKED_CHANNELS = 2  # a check keeps these of every window's output. All of them may not fit in memory


class _SlidingWindows(Target):
    part = "inferers"
    is_repeatable = False  # the predictor may draw numbers, or update its statistics

    def run(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Outputs:
        return self._blend(reporter, self._bind(args, kwargs))

    def run_checked(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Outputs:
        """The stock code blends the outputs that the predictor gave to fastcore's, so the predictor runs once."""
        call, outputs = self._bind(args, kwargs), deque[Any]()
        predictor = call.arguments["predictor"]

        def recording(*args: Any, **kwargs: Any) -> Any:
            outputs.append(copies(_first_channels(output := predictor(*args, **kwargs))))
            return output

        call.arguments["predictor"] = recording
        result = self._blend(reporter, call)
        with reporter.checking() as record, torch.no_grad():
            call.arguments.update(predictor=lambda *args, **kwargs: outputs.popleft(), progress=False)
            record(compare(_first_channels(result), self.original(*call.args, **call.kwargs)))
        return result

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        call = inspect.signature(self.original).bind(*args, **kwargs)
        call.apply_defaults()
        return call

    def _blend(self, reporter: Reporter, call: inspect.BoundArguments) -> Outputs:
        given = SimpleNamespace(**call.arguments)
        try:
            predict = _plan(given)
            if reporter.is_patch:  # the drop-in gives MONAI's bits, and torch rounds differently in another batch
                call.arguments["sw_batch_size"] = predict.grid.sw_batch_size = _merged_batch_size(given, predict.grid)
            batches = predict.batches()
        except Exception as error:  # nothing has been predicted yet, so the stock code can still have its try
            if not reporter.is_patch or isinstance(error, (Unsupported, BackendError)):
                raise
            raise Unsupported(f"fastcore's version raised {summary(error)}") from None
        stitchers: list[ValueStitcher] = []
        for windows in batches:
            keys, outputs = unpack(prediction := predict(windows))
            if not stitchers:  # only a prediction shows its dtype, and whether it needs gradients
                if not all(_is_plain(output) and output.dtype in FLOATS for output in outputs):
                    reporter.count("its outputs need a gradient, or are not float32 or narrower")
                    call.arguments["predictor"] = predict.replaying(windows, prediction)
                    return self.original(*call.args, **call.kwargs)
                grids = output_grids(predict.grid, outputs, predict.weights, _device(given))
                stitchers = [ValueStitcher(each) for each in grids]
            add_outputs(stitchers, outputs, windows)
            del prediction, outputs  # before the predictor makes the next

        # MONAI's last step, which gives a lone output the metadata of the inputs, and a tuple's or dictionary's none.
        inputs = given.inputs
        like = MetaTensor([]).copy_meta_from(inputs, copy_attr=False) if isinstance(inputs, MetaTensor) else inputs
        return convert_to_dst_type(pack(keys, [each.result() for each in stitchers]), like, device=_device(given))[0]


def _plan(call: Any) -> WindowPredictor:
    if call.process_fn or call.buffer_steps:
        raise Unsupported("it has a process_fn or buffer_steps")
    if not _is_plain(call.inputs) or not (call.roi_weight_map is None or _is_plain(call.roi_weight_map)):
        raise Unsupported("its inputs or weights need a gradient, are being traced, or are not ordinary tensors")
    grid = Grid(call.inputs, call.roi_size, call.overlap, call.sw_batch_size)
    if call.inputs.dtype != torch.float32 or len(grid.roi_size) > 3:
        raise Unsupported("its inputs are not float32, or have more than three spatial axes")
    if not select_if_compiled("blend", device := _device(call)):
        raise Unsupported(f"there is no compiled kernel for {device.type} tensors")
    return WindowPredictor(call, grid)


def _merged_batch_size(call: Any, grid: Grid) -> int:
    """A larger one where the predictor gets nothing but small windows on the CPU, and no code can count its calls."""
    batches_at_once = _MERGED_VOXELS // (grid.sw_batch_size * math.prod(grid.roi_size))
    has_more = call.args or call.kwargs or call.with_coord or call.progress
    is_on_cpu = call.inputs.is_cpu and torch.device(call.sw_device or "cpu").type == "cpu"
    may_merge = batches_at_once > 1 and is_on_cpu and not has_more and keeps_samples_apart(call.predictor)
    return grid.sw_batch_size * (batches_at_once if may_merge else 1)


def _device(call: Any) -> torch.device:
    """Where the outputs are blended. A GPU is given its number, since each is checked before its first use."""
    return torch.empty(0, device=call.device or call.inputs.device).device


def _is_plain(tensor: object) -> bool:
    """Whether it is a tensor that neither autograd nor a compiler or tracer needs to follow."""
    if not isinstance(tensor, Tensor) or torch.compiler.is_compiling():
        return False
    tensor = plain(tensor, "tensor")
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return is_plain_eager(tensor) and not needs_gradient


def _first_channels(outputs: Any) -> Any:
    return map_leaves(lambda value: value[:, :_CHECKED_CHANNELS] if isinstance(value, Tensor) else value, outputs)


SLIDING_WINDOWS = _SlidingWindows("monai.inferers.utils:sliding_window_inference")
INFERER = Upstream("monai.inferers.inferer:SlidingWindowInferer")  # whose drop-in imitates its call
