"""Captions in any encoding and layout, and the index that remembers them."""

import json
import logging

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.listings import PNG, Folder
from tests.projects import write_tar
from trainer import UsageError, load_config
from trainer.cache.tables import table_from_bytes, tables_to_bytes
from trainer.config.prompts import read_prompts
from trainer.data.captions import CaptionReader
from trainer.text import decode


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


WESTERN = ["a", "dog", "café", "Noël", "„Gruß“", "50€", "l'été", "^_^", ">_<,", "ÀÉÎÕÜ", "…", "\n"]


@given(st.lists(st.sampled_from([*WESTERN, "猫", "кошка", "🐶", "( ͡° ͜ʖ ͡°)"]), max_size=9).map(" ".join))
def test_unicode_is_read_rightly_and_with_certainty(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert decode(text.encode(encoding)) == decode(text.encode(encoding), "shift_jis") == (text, None)


@given(st.lists(st.sampled_from(WESTERN), min_size=1, max_size=9).map(" ".join))
def test_a_guess_is_right_for_western_text_and_is_marked(text):
    assert decode(text.encode("cp1252")) == (text, None if text.isascii() else "Windows-1252")
    for encoding in ("UTF-16-LE", "UTF-16-BE"):
        assert decode(f"the {text}".encode(encoding)) == (f"the {text}", encoding)


def test_lines_in_two_encodings_are_both_read():
    assert decode("café “noir”\n".encode() + "thé “vert”".encode("cp1252")).text == "café “noir”\nthé “vert”"


def test_a_stray_nul_is_never_taken_for_utf_16():
    assert decode("a café on a table\0\0\0".encode()).text == "a café on a table"
    with pytest.raises(ValueError, match="NUL byte"):
        decode("a café\0 on a table!".encode())


@pytest.mark.parametrize(("text", "encoding"), [("猫", "shift_jis"), ("кошка", "cp1251"), ("黑色的狗", "gbk")])
@pytest.mark.parametrize("file", ["a.txt", "metadata.csv", "0.tar"])
def test_a_guess_is_named_on_every_run_until_the_source_gives_the_encoding(folder, caplog, text, encoding, file):
    data = text.encode(encoding)
    if file == "0.tar":
        write_tar(folder.path / file, [("a.png", PNG), ("a.txt", data)])
    else:
        folder.write({"a.png": PNG, file: data if file == "a.txt" else b"file_name,text\na.png," + data})
    for _ in range(2):
        caplog.clear()
        folder.captions()
        assert f"Assumed Windows-1252 for 1 file, not marked as Unicode: {folder.path / file}" in caplog.text
        assert repr(data.decode("cp1252")) in caplog.text
    caplog.clear()
    assert [*folder.captions(encoding="latin-1").values()] != [text]
    assert [*folder.captions(encoding=encoding).values()] == [text]
    assert not caplog.text


def test_utf_8_with_a_stray_byte_is_never_misread_in_silence(folder, caplog):
    folder.write({"a.png": PNG, "a.txt": "une théière".encode() + b" \xa0", "b.png": PNG, "b.txt": b"\x81"})
    folder.captions()
    assert "a.txt ('thÃ©iÃ¨re')" in caplog.text
    assert "neither Unicode nor Windows-1252" in folder.plan.skipped[0].reason
    assert folder.captions(encoding="utf-8") == {}


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused(tmp_path, name):
    (tmp_path / "run.yaml").write_text(f"model: {{path: m}}\ndata: {{sources: [{{path: a, encoding: '{name}'}}]}}")
    with pytest.raises(UsageError, match=r"data\.sources\.0\.encoding.*such as cp1252"):
        load_config(tmp_path / "run.yaml")


def test_a_guess_about_a_config_or_prompt_file_is_named(tmp_path, caplog):
    (file := tmp_path / "prompts.txt").write_bytes("un café".encode("cp1252"))
    assert read_prompts(file) == ["un café"]
    assert f"Assumed Windows-1252 for {file}" in caplog.text


def test_captions_that_a_released_index_may_have_misread_are_read_again(folder):
    folder.write({f"{name}.png": PNG for name in "abc"} | {"a.txt": "théière", "b.txt": "beagle", "c.txt": "now"})
    folder.captions()
    (segment,) = folder.output.glob("cache/index/*/*")
    table = table_from_bytes(segment.read_bytes()).drop_columns(["assumed_encoding", "seconds", "is_hdr"])
    released = {"théière": "thÃ©iÃ¨re", "beagle": "1", "now": "remembered"}
    column = pa.array([released[caption] for caption in table["caption"].to_pylist()], pa.large_string())
    segment.unlink()
    table = table.set_column(table.column_names.index("caption"), "caption", column)
    segment.with_name("01798301766723709743-068dba16.parquet").write_bytes(tables_to_bytes([table]))
    assert folder.captions() == {"a.png": "théière", "b.png": "beagle", "c.png": "remembered"}


def test_an_index_without_the_columns_for_video_is_not_damaged(folder, caplog):
    folder.write({"a.png": PNG, "a.txt": "now"})
    folder.captions()
    (segment,) = folder.output.glob("cache/index/*/*")
    table = table_from_bytes(segment.read_bytes()).drop_columns(["seconds", "is_hdr"])
    segment.unlink()
    segment.with_name("01798301766723709743-068dba16.parquet").write_bytes(tables_to_bytes([table]))
    assert folder.captions() == {"a.png": "now"} and "damaged" not in caplog.text


def test_tags_one_to_a_line_are_separate_once_tags_are_varied(folder):
    prose = "a red fox walks through the deep\nsnow of a forest at night"
    folder.write({"a.png": PNG, "a.png.txt": "red fox\r\nsnow,\r\n\r\npine tree\r\n", "b.png": PNG, "b.txt": prose})
    expected = {"a.png": "red fox snow, pine tree", "b.png": prose.replace("\n", " ")}
    assert folder.captions() == expected
    for varied in ({"shuffle_tags": True}, {"tag_dropout": 0.3}):
        assert folder.captions(captions=varied) == expected | {"a.png": "red fox, snow, pine tree"}
    assert CaptionReader(several=True, has_tags=True).read(b"a fox\na dog").text == "a fox\na dog"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("meta_clean.json", {"a": {"caption": "a dog", "tags": "outdoors"}, "b.v2": {"tags": "cat"}}),
        ("meta_lat.json", {"/gone/x/a.png": {"caption": "a dog, outdoors"}, "D:\\x\\b.v2.png": {"caption": "cat"}}),
        ("captions.json", {"images/a.png": "a dog, outdoors", "images/b.v2.png": ["cat", "kitten"]}),
        ("all.json", [{"image": "a.png", "caption": "a dog, outdoors"}, {"image": "b.v2.png", "caption": "cat"}]),
        ("notes/list.tsv", "file\tprompt\nimages/a.png\ta dog, outdoors\nimages/b.v2.png\tcat\ngone.png\tx"),
        ("Export.CSV", 'My photos, 2024\n\nimage;text\na.png;"a dog, outdoors"\nb.v2.png;cat'),
    ],
)
def test_any_one_file_that_lists_the_images_gives_their_captions(folder, caplog, name, content):
    caplog.set_level(logging.INFO)
    unrelated = {
        "ids.json": '{"a": "dog"}',
        "run.json": '{"prompt": 1}',
        "log.csv": "step,loss\n1,2",
        "broken.jsonl": "{text",
    }
    unrelated["metadata_cache.json"] = '{"images/a.png": {"caption": "stale"}}'
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    folder.write({"images/a.png": PNG, "images/b.v2.png": PNG, name: text} | unrelated)
    expected = {"images/a.png": "a dog, outdoors", "images/b.v2.png": "cat"}
    assert folder.captions() == expected
    assert "No captions are taken" not in caplog.text
    assert ("No such image for 1 row" in caplog.text) == ("gone.png" in text)
    assert f"Taking captions from {folder.path / name}" in caplog.text
    assert not folder.plan.skipped
    assert folder.captions("images", metadata=str(folder.path / name)) == expected
    folder.write({"images/a.txt": "its own"})
    assert folder.captions() == expected | {"images/a.png": "its own"}


