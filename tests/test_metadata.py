"""Metadata files as people and spreadsheets save them."""

import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.config.schema import SourceConfig
from trainer.data.captions import CaptionReader, clean_caption
from trainer.data.sources.base import ExpansionLimit
from trainer.data.sources.metadata import parse_metadata

ROWS = [("a.png", "café; noir, chaud"), ("b c.png", 'a "teapot"')]
LIMIT = ExpansionLimit.of_file(0)


def parse(text, kind="csv", encoding="utf-8"):
    source = SourceConfig(path="photos", encoding="utf-32" if encoding == "utf-32" else None)
    entries = parse_metadata(text.encode(encoding), kind, source, LIMIT)
    return [(entry.name.strip(), CaptionReader().read(*entry.captions[0])) for entry in entries]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("csv", 'file_name,text\na.png,"café; noir, chaud"\nb c.png,"a ""teapot"""'),
        ("csv", '\r\n FILE_NAME ; Text ;\r\n\r\na.png ; "café; noir, chaud" \r\n;;\r\nb c.png;a "teapot";\r\n'),
        ("csv", 'sep=;\nCaption;Image\n"café; noir,\nchaud";a.png\n"a ""teapot""";b c.png\n'),
        ("csv", 'id\tfilename\tprompt\r1\ta.png\tcafé; noir, chaud\r2\tb c.png\ta "teapot"'),
        ("jsonl", '{"file_name": "a.png", "text": "café; noir, chaud"}\r\n\r\n'
                  ' {"file_name": "b c.png", "text": ["a \\"teapot\\""]} '),
    ],
)  # fmt: skip
def test_every_spelling_gives_the_same_rows(kind, text, encoding):
    assert parse(text, kind, encoding) == ROWS


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("csv", "file_name,text\na.png,one\nb.png,two, three\n", "line 3 is not CSV .*3 cells under 2"),
        ("csv", 'file_name,text\na.png,"one\nb.png,two\n', "line 2 is not CSV"),
        ("csv", "a.png,one\nb.png,two\n", "no column `file_name`, only `a.png`, `one`"),
        ("csv", "file_name,label\na.png,one\n", "no column `text`, only `file_name`, `label`"),
        ("csv", "file_name,text\n,one\n", "caption 'one' has no `file_name`"),
        ("jsonl", '{"file_name": "a.png", "text": "x"}\n{"file_name": "b', "line 2 is not JSON"),
        ("jsonl", '["a.png", "x"]\n["b.png", "y"]', "line 1 should be one JSON object"),
        ("json", '{"images": [{"file_name": "a.png"}]}', "should hold an object for each image"),
        ("json", '{"a": {"caption": "x"},}', "it is not JSON .*line 1"),
        ("parquet", "file_name,text", "not intact Parquet"),
    ],
)
def test_a_file_that_is_ambiguous_is_refused_with_the_cause(kind, text, message):
    with pytest.raises(ValueError, match=message):
        parse(text, kind)


def test_tags_are_joined():
    assert parse('{"file_name": "a.png", "tags": ["red hair", "smile"]}', "jsonl") == [("a.png", "red hair, smile")]


captions = st.text(st.sampled_from('ab é,;"\t\n\\|'), max_size=12)


@given(st.lists(captions, min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_writer_wrote_reads_back(texts, delimiter):
    rows = [(f"{number}.png", text) for number, text in enumerate(texts)]
    expected = [(name, clean_caption(text)) for name, text in rows]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("file_name", "text"), *rows])
    assert parse(file.getvalue()) == expected
    assert parse("\n".join(json.dumps({"file_name": name, "text": text}) for name, text in rows), "jsonl") == expected


@given(st.binary(max_size=30), st.sampled_from([b"", b"file_name,text\n", b'{"file_name": "a", "text": ']))
def test_any_bytes_give_rows_of_text_or_a_plain_error(data, start):
    for kind in ("csv", "jsonl", "json"):
        with suppress(ValueError):
            for entry in parse_metadata(start + data, kind, SourceConfig(path="photos"), LIMIT):
                assert entry.name.encode() and isinstance(CaptionReader().read(*entry.captions[0]), str | None)
