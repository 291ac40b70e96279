"""The transforms and the commands take every gzip wrapping of a NIfTI file that nibabel takes."""

import gzip
import io

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from monai.transforms import LoadImage

from fastcore import _nifti
from fastcore.cli import scans
from fastcore.transforms import Compose


def member(data, level=1):
    with gzip.GzipFile("scan.nii", "wb", level, stream := io.BytesIO()) as file:
        file.write(data)
    return stream.getvalue()


WRAPPINGS = {
    "a line end after it": lambda data: member(data) + b"\r\n",
    "one byte after it": lambda data: member(data) + b"\x1f",
    "zeros after it": lambda data: member(data) + bytes(512),
    "half a member after it": lambda data: member(data) + member(data)[:50],
    "members, as bgzip writes": lambda data: b"".join(member(data[n : n + 65280]) for n in range(0, 10**6, 65280)),
    "padding between members": lambda data: member(data[:100]) + bytes(7) + member(data[100:]),
    "more than the voxels": lambda data: member(data + b"more") + b"junk",
}


@pytest.mark.parametrize("top", [1, 30000])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_each_wrapping(tmp_path, wrapping, top):
    voxels = np.random.default_rng(0).integers(top, size=(50, 60, 70), dtype=np.int16, endpoint=True)
    (path := tmp_path / "a.nii.gz").write_bytes(WRAPPINGS[wrapping](nibabel.Nifti1Image(voxels, np.eye(4)).to_bytes()))
    np.testing.assert_array_equal(nibabel.load(path).dataobj, voxels)
    np.testing.assert_array_equal(Compose([LoadImage()])(path), voxels)
    np.testing.assert_array_equal(scans.read_image(path).voxels[0], voxels)


@given(st.lists(st.binary(max_size=200), min_size=1), st.integers(0, 9), st.integers(32, 99), st.data())
def test_any_span_of_any_members(tmp_path_factory, parts, level, chunk, data):
    whole, path = b"".join(parts), tmp_path_factory.getbasetemp() / "members.gz"
    start, stop = sorted(data.draw(st.integers(0, len(whole))) for _ in range(2))
    path.write_bytes(b"".join(member(part, level) for part in parts) + data.draw(st.binary(max_size=9)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_nifti, "_CHUNK_BYTES", chunk)
        assert _nifti.read_stored(path, start, np.dtype(np.uint8), [stop - start]).tobytes() == whole[start:stop]
