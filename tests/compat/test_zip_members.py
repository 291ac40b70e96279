import io
import zipfile
import zlib

from fastcore._compat.zip_members import set_compressor


def test_a_member_is_written_by_the_compressor_that_it_is_given():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive, archive.open("a", "w") as member:
        set_compressor(member, zlib.compressobj(level=0, wbits=-zlib.MAX_WBITS))
        member.write(bytes(1000))
    with zipfile.ZipFile(file) as archive:
        assert archive.read("a") == bytes(1000)
        assert archive.getinfo("a").compress_size > 1000
