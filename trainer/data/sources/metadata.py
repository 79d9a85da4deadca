"""Parsing a metadata file, which has a row for each image: JSON, JSON Lines, CSV or Parquet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from trainer.base.text import decode_text, name_some, parse_json
from trainer.config.schema import SourceConfig
from trainer.data.clips import MEDIA_EXTENSIONS
from trainer.data.sources.base import CAPTION_COLUMNS, extension, find_column
from trainer.data.sources.endings import bare_entries
from trainer.data.sources.expansion import ROW_BYTES, VALUE_BYTES, ExpansionLimit

METADATA_EXTENSIONS = ("jsonl", "ndjson", "json", "csv", "tsv")
"""Parquet is not among them, because under any name but `metadata` it is a table of images."""
TEXT_COPIES = 8
"""The bytes of memory that each byte of JSON or CSV takes while it is decoded and parsed."""

_VIDEO_COLUMNS = ("video", "video_path", "video_file", "media_path")
_FILE_COLUMNS = (
    *("file_name", "image_file_name", "image", "image_path", "file", "file_path", "path", "name"),
    *("image_name", "image_file", "img", "img_path", "target", "target_image"),
    *_VIDEO_COLUMNS,
)
_MAX_TITLE_LINES = 10
_ROWS_IN_A_BATCH = 4096
_ONE_OBJECT_EACH = "it should hold an object for each image, in a list, on a line of its own or under the image's name"

Row = dict[str, Any]


class Entry(NamedTuple):
    name: str
    """The image's file name, as the row spells it."""
    captions: tuple[tuple[object, str], ...]
    """The cells that together make its caption, each with its column."""
    companions: tuple[str, ...]
    """The names of the images in its other columns, such as its mask or control image."""
    references: dict[str, tuple[str, ...]]
    """Those of them that are in a column that the source's `references` names, by that entry."""


def is_metadata(path: str) -> bool:
    """Whether the file has the name that Hugging Face `datasets` prescribes."""
    return path.rpartition("/")[2].lower() in ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def parse_metadata(
    data: bytes, kind: str, source: SourceConfig, limit: ExpansionLimit, *, for_video: bool = False
) -> list[Entry]:
    def entries(rows: list[Row]) -> list[Entry]:
        """A list of videos may name their thumbnails too."""
        own = (
            for_video
            and not source.image_column
            and find_column({c for row in rows for c in row}, None, _VIDEO_COLUMNS)
        )
        return _entries(rows, source.model_copy(update={"image_column": own}) if own else source)

    if kind == "parquet":
        return entries(_parquet_rows(data, limit))
    limit.check(_estimate_parsed_bytes(data))
    text = decode_text(data, source.encoding)
    if kind in ("csv", "tsv"):
        return entries(list(_csv_rows(text, source)))
    try:
        whole = parse_json(text, strict=False)
    except ValueError as error:
        if kind == "json" and getattr(error, "msg", "") != "Extra data":  # which JSON Lines have
            raise ValueError(f"it is not JSON ({error})") from None
        return entries(list(_json_lines(text)))
    if isinstance(whole, dict) and not find_column(whole, source.image_column, _FILE_COLUMNS):
        return _keyed_entries(whole, source)
    rows = whole if isinstance(whole, list) else [whole]
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError(_ONE_OBJECT_EACH)
    return entries(rows)


def _keyed_entries(by_name: dict[str, Any], source: SourceConfig) -> list[Entry]:
    """kohya's format. It appends an image's `tags` to its `caption`."""
    files, rows = source.image_column or "file_name", []
    for name, value in by_name.items():
        texts = value if isinstance(value, list) else [value]
        if isinstance(value, dict):
            rows.append(value | {files: name})
        elif extension(name) in MEDIA_EXTENSIONS and all(isinstance(text, str) for text in texts):
            rows.append({files: name, source.caption_column or "text": value})
    if by_name and not rows:
        raise ValueError(_ONE_OBJECT_EACH)
    return _entries(rows, source, also=None if source.caption_column else "tags")


