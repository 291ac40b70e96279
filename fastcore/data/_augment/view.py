"""An image that transforms have been applied to on paper, with the metadata that they would have given it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.utils import MetaKeys, TraceKeys, TraceStatusKeys
from torch import Tensor

from fastcore._ops.gather import gather
from fastcore._ops.gather.spec import ADD, COPY, FILL_BOX, MULTIPLY, Instruction, Plan
from fastcore._tree import as_plain_tensor, copied, map_leaves, wrap_as_subclass
from fastcore.data._storage import UNSIGNED, Stored

_NO_INVERSE = "fastcore fused this transform, which keeps no record to invert it by; pass fuse=False to the loader"
# The columns of a 3 x 4 matrix. At this size, tuples are several times faster than NumPy.
_UNMOVED: tuple[Sequence[float], ...] = ((1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 0))


class Hole(NamedTuple):
    start: tuple[int, ...]
    stop: tuple[int, ...]
    fill: np.ndarray  # for each channel


class View(Plan):
    """Its fields are replaced and never changed in place, so that a shallow copy is a new image."""

    def __init__(
        self, source: Tensor, dtype: torch.dtype, kind: type, attributes: dict[str, Any], backend: str
    ) -> None:
        super().__init__(source)
        self.intensity: np.ndarray | None = None  # each channel's gain, and then its bias
        self.holes: tuple[Hole, ...] = ()
        self.channels, self.ndim = source.shape[0], source.dim()
        self.dtype, self.kind, self.attributes, self.backend = dtype, kind, attributes, backend
        self.stored: Stored | None = None  # if the source is the cache's
        self.whole = True  # its values are the source's, as they lie
        self.rounded = False  # a cast may have lost something, which later arithmetic must not get back
        self.moved = _UNMOVED  # from its indices to those that its affine is for
        self.notes: dict[str, Any] = {}  # to add to the metadata
        self.fused = False  # an invertible transform has left no record

    @classmethod
    def of(cls, value: Any, backend: str) -> View | None:
        """None for anything but a plain channel-first 2-D or 3-D image."""
        stored = value if isinstance(value, Stored) else None
        if stored is None and type(value) not in (Tensor, MetaTensor):
            return None
        source, attributes = (stored.values, stored.attributes) if stored else (as_plain_tensor(value), vars(value))
        spatial = source.dim() - 1
        if spatial not in (2, 3) or not source.numel() or source.requires_grad or source.layout != torch.strided:
            return None
        if (source if stored is None else stored).dtype in UNSIGNED:
            return None
        affine = attributes.get("_meta", {}).get(MetaKeys.AFFINE)
        odd_affine = affine is not None and (
            type(affine) is not Tensor or not affine.is_cpu or affine.ndim != 2 or len(affine) <= spatial
        )
        if odd_affine or attributes.get("_pending_operations") or attributes.get("_spatial_ndim", 3) < spatial:
            return None
        if stored is None:
            return cls(source, source.dtype, type(value), attributes, backend)
        view = cls(
            source if source.device == stored.device else source.to(stored.device),
            stored.dtype,
            stored.kind,
            attributes,
            backend,
        )
        view.stored = stored
        return view

    def copy(self) -> View:
        twin = View.__new__(View)
        twin.__dict__ = self.__dict__.copy()
        return twin

    @property
    def program(self) -> tuple[Instruction, ...]:
        scaling = () if self.intensity is None else map(Instruction, (MULTIPLY, ADD), self.intensity)
        return (*scaling, *(Instruction(FILL_BOX, *hole) for hole in self.holes))

    @program.setter
    def program(self, _: tuple[Instruction, ...]) -> None:
        """It follows from `intensity` and `holes`, so what Plan sets is dropped."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.channels, *self.size[4 - self.ndim :])

    def track(self, tracked: bool | None = None) -> None:
        """As MONAI's convert_to_tensor, through which each of its transforms passes its input."""
        if not (get_track_meta() if tracked is None else tracked):
            self.kind, self.attributes, self.moved, self.notes, self.fused = Tensor, {}, _UNMOVED, {}, False
        elif self.kind is not MetaTensor:
            self.kind, self.attributes = MetaTensor, vars(MetaTensor(torch.empty((0,) * self.ndim)))

    def crop(self, starts: Sequence[int], sizes: Sequence[int]) -> None:
        """As a slice: it ends with the image."""
        for axis, start, size in zip(range(4 - self.ndim, 3), starts, sizes, strict=True):
            self._take(axis, int(start), min(int(size), self.size[axis] - int(start)), 1)

    def flip(self, spatial_axis: int) -> None:
        axis = spatial_axis + 4 - self.ndim
        self._take(axis, self.size[axis] - 1, self.size[axis], -1)

    def transpose(self, first: int, second: int) -> None:
        order, lead = [0, 1, 2], 4 - self.ndim
        order[first + lead], order[second + lead] = second + lead, first + lead

        permuted = itemgetter(*order)
        self.size, self.whole = permuted(self.size), False
        if self.mode == COPY:
            self.window, self.strides = self.size, permuted(self.strides)
        else:
            self.steps = permuted(self.steps)
        self.holes = tuple(Hole(permuted(hole.start), permuted(hole.stop), hole.fill) for hole in self.holes)
        if self.kind is MetaTensor:
            self.moved = (*permuted(self.moved), self.moved[3])

    def resample(self, steps: Sequence[np.ndarray], mode: int, padding: int, matrix: np.ndarray | None) -> None:
        """`steps` are in voxels from the centre. `matrix`, if the affine is to follow, maps new indices to old."""
        if self.mode != COPY or self.intensity is not None or self.holes or self.rounded:
            self._settle()
        lead, sizes = 4 - self.ndim, np.array(self.window)[:, None]
        full = [np.zeros((3, 1))] * lead + [np.pad(axis, ((lead, 0), (0, 0))) for axis in steps]
        # MONAI scales its grid as if an axis had two voxels or more.
        full = [axis * sizes / np.maximum(sizes, 2) for axis in full]
        self.steps = (full[0] + (sizes - 1) / 2, *full[1:])
        self.size, self.mode, self.padding = tuple(axis.shape[1] for axis in full), mode, padding
        self.dtype, self.whole = torch.float32, False
        if matrix is not None and self.kind is MetaTensor:
            step = np.eye(4)
            step[lead:, lead:] = matrix
            self.moved = tuple((step.T @ self.moved).tolist())

    def rescale(self, gain: Any, bias: Any, dtype: torch.dtype) -> None:
        """Each is one number or one per channel."""
        if self.rounded:
            self._settle()
        gain, bias = np.asarray(gain), np.asarray(bias)
        intensity = _neutral(self.channels) if self.intensity is None else self.intensity
        self.intensity = intensity * gain
        self.intensity[1] += bias
        self.holes = tuple(hole._replace(fill=hole.fill * gain + bias) for hole in self.holes)
        self.dtype, self.rounded, self.whole = dtype, dtype not in (torch.float32, torch.float64), False

    def punch(self, slices: Sequence[slice], fill: float) -> None:
        lead = 4 - self.ndim
        start, stop = (
            (0,) * lead + tuple(int(s.start) for s in slices),
            (1,) * lead + tuple(int(s.stop) for s in slices),
        )
        held = float(torch.tensor(fill, dtype=torch.float64).to(self.dtype))
        self.holes, self.whole = (*self.holes, Hole(start, stop, np.full(self.channels, held))), False

    def cast(self, dtype: torch.dtype) -> None:
        if dtype != self.dtype:
            if self.rounded:
                self._settle()
            exact = (
                dtype == torch.float64
                or (dtype == torch.float32 and self.source.itemsize <= 2)
                or self.source.dtype == dtype == torch.float32
            )
            self.dtype, self.rounded, self.whole = dtype, not exact, False

    def values(self) -> Tensor:
        """In memory of their own."""
        out = self.source.new_empty((1, *self.shape), dtype=self.dtype)
        gather(self.backend, [self], out)
        return out[0]

    def made(self) -> Any:
        """What MONAI would have at this point."""
        if self.kind is np.ndarray:
            return self.values().numpy()
        return wrap_as_subclass(self.values(), self.kind, map_leaves(copied, self.metadata()))

    def metadata(self) -> dict[str, Any]:
        """A MetaTensor's attributes. They may share memory with the cache."""
        if self.kind is not MetaTensor:
            return self.attributes
        meta, history = self.attributes["_meta"] | self.notes, self.attributes["_applied_operations"]
        if self.moved is not _UNMOVED:
            affine = meta[MetaKeys.AFFINE].numpy() if MetaKeys.AFFINE in meta else np.eye(4)
            affine = affine @ self._step(len(affine))
            meta[MetaKeys.AFFINE] = torch.from_numpy(affine)
            if "pixdim" in meta:
                spacing = np.sqrt(np.add.reduce(np.square(affine[:3, :3])))
                pixdim = meta["pixdim"] = copied(meta["pixdim"])
                pixdim[1:4] = torch.from_numpy(spacing) if isinstance(pixdim, Tensor) else spacing
        if self.fused:
            # Compose.inverse raises with this status, and a single transform's inverse with the class name.
            status = {TraceStatusKeys.PENDING_DURING_APPLY: [_NO_INVERSE]}
            history = [
                *history,
                {TraceKeys.CLASS_NAME: f"({_NO_INVERSE})", TraceKeys.ID: 0, TraceKeys.STATUSES: status},
            ]
        return self.attributes | {"_meta": meta, "_applied_operations": history}

    def _step(self, size: int) -> np.ndarray:
        """`moved` as an affine of that size."""
        if self.ndim == size == 4:
            return np.array([*zip(*self.moved, strict=True), (0.0, 0.0, 0.0, 1.0)])
        lead, moved, step = 4 - self.ndim, np.array(self.moved).T, np.eye(size)
        step[: 3 - lead, : 3 - lead], step[: 3 - lead, -1] = moved[lead:, lead:3], moved[lead:, 3]
        return step

    def _take(self, axis: int, start: int, count: int, step: int) -> None:
        self.size, self.whole = _with(self.size, axis, count), False
        if self.mode == COPY:
            self.offset += start * self.strides[axis]
            self.window, self.strides = self.size, _with(self.strides, axis, step * self.strides[axis])
        else:
            self.steps = _with(self.steps, axis, self.steps[axis][:, start::step][:, :count])
        for index, hole in enumerate(self.holes):
            low, high = hole.start[axis] - start, hole.stop[axis] - start
            low, high = (low, high) if step == 1 else (1 - high, 1 - low)
            taken = Hole(_with(hole.start, axis, max(low, 0)), _with(hole.stop, axis, max(high, 0)), hole.fill)
            self.holes = _with(self.holes, index, taken)
        if self.kind is MetaTensor:
            (x, y, z), (a, b, c) = self.moved[axis], self.moved[3]
            columns = self.moved if step == 1 else _with(self.moved, axis, (-x, -y, -z))
            self.moved = (*columns[:3], (a + start * x, b + start * y, c + start * z))

    def _settle(self) -> None:
        """Gathers what there is so far, for a step that one plan cannot add to it."""
        Plan.__init__(self, self.values())
        self.intensity, self.holes = None, ()
        self.stored, self.rounded = None, False


@functools.cache
def _neutral(channels: int) -> np.ndarray:
    return np.repeat([[1.0], [0.0]], channels, 1)


def _with(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return (*items[:index], item, *items[index + 1 :])
