"""Limits hold for what a file expands to, and each refusal names the file."""

import io
import os
import tarfile
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import bombs
from tests.listings import PNG, Folder
from tests.projects import write_tar
from trainer import UsageError, load_config
from trainer.commands.importing import import_config
from trainer.data import clips
from trainer.data.images import BadImage
from trainer.data.sources import base


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return Folder(tmp_path)


def complaints_about(folder):
    """The message that stops the planning, or else those about the files that it skips."""
    try:
        folder.captions()
    except UsageError as error:
        return str(error)
    return "\n".join(f"{item.source}: {item.reason}" for item in folder.plan.skipped)


@pytest.mark.parametrize(
    "write",
    [
        bombs.metadata_of_equal_captions,
        bombs.metadata_of_empty_rows,
        bombs.table_of_equal_captions,
        bombs.table_with_one_huge_caption,
        bombs.table_with_one_long_list,
        bombs.table_with_a_long_class_name,
        bombs.arrow_with_a_dictionary,
        bombs.arrow_with_a_compressed_column,
        bombs.tar_with_a_huge_caption,
        bombs.tar_with_a_huge_header,
        bombs.tar_with_a_sparse_image,
        bombs.zip_with_a_huge_image,
        bombs.zip_with_metadata_of_short_rows,
    ],
)
def test_a_file_that_expands_too_far_is_refused_before_it_does(folder, monkeypatch, write):
    monkeypatch.setattr(base, "ALWAYS_ALLOWED_BYTES", 1_000_000)  # so that the files are quick to write
    file = write(folder.path, 20_000_000)
    tracemalloc.start()
    try:
        complaints = complaints_about(folder)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert str(file) in complaints and "it expands to over" in complaints
    assert peak < 12_000_000


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]
)
@pytest.mark.parametrize("compression", ["zstd", "lz4"])
def test_compressed_tables_of_every_layout_are_read(folder, kind, compression):
    extras = pa.array([[("seed", 1)], None], pa.map_(pa.string(), pa.int8()))
    text = pa.array(["a dog, " * 9, None], kind)
    table = pa.table({"image": [PNG, PNG], "text": text})
    with pa.ipc.new_stream(
        folder.path / "a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)
    ) as stream:
        stream.write_table(table)
    assert list(folder.captions().values()) == [("a dog, " * 9).strip(), None]
    folder.write({"plain/a.png": PNG, "plain/b.png": PNG})
    metadata = pa.table({"file_name": ["a.png", "b.png"], "text": text, "extras": extras, "sizes": [[1.0], []]})
    pq.write_table(metadata, folder.path / "plain/metadata.parquet", compression=compression)
    assert list(folder.captions("plain").values()) == [("a dog, " * 9).strip(), None]


def test_long_lists_of_different_tags_are_within_the_limit(folder):
    tags = [[f"tag {row} {number}" for number in range(3000)] for row in range(4)]
    pq.write_table(pa.table({"image": [PNG] * 4, "tags": tags}), folder.path / "a.parquet")
    assert list(folder.captions().values()) == [", ".join(own) for own in tags]


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_is_read_whatever_its_compression(folder, method):
    with zipfile.ZipFile(folder.path / "a.zip", "w", method) as archive:
        archive.writestr("a.png", PNG)
        archive.writestr("a.txt", "a dog " * 100)
    assert folder.captions() == {"a.zip/a.png": ("a dog " * 100).strip()}


def test_a_shards_caption_has_the_limit_of_captions_and_its_links_are_skips(folder):
    shard = write_tar(folder.path / "a.tar", [("a.png", PNG), ("a.txt", "x" * 300_000)])
    with tarfile.open(shard, "a") as tar:
        link = tarfile.TarInfo("b.png")
        link.type, link.linkname = tarfile.SYMTYPE, "a.png"
        tar.addfile(link)
    complaints = complaints_about(folder)
    assert "a.txt: it is over the limit of 256 KiB" in complaints
    assert "a.tar/b.png: it is a link" in complaints


def test_many_rows_do_not_add_up_to_a_caption_past_the_limit(folder):
    folder.write({"a.png": PNG, "metadata.csv": "file_name,text\n" + f"a.png,{'x' * 100_000}\n" * 3})
    assert folder.captions(several_captions=True) == {}
    assert "over the limit of 256 KiB" in folder.plan.skipped[0].reason


def test_a_link_to_a_device_or_a_pipe_is_not_read(folder, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    folder.write({"a.png": PNG})
    for name, target in {"a.txt": tmp_path / "pipe", "b.png": tmp_path / "pipe", "c.png": "/dev/zero"}.items():
        (folder.path / name).symlink_to(target)
    assert complaints_about(folder).count("it is a device or a pipe") == 3


def test_an_image_of_one_endless_row_is_refused(folder):
    folder.write({"a.png": bombs.png_header(200_000_000, 1)})
    assert "a.png: it is 200,000,000 x 1 pixels" in complaints_about(folder)


@pytest.mark.parametrize(
    ("side", "frames", "words"), [(12_000, 2, "its frames have more than the limit"), (4000, 200, "pixels in all")]
)
def test_an_animation_has_limits_for_each_frame_and_for_all(side, frames, words):
    with pytest.raises(BadImage, match=words):
        clips.measure(io.BytesIO(bombs.gif(side, frames)))


@pytest.mark.parametrize("alias", ["*text", "{*text : 1}"])
def test_a_config_is_measured_with_its_aliases_written_out(tmp_path, alias):
    (file := tmp_path / "run.yaml").write_text(f"sample: {{prompts: [&text {'x' * 100_000}{f', {alias}' * 30}]}}")
    with pytest.raises(UsageError, match=r"run\.yaml, line 1: the file stands for more than 2 MiB"):
        load_config(file)


@pytest.mark.parametrize("line", ["{} = 1", "[{}]", "x = {{{} = 1}}"])
def test_a_toml_key_of_endless_parts_is_refused_before_it_is_parsed(tmp_path, line):
    (file := tmp_path / "kohya.toml").write_text(line.format("a.'b'." * 500 + "c") + "\nnot TOML")
    with pytest.raises(UsageError, match=r"kohya\.toml is not valid TOML: it is nested too deeply"):
        import_config(file, tmp_path / "out.yaml")