def _entries(rows: list[Row], source: SourceConfig, also: str | None = None) -> list[Entry]:
    if not rows:
        return []
    columns = list(dict.fromkeys(column for row in rows for column in row))
    references = {entry: column for entry in bare_entries(source) if (column := find_column(columns, entry, ()))}
    files = find_column((c for c in columns if c not in references.values()), source.image_column, _FILE_COLUMNS)
    captions = find_column(columns, source.caption_column, CAPTION_COLUMNS)
    if files is None:
        raise _no_column(source.image_column or "file_name", columns, "image_column")
    if captions is None and (source.caption_column or source.caption is None):
        raise _no_column(source.caption_column or "text", columns, "caption_column")
    parts = [column for column in dict.fromkeys((captions, also)) if column]
    entries = []
    for row in rows:
        name = "" if row.get(files) is None else str(row[files])
        if name.strip():
            others = (cell for column, cell in row.items() if column not in (files, *parts))
            cells = tuple((row.get(column), column) for column in parts)
            named = {entry: tuple(_image_names([row.get(column)])) for entry, column in references.items()}
            entries.append(Entry(name.encode(errors="replace").decode(), cells, tuple(_image_names(others)), named))
        elif caption := str(row.get(captions or "") or "").strip():
            raise ValueError(f"the row with the caption {caption[:40]!r} has no `{files}`")
    return entries


def _image_names(cells: Iterable[object]) -> Iterator[str]:
    for cell in cells:
        if isinstance(cell, list):
            yield from _image_names(cell)
        elif isinstance(cell, str) and extension(cell.strip()) in MEDIA_EXTENSIONS:
            yield cell


def _no_column(wanted: str, columns: list[str], key: str) -> ValueError:
    found = name_some([f"`{column[:40]}`" for column in columns], 12)
    return ValueError(f"it has no column `{wanted}`, only {found}. Name the right one in the source's `{key}`")


def _json_lines(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = parse_json(line.strip(), strict=False)
        except ValueError as error:
            reason = getattr(error, "msg", error)
            raise ValueError(f"line {number} is not JSON ({reason}); each line should be one whole object") from None
        if not isinstance(row, dict):
            raise ValueError(f"line {number} should be one JSON object")
        yield row


def _csv_rows(text: str, source: SourceConfig) -> Iterator[Row]:
    if hint := re.match(r'\s*"?sep=([,;\t|])"?[ ,;]*\n', text, re.IGNORECASE):  # Excel's
        text = "\n" + text[hint.end() :]
    filled = list(islice(re.finditer(r"^.*\w.*$", text, re.MULTILINE), _MAX_TITLE_LINES))
    headers = (line for line in filled if _is_header(re.split(r"[,;\t|]", line[0]), source))
    if first_line := next(headers, filled[0] if filled else None):  # a title above it is blanked, to keep line numbers
        text = "\n" * text.count("\n", 0, first_line.start()) + text[first_line.start() :]
    delimiter = hint[1] if hint else max(",;\t|", key=(first_line[0] if first_line else "").count)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # an over-long caption is reported by its image
    # Spaces after a closing quote at the end of a line are all that the strict reader should let pass.
    lines = (re.sub(r'" +$', '"', line) for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    blank_cells: Row = {}
    last_good_line = 0
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]) and header:
                raise csv.Error(f"it has {len(cells)} cells under {len(header)} headings")
            last_good_line = reader.line_num
            if not any(map(str.strip, cells)):
                continue
            if header:
                yield blank_cells | dict(zip(header, cells, strict=False))
                blank_cells = {}  # the first row shows all columns; under a wide header, filling each would be huge
            else:
                header = [cell.strip() for cell in cells]
                blank_cells = dict.fromkeys(header, "")
    except csv.Error as error:
        raise ValueError(
            f"line {last_good_line + 1} is not CSV ({error}). Put text that holds `{delimiter}` or a quote "
            "in quotes, and double the quotes inside it"
        ) from None


def _is_header(cells: list[str], source: SourceConfig) -> bool:
    return sum(map(bool, cells)) > 1 and find_column(cells, source.image_column, _FILE_COLUMNS) is not None


def _estimate_parsed_bytes(data: bytes) -> int:
    """About the memory that parsing JSON or CSV takes, from the marks that separate its rows and values."""
    rows = max(data.count(b"\n"), data.count(b"\r"), data.count(b"{"))
    values = sum(data.count(mark) for mark in b",;\t|[")
    return len(data) * TEXT_COPIES + rows * ROW_BYTES + values * VALUE_BYTES


def _parquet_rows(data: bytes, limit: ExpansionLimit) -> list[Row]:
    import pyarrow as pa

    from trainer.data.sources.arrow import column_values, parquet_batches

    rows: list[Row] = []
    try:
        for _, batch in parquet_batches(io.BytesIO(data), limit, lambda schema: schema.names, _ROWS_IN_A_BATCH):
            columns = [column_values(batch, name) for name in batch.column_names]
            rows += [dict(zip(batch.column_names, cells, strict=True)) for cells in zip(*columns, strict=True)]
    except (pa.ArrowException, KeyError) as error:
        raise ValueError(f"it is not intact Parquet ({error})") from None
    return rows
