"""metadata.jsonl, metadata.csv and metadata.parquet: a caption for each file name."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any

from trainer.config.schema import SourceConfig
from trainer.data.captions import caption_in
from trainer.data.sources.base import CAPTION_COLUMNS, extension, find_column
from trainer.errors import UsageError
from trainer.storage import Location
from trainer.text import decode_text, name_some, parse_json

MAX_METADATA_BYTES = 4 << 30
_FILE_COLUMNS = ("file_name", "image_file_name", "image", "image_path", "file", "file_path", "path", "name")

Row = dict[str, Any]


def is_metadata(path: str) -> bool:
    return path.rpartition("/")[2].lower() in ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def read_metadata(file: Location, source: SourceConfig) -> list[tuple[str, str]]:
    """Each row's file name and caption."""
    try:
        if (info := file.info()) and info.size > MAX_METADATA_BYTES:
            raise ValueError(f"it is over the limit of {MAX_METADATA_BYTES >> 30} GiB")
        return parse_metadata(file.read(), extension(str(file)), source)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {file}: {error}.") from None


def parse_metadata(data: bytes, kind: str, source: SourceConfig) -> list[tuple[str, str]]:
    rows = list({"jsonl": _json_rows, "csv": _csv_rows, "parquet": _parquet_rows}[kind](data))
    if not rows:
        return []
    columns = list(dict.fromkeys(column for row in rows for column in row))
    files = find_column(columns, source.image_column, _FILE_COLUMNS)
    captions = find_column(columns, source.caption_column, CAPTION_COLUMNS)
    if files is None:
        raise _no_column(source.image_column or "file_name", columns, "image_column")
    if captions is None and (source.caption_column or source.caption is None):
        raise _no_column(source.caption_column or "text", columns, "caption_column")
    pairs = []
    for row in rows:
        name = str(row.get(files) or "")
        caption = caption_in(row.get(captions), captions, source.several_captions) if captions else ""
        if name.strip():
            pairs.append((name.encode(errors="replace").decode(), caption))
        elif caption.strip():
            raise ValueError(f"the row with the caption {caption[:40]!r} has no `{files}`")
    return pairs


def _no_column(wanted: str, columns: list[str], key: str) -> ValueError:
    found = name_some([f"`{column[:40]}`" for column in columns], 12)
    return ValueError(f"it has no column `{wanted}`, only {found}. Name the right one in the source's `{key}`")


def _json_rows(data: bytes) -> Iterator[Row]:
    for number, line in enumerate(decode_text(data).split("\n"), 1):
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


def _csv_rows(data: bytes) -> Iterator[Row]:
    text = decode_text(data)
    if hint := re.match(r'\s*"?sep=([,;\t|])"?[ ,;]*\n', text, re.IGNORECASE):  # Excel's
        text = "\n" + text[hint.end() :]
    first_line = re.search(r"^.*\w.*$", text, re.MULTILINE)
    delimiter = hint[1] if hint else max(",;\t|", key=(first_line[0] if first_line else "").count)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # an over-long caption is reported by its image
    # Spaces after a closing quote at the end of a line are all that the strict reader should let pass.
    lines = (re.sub(r'" +$', '"', line) for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    last_good_line = 0
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]) and header:
                raise csv.Error(f"it has {len(cells)} cells under {len(header)} headings")
            last_good_line = reader.line_num
            if not any(map(str.strip, cells)):
                continue
            if header:
                yield dict(zip(header, cells, strict=False)) | dict.fromkeys(header[len(cells) :], "")
            else:
                header = [cell.strip() for cell in cells]
    except csv.Error as error:
        raise ValueError(
            f"line {last_good_line + 1} is not CSV ({error}). Put text that holds `{delimiter}` or a quote "
            "in quotes, and double the quotes inside it"
        ) from None


def _parquet_rows(data: bytes) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        yield from pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False).to_pylist()
    except pa.ArrowException as error:
        raise ValueError(f"it is not intact Parquet ({error})") from None
