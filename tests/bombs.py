"""Small files that stand for huge ones. Each function writes one into a folder, about `size` bytes when expanded."""

import gzip
import io
import json
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

_CAPTION = "x" * 200_000


def png():
    Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _repeated(value, rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [value])


def _write_parquet(file, columns, metadata=None):
    table = pa.table(columns, metadata=metadata)
    pq.write_table(table, file, compression="zstd", store_schema=bool(metadata), dictionary_pagesize_limit=1 << 30)
    return file


def _write_arrow(file, columns, compression=None):
    table = pa.table(columns)
    with pa.ipc.new_stream(file, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as stream:
        stream.write_table(table)
    return file


def _write_zeros(file, size):
    for start in range(0, size, 1 << 20):
        file.write(bytes(min(size - start, 1 << 20)))


def _write_tar(file, info, zeros):
    with gzip.open(file, "wb") as stream:
        stream.write(info.tobuf(tarfile.PAX_FORMAT if info.pax_headers else tarfile.GNU_FORMAT))
        _write_zeros(stream, zeros + 2 * tarfile.RECORDSIZE)
    return file


def metadata_of_equal_captions(folder, size):
    (folder / "a.png").write_bytes(png())
    rows = size // len(_CAPTION)
    columns = {"file_name": _repeated("a.png", rows), "text": _repeated(_CAPTION, rows)}
    return _write_parquet(folder / "metadata.parquet", columns)


def metadata_of_empty_rows(folder, size):
    (folder / "a.png").write_bytes(png())
    return _write_parquet(folder / "metadata.parquet", {"file_name": pa.nulls(size // 100, pa.string())})


def table_of_equal_captions(folder, size):
    rows = size // len(_CAPTION)
    return _write_parquet(folder / "a.parquet", {"image": _repeated(png(), rows), "text": _repeated(_CAPTION, rows)})


def table_with_one_huge_caption(folder, size):
    return _write_parquet(folder / "a.parquet", {"image": [png()] * 64, "text": _repeated("x" * (size // 64), 64)})


def table_with_one_long_list(folder, size):
    items = size // len(_CAPTION)
    captions = pa.ListArray.from_arrays([0, items], _repeated(_CAPTION, items))
    return _write_parquet(folder / "a.parquet", {"image": [png()], "text": captions})


def table_with_a_long_class_name(folder, size):
    features = {"info": {"features": {"text": [{"names": ["x" * 10_000]}]}}}
    columns = {"image": [png()], "text": [[0] * (size // 10_000)]}
    return _write_parquet(folder / "a.parquet", columns, {"huggingface": json.dumps(features)})


def arrow_with_a_dictionary(folder, size):
    rows = size // 10_000
    return _write_arrow(folder / "a.arrow", {"image": _repeated(png(), rows), "text": _repeated("x" * 10_000, rows)})


def arrow_with_a_compressed_column(folder, size):
    columns = {"image": [png()], "text": ["a dog"], "unused": pa.array([bytes(size)], pa.large_binary())}
    return _write_arrow(folder / "a.arrow", columns, "zstd")


def tar_with_a_huge_caption(folder, size):
    info = tarfile.TarInfo("a.txt")
    info.size = size
    return _write_tar(folder / "a.tar.gz", info, size)


def tar_with_a_huge_header(folder, size):
    info = tarfile.TarInfo("././@LongLink")
    info.type, info.size = tarfile.GNUTYPE_LONGNAME, size
    return _write_tar(folder / "a.tar.gz", info, size)


def tar_with_a_sparse_image(folder, size):
    info = tarfile.TarInfo("a.png")
    info.pax_headers = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(size)}
    return _write_tar(folder / "a.tar.gz", info, 0)


def zip_with_a_huge_image(folder, size, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(folder / "a.zip", "w", method) as archive, archive.open("a.png", "w") as member:
        _write_zeros(member, size)
    return folder / "a.zip"


def zip_with_metadata_of_short_rows(folder, size):
    with zipfile.ZipFile(folder / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", png())
        archive.writestr("metadata.csv", "file_name,text\n" + "a\n" * (size // 600))
    return folder / "a.zip"


def zip_that_understates_an_image(folder, size):
    file = zip_with_a_huge_image(folder, size, zipfile.ZIP_BZIP2)
    file.write_bytes(file.read_bytes().replace(struct.pack("<I", size), struct.pack("<I", 1000)))
    return file


def gif(side, frames):
    """Frames of one pixel on a square canvas."""
    header = b"GIF89a" + struct.pack("<HH", side, side) + b"\x80\0\0" + b"\0\0\0\xff\xff\xff"
    frame = b"\x21\xf9\x04\0\x02\0\0\0" + b"\x2c" + struct.pack("<HHHH", 0, 0, 1, 1) + b"\0\x02\x02\x44\x01\0"
    return header + frame * frames + b"\x3b"


def png_header(width, height):
    """A PNG that claims this size."""
    data = png()
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]
