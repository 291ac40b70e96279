"""NIfTI files as people save them load as in MONAI, and stay narrow until the first pass."""

import gzip

import nibabel
import numpy as np
import pytest
import torch
from monai import transforms as T
from monai.data import NibabelReader
from PIL import Image

from fastcore._compat.image_reader import DelegatingNibabelReader, array_loader
from fastcore._targets.monai.fusing.pipeline import Pipeline
from fastcore._targets.monai.fusing.planning import plan_steps
from fastcore.transforms import Compose
from tests.lazy.harness import assert_fused, assert_matches, run_both

pytestmark = pytest.mark.usefixtures("calls")


def save(path, shape=(5, 6, 7), dtype="i2", scaling=(1, 0), top=99, kind=nibabel.Nifti1Image):
    voxels = (top * np.random.RandomState(len(str(path))).rand(*shape)).astype(dtype)
    header = kind.header_class(endianness=">" if dtype.startswith(">") else "<")
    header.set_data_dtype(dtype)
    image = kind(voxels, np.diag([1, -2, 3, 1]), header)
    image.header.set_slope_inter(*scaling)
    nibabel.save(image, path)
    return str(path)


def check(item, **options):
    for more in ([], [T.EnsureChannelFirstd("image")]):
        compose, ours, theirs = run_both([T.LoadImaged("image", **options), *more], [{"image": item}])
        assert_fused(compose)
        assert_matches(ours, theirs)
        assert ours[0]["image"].is_contiguous() or not theirs[0]["image"].is_contiguous()


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", ">i2", "u2", "i4", "u4", "i8", "f4", ">f4", "f8"])
@pytest.mark.parametrize("scaling", [(1, 0), (1, -1024), (1, 32760), (0.1, 0.3)], ids=str)
def test_each_dtype_and_scaling(tmp_path, dtype, scaling):
    name = save(
        tmp_path / "a.nii.gz", dtype=dtype, scaling=scaling, top=60000 if dtype[1] in "48" or dtype == "u2" else 99
    )
    check(name)
    check(name, dtype=np.int32 if dtype[0] == ">" else None)


@pytest.mark.parametrize("shape", [(5, 6), (5, 1, 7), (5, 6, 7, 4), (5, 6, 7, 1), (3, 3, 3, 1, 2)], ids=str)
@pytest.mark.parametrize("options", [{}, {"squeeze_non_spatial_dims": True}, {"channel_dim": 0}], ids=str)
def test_each_shape(tmp_path, shape, options):
    check(save(tmp_path / "a.nii", shape), **options)


def test_other_files_and_options(tmp_path):
    check([save(tmp_path / f"{'a' * n}.nii.gz", dtype=dtype) for n, dtype in enumerate(["u1", "i2", "f4"], 1)])
    check(tmp_path.joinpath(save(tmp_path / "b.NII.GZ", kind=nibabel.Nifti2Image)), simple_keys=True)
    check(save(tmp_path / "c.nii.gz"), reader="NibabelReader", as_closest_canonical=True)
    Image.fromarray(np.arange(60, dtype="u1").reshape(4, 5, 3)).save(tmp_path / "d.png")
    check(tmp_path / "d.png")


@pytest.mark.parametrize("dtype", ["i2", "u2"])
def test_a_ct_scan_stays_int16_until_the_first_pass(tmp_path, dtype):
    steps = plan_steps([T.LoadImaged("image"), T.EnsureChannelFirstd("image"), T.Flipd("image")])
    image = (
        Pipeline({}).run(steps, {"image": save(tmp_path / "a.nii.gz", dtype=dtype, scaling=(1, -1024))}).image("image")
    )
    assert (image.source.dtype, image.dtype) == (torch.int16, torch.float32)


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "truncated in the header": lambda data: data[:60],
    "a flipped bit": lambda data: data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:],
    "a wrong checksum": lambda data: data[:-8] + bytes(4) + data[-4:],
    "too few voxels": lambda data: gzip.compress(gzip.decompress(data)[:-10]),
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(tmp_path, damage):
    path = tmp_path / "scan.nii.gz"
    save(path, (50, 60, 70), top=30000)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(RuntimeError, match=r"scan\.nii\.gz"):
        Compose([T.LoadImaged("image")])({"image": path})


def test_monai_gets_the_voxels_from_the_hook_that_we_replace(tmp_path):
    reader = DelegatingNibabelReader(NibabelReader(), lambda image: np.full((2, 2, 2), image.shape[0]))
    assert array_loader(T.LoadImaged("image"))(save(tmp_path / "a.nii"), reader).unique().tolist() == [5]
