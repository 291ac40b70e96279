"""`LoadImage` outside a Compose, as in `ImageDataset`, and the NIfTI writer behind `SaveImage`."""

from __future__ import annotations

import copy
import gzip
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from isal import igzip
from monai.data import MetaTensor, NibabelWriter, get_track_meta
from monai.transforms import LoadImage, SpatialResample
from monai.utils import convert_to_tensor, ensure_tuple
from torch import Tensor

from fastcore._lazy import executor
from fastcore._lazy.backends import Backends, missing_backend
from fastcore._targets.compare import compare
from fastcore._targets.difference import Difference
from fastcore._targets.monai.fusing.planning import FUSING
from fastcore._targets.monai.rules import dtypes
from fastcore._targets.monai.rules.pictures import is_picture
from fastcore._targets.monai.rules.reading import is_nifti, load_files, load_picture
from fastcore._targets.monai.rules.registry import SAMPLER, UnsupportedSample
from fastcore._targets.monai.rules.regrid import Sampling, regrid, spatial_affine
from fastcore._targets.monai.sample import ARRAY, Sample, lazy_image
from fastcore._targets.subclasses import check_unchanged
from fastcore._targets.target import Reporter, Target, Unsupported, copied_function
from fastcore._tree import as_plain_tensor


class _Load(Target):
    part = "transforms"

    def name(self, loader: Any, /, filename: Any, reader: Any = None) -> str | None:
        if reader is not None or not FUSING.get() or not isinstance(filename, (str, os.PathLike, list, tuple)):
            return None
        is_known = is_picture(loader, filename) or (filename and is_nifti(loader, ensure_tuple(filename)))
        return self.title if is_known else None

    def run(self, reporter: Reporter, loader: Any, /, filename: Any, reader: Any = None) -> Any:
        if reason := missing_backend(torch.device("cpu")):
            raise Unsupported(reason)
        metas: list[Any] = []

        def load(stand_in_reader: Any) -> dict[Any, Any]:
            loaded = self.original(loader, filename, stand_in_reader)
            metas.extend(() if loader.image_only else loaded[1:])
            return {ARRAY: loaded if loader.image_only else loaded[0]}

        try:
            if is_picture(loader, filename) and (loader.image_only or get_track_meta()):
                image = load_picture(loader, filename)
            else:
                image = load_files(loader, Sample.of(filename, False, Backends()), [ARRAY], load)[ARRAY]
        except UnsupportedSample as unsupported:
            raise Unsupported(str(unsupported)) from None
        image = image if isinstance(image, Tensor) else image.read()
        return image if loader.image_only else (image, image.meta if isinstance(image, MetaTensor) else metas[0])


class _Resample(Target):
    """The step in which the writer goes back to the grid of the file that was read."""

    part = "postprocessing"

    def name(self, writer: Any, /, meta_dict: Any, resample: Any = True, **options: Any) -> str | None:
        goes_back = resample and get_track_meta() and "original_affine" in (meta_dict or ())
        return "SaveImage's resampling" if goes_back else None

    def run(
        self,
        reporter: Reporter,
        writer: Any,
        /,
        meta_dict: Any,
        resample: Any = True,
        mode: Any = "bilinear",
        padding_mode: Any = "border",
        align_corners: Any = False,
        dtype: Any = np.float64,
        **unused: Any,
    ) -> None:
        check_unchanged(writer, NibabelWriter, "set_metadata")
        values, (target, source, size) = writer.data_obj, writer.get_meta_info(meta_dict)
        if type(values) not in (MetaTensor, np.ndarray) or getattr(values, "pending_operations", None):
            raise Unsupported("it is not given an array, or a MetaTensor without pending operations")
        if [tuple(np.shape(each)) for each in (source, target, size)] != [(4, 4), (4, 4), (3,)] or min(size) < 1:
            raise Unsupported("the metadata is not that of a volume")
        volume = MetaTensor(convert_to_tensor(values)[None], affine=source)
        if volume.dim() != 4 or not (image := lazy_image(volume, True, Backends())):
            raise Unsupported("it is not given a volume with one channel")
        try:
            how = Sampling.of(mode, padding_mode, align_corners, dtypes.of(dtype, image.dtype))
            regrid(image, spatial_affine(source, 3), spatial_affine(target, 3), tuple(map(int, size)), how)
        except UnsupportedSample as unsupported:
            raise Unsupported(str(unsupported)) from None
        (result,) = executor.materialize([image])
        if writer.output_dtype is None:
            writer.output_dtype = values.dtype
        wrap: Any = MetaTensor if type(values) is MetaTensor else Tensor.numpy
        writer.data_obj, writer.affine = wrap(as_plain_tensor(result)[0]), wrap(result.affine)

    def run_checked(self, reporter: Reporter, writer: Any, /, *args: Any, **kwargs: Any) -> None:
        twin = copy.copy(writer)
        self.run(reporter, writer, *args, **kwargs)
        with reporter.checking() as record:
            self.original(twin, *args, **kwargs)
            found, expected = (convert_to_tensor([each.data_obj, each.affine]) for each in (writer, twin))
            record(compare(found, expected))


class _Write(Target):
    """MONAI's own code makes the header, and nibabel's writes it and the voxels."""

    part = "postprocessing"
    is_repeatable = False  # it replaces the writer's array

    def name(self, writer: Any, /, filename: Any, *args: Any, **kwargs: Any) -> str | None:
        return "SaveImage's writing" if str(filename).endswith((".nii", ".nii.gz")) else None

    def run(self, reporter: Reporter, writer: Any, /, *args: Any, **kwargs: Any) -> None:
        check_unchanged(writer, NibabelWriter, "write")
        copied_function(self.original, nib=SimpleNamespace(save=_save))(writer, *args, **kwargs)

    def run_checked(self, reporter: Reporter, writer: Any, /, filename: Any, *args: Any, **kwargs: Any) -> None:
        twin = copy.copy(writer)
        self.run(reporter, writer, filename, *args, **kwargs)
        with reporter.checking() as record, tempfile.TemporaryDirectory() as folder:
            self.original(twin, spare := Path(folder, "stock.nii"), **kwargs | {"verbose": False})
            with (gzip.open if str(filename).endswith(".gz") else open)(Path(filename).expanduser(), "rb") as file:
                is_same = file.read() == spare.read_bytes()
            record(Difference() if is_same else Difference(is_beyond_rounding=True, mismatch="the file differs"))


def _in_fortran_order(values: np.ndarray) -> np.ndarray:
    """NIfTI's order, to which NumPy would transpose a volume many times more slowly."""
    image = values.ndim in (3, 4) and lazy_image(values.T[None] if values.ndim == 3 else values.T, True, Backends())
    return executor.materialize([image])[0].reshape(values.shape[::-1]).T if image else values


def _save(image: Any, filename: Any) -> None:
    """As `nibabel.save`."""
    image.set_filename(filename)
    written = type(image)(_in_fortran_order(image.dataobj), image.affine, image.header, image.extra, image.file_map)
    if (name := image.get_filename()).endswith(".gz"):
        with igzip.IGzipFile(name, "wb", mtime=0) as file:
            written.to_stream(file)
    else:
        written.to_file_map()


_Load("monai.transforms.io.array:LoadImage.__call__", LoadImage)
_Resample("monai.data.image_writer:NibabelWriter.set_metadata", NibabelWriter, SpatialResample, SAMPLER)
_Write("monai.data.image_writer:NibabelWriter.write")
