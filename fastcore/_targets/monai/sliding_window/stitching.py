"""Puts one of the predictor's outputs together from its windows: as blended values, or as labels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fastcore._ops.blend import add_windows
from fastcore._ops.volume import plain
from fastcore._targets.monai.sliding_window.windows import Grid, Window


class OutputGrid:
    """The grid at the resolution of one output, with that output's channels and weights."""

    def __init__(self, grid: Grid, shape: Sequence[int], weights: Tensor) -> None:
        self.images, self.channels, self.roi_size, self.weights = grid.images, shape[1], tuple(shape[2:]), weights
        self.starts: list[list[int]] = []
        self.crop: tuple[slice, ...] = (slice(None), slice(None))  # takes the padding off a batch
        for axis, (starts, roi, length) in enumerate(zip(grid.starts, grid.roi_size, self.roi_size, strict=True)):
            zoom = length / roi
            # MONAI's starts. Where rounding gives one of its windows another length, it fails, and these are exact.
            fits = all(int((start + roi) * zoom) - int(start * zoom) == length for start in starts)
            self.starts.append([int(start * zoom) if fits else start * length // roi for start in starts])
            before, size = grid.padding_before[axis], grid.image_size[axis]
            self.crop += (slice(round(before * zoom), round((before + size) * zoom)) if size < roi else slice(None),)
        self.padded_size = [starts[-1] + length for starts, length in zip(self.starts, self.roi_size, strict=True)]

    def prepare(self, output: Tensor, windows: list[Window]) -> Tensor:
        """A batch's output, checked, as a plain tensor on the device that blends."""
        output = plain(output, "each of the predictor's outputs")
        expected = (len(windows), self.channels, *self.roi_size)
        if output.shape != expected:
            raise ValueError(
                f"for {len(windows)} windows the predictor must return the shape {expected}; got {tuple(output.shape)}"
            )
        return output.to(self.weights.device)


def output_grids(grid: Grid, outputs: Sequence[Tensor], weights: Tensor, device: torch.device) -> list[OutputGrid]:
    """A grid for each of the first batch's outputs, with its weights on the device that blends."""
    grids, resized = [], weights
    for output in outputs:
        shape = plain(output, "each of the predictor's outputs").shape
        if len(shape) != weights.dim() + 2 or 0 in shape:
            raise ValueError(
                f"the predictor must return (window, channel, ...), with {weights.dim()} spatial axes and none "
                f"empty; got the shape {tuple(shape)}"
            )
        if shape[2:] != weights.shape:  # MONAI resizes the previous output's weights, and not the window's
            resized = functional.interpolate(resized[None, None], shape[2:], mode="nearest-exact")[0, 0]
        grids.append(OutputGrid(grid, shape, (weights if shape[2:] == weights.shape else resized).to(device)))
    return grids


class ValueStitcher:
    """Blends an output over whole images."""

    def __init__(self, grid: OutputGrid) -> None:
        self.grid = grid
        self.sums = grid.weights.new_empty((grid.images, grid.channels, *grid.padded_size))

    def add(self, output: Tensor, windows: list[Window]) -> None:
        grid = self.grid
        for (image, _), predictions, indices in _groups(grid.prepare(output, windows), windows, None):
            add_windows(self.sums[image], [0] * len(grid.starts), predictions, grid.weights, grid.starts, indices)

    def result(self) -> Tensor:
        return self.sums[self.grid.crop]


class LabelStitcher:
    """Blends an output in a slab that is one window thick along `axis`, and keeps only the labels.

    The windows that share a start along that axis form a layer. After a layer's last window, the slab's planes
    before the next start are final. `decide` turns them into labels, and the others move to the slab's front.
    """

    def __init__(self, grid: OutputGrid, axis: int, decide: Callable[[Tensor], Tensor]) -> None:
        self.grid, self.axis, self.decide = grid, axis, decide
        size = [*grid.padded_size[:axis], grid.roi_size[axis], *grid.padded_size[axis + 1 :]]
        self.slab = grid.weights.new_empty((grid.channels, *size))
        like = decide(self.slab.new_zeros(grid.channels, 1))
        self.labels = like.new_empty((grid.images, len(like), *grid.padded_size))

    def add(self, output: Tensor, windows: list[Window]) -> None:
        grid, axis = self.grid, self.axis
        for (image, layer), predictions, indices in _groups(grid.prepare(output, windows), windows, axis):
            origin = [starts[layer] if other == axis else 0 for other, starts in enumerate(grid.starts)]
            add_windows(self.slab, origin, predictions, grid.weights, grid.starts, indices)
            if all(i == len(grid.starts[other]) - 1 for other, i in enumerate(indices[-1]) if other != axis):
                self._finish_layer(image, layer)

    def _finish_layer(self, image: int, layer: int) -> None:
        dim, starts, thickness = self.axis + 1, self.grid.starts[self.axis], self.grid.roi_size[self.axis]
        step = starts[layer + 1] - starts[layer] if layer + 1 < len(starts) else thickness
        if not step:  # at a lower resolution, two layers can start at one voxel
            return
        # Along a later axis the final planes are not contiguous, and deciding on all costs less than copying them.
        labels = self.decide(self.slab[:, :step] if self.axis == 0 else self.slab)
        self.labels[image].narrow(dim, starts[layer], step).copy_(labels.narrow(dim, 0, step))
        for start in range(step, thickness, step):  # a step at a time, so that no copy overlaps its source
            planes = min(step, thickness - start)
            self.slab.narrow(dim, start - step, planes).copy_(self.slab.narrow(dim, start, planes))

    def result(self) -> Tensor:
        return self.labels[self.grid.crop].contiguous()


def add_outputs(
    stitchers: Sequence[ValueStitcher | LabelStitcher], outputs: Sequence[Tensor], windows: list[Window]
) -> None:
    if len(outputs) != len(stitchers):
        raise ValueError(f"the predictor returned {len(stitchers)} outputs at first, and then {len(outputs)}")
    for stitcher, output in zip(stitchers, outputs, strict=True):
        stitcher.add(output, windows)


def _groups(
    predictions: Tensor, windows: list[Window], axis: int | None
) -> Iterator[tuple[tuple[int, int], Tensor, list[tuple[int, ...]]]]:
    """Splits a batch by image and, given an axis, by layer. Yields those two, the predictions, and their indices."""
    first = 0
    for key, group in itertools.groupby(windows, lambda w: (w.image, 0 if axis is None else w.place[axis])):
        indices = [window.place for window in group]
        yield key, predictions[first : first + len(indices)], indices
        first += len(indices)