def test_files_that_disagree_or_cannot_be_used_are_named(folder, caplog):
    folder.write({"a.png": PNG, "labels.csv": "file_name,label\na.png,3"})
    assert folder.captions() == {"a.png": None}
    assert "labels.csv: it has no column `text`, only `file_name`, `label`" in caplog.text
    assert folder.captions(caption_column="label") == {"a.png": "3"}
    folder.write({"meta.json": '{"a": {"caption": "x"},}', "moved.csv": "image,text\nz.png,x"})
    folder.captions()
    assert "meta.json: it is not JSON" in caplog.text and "moved.csv names no image that exists" in caplog.text
    folder.write({"old.csv": "file_name,text\na.png,old", "new.jsonl": '{"image": "a.png", "text": "new"}'})
    with pytest.raises(UsageError, match=r"(?s)new.jsonl and .*old.csv give a.png different captions.*0\.metadata="):
        folder.captions()
    assert folder.captions(metadata=str(folder.path / "new.jsonl")) == {"a.png": "new"}
    with pytest.raises(UsageError, match=r"data\.sources\.0\.metadata should be"):
        folder.captions(metadata=str(folder.path / "gone.csv"))


def test_text_that_was_pasted_or_piped(folder):
    folder.write({"a b.png": PNG, "list.csv": "image,text\na\xa0b.png,\x1b[32ma\xa0dog\x1b[0m"})
    assert folder.captions() == {"a b.png": "a dog"}


def test_a_row_never_captions_a_namesake_in_another_folder(folder):
    folder.write(dict.fromkeys(["cats/1.png", "cats/2.png", "dogs/2.png"], PNG))
    folder.write({"list.csv": "image,text\ndogs/1.png,a dog\n2.png,which?"})
    assert set(folder.captions().values()) == {None}
