"""MONAI's `sliding_window_inference`, which its inferers call."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastcore import inferers
from fastcore._compat import inferers as stock
from fastcore._targets.compare import compare, copies
from fastcore._targets.target import Reporter, Target, Unsupported, summary
from fastcore._tree import map_leaves
from fastcore.backend import BackendError

_CHECKED_CHANNELS = 2  # a check keeps these of every window's output. All of them may not fit in memory


class _SlidingWindows(Target):
    part = "inferers"
    is_repeatable = False  # the predictor may draw numbers, or update its statistics

    def start(self, reporter: Reporter) -> None:
        self._reporter = reporter
        # The drop-in falls back through this name, whose function now leads back to the drop-in.
        reporter.at_uninstall(lambda: setattr(stock, "sliding_window_inference", self.function))
        stock.sliding_window_inference = self._run_for_drop_in  # type: ignore[assignment]

    def _run_for_drop_in(
        self, inputs: Any, roi_size: Any, size: Any, predictor: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        note = "MONAI blended some outputs: those that need a gradient, are not float32 on the CPU, or are buffered"
        self._reporter.note(note)
        return self.original(inputs, roi_size, size, predictor, *args, **kwargs)

    def run(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        return self._run_observed(lambda output: None, args, kwargs)

    def run_checked(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        """The stock code blends the outputs that the predictor gave to fastcore's, so the predictor runs once."""
        outputs: deque[Any] = deque()
        result = self._run_observed(lambda output: outputs.append(copies(_first_channels(output))), args, kwargs)
        call = inspect.signature(self.original).bind(*args, **kwargs)
        if not call.arguments.get("process_fn"):
            with reporter.checking() as record, torch.no_grad():
                call.arguments["predictor"] = lambda *args, **kwargs: outputs.popleft()
                if call.arguments.get("progress"):
                    call.arguments["progress"] = False
                record(compare(_first_channels(result), self.original(*call.args, **call.kwargs)))
        return result

    def _run_observed(self, observe: Callable[[Any], None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        predictor, has_predicted = args[3] if len(args) > 3 else kwargs.get("predictor"), False
        if not callable(predictor):
            raise Unsupported("the predictor is missing")

        def predict(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_predicted
            has_predicted = True
            observe(output := predictor(*args, **kwargs))
            return output

        if len(args) > 3:
            args = (*args[:3], predict, *args[4:])
        else:
            kwargs = kwargs | {"predictor": predict}
        try:
            return inferers.sliding_window_inference(*args, **kwargs)
        except Exception as error:
            if has_predicted or isinstance(error, BackendError):
                raise
            raise Unsupported(f"fastcore's version raised {summary(error)}") from None


def _first_channels(outputs: Any) -> Any:
    return map_leaves(lambda value: value[:, :_CHECKED_CHANNELS] if isinstance(value, Tensor) else value, outputs)


_SlidingWindows("monai.inferers.utils:sliding_window_inference")
