"""Parquet and Arrow files with an image in each row, as Hugging Face `datasets` writes them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.config.schema import SourceConfig
from trainer.data.captions import CaptionReader
from trainer.data.images import check_file_size
from trainer.data.sources.base import CAPTION_COLUMNS, CaptionPart, ImagePart, Part, bad_part, extension, find_column
from trainer.data.sources.endings import bare_entries
from trainer.errors import UsageError
from trainer.storage import LocalLocation, Location
from trainer.text import name_some, parse_json

_IMAGE_COLUMNS = ("image", "img", "jpg", "png", "webp", "image_bytes", "photo", "picture")
_VIDEO_COLUMNS = ("video", "mp4", "video_bytes", "clip")
_ROWS_IN_A_BATCH = 16
_LARGE_ROW_BYTES = 4 << 20  # as videos are, which are read one at a time
_BUFFER_BYTES = 1 << 20  # without it, a whole row group is held in memory


def read_table(
    file: IO[bytes],
    at: Location,
    source: SourceConfig,
    reader: CaptionReader,
    only: Collection[str] | None,
    *,
    takes_clips: bool,
) -> Iterator[Part]:
    """A table's images and captions. With `only`, just those images, skipping row groups that hold none of them."""
    rows = None if only is None else {int(member.removeprefix("row-").partition(".")[0]) for member in only}
    batches = _parquet_batches if extension(str(at)) == "parquet" else _arrow_batches
    choose = partial(_choose_columns, at=at, source=source, usual=_VIDEO_COLUMNS * takes_clips + _IMAGE_COLUMNS)
    number = 0
    try:
        for number, batch in batches(file, choose, rows):
            references = _reference_columns(batch.schema, source)
            own = [name for name in batch.column_names if name not in references.values()]
            images, *captions = (column_values(batch, name) for name in own)
            for row, (image, *caption) in enumerate(zip(images, *captions, strict=True), number):
                if rows is None or row in rows:
                    yield _image_part(f"row-{row}", image, at)
                if rows is None and caption:
                    yield CaptionPart(f"row-{row}", partial(reader.read, caption[0], own[1]))
            for entry, column in references.items():
                for row, cell in enumerate(batch.column(column).to_pylist(), number):
                    if rows is None or row in rows:
                        yield from _reference_parts(f"row-{row}.{entry}", cell, at)
    except (OSError, pa.ArrowException) as error:
        if getattr(error, "errno", None):  # an I/O error, which may be transient
            raise
        yield bad_part("", f"the file is damaged or cut short from row {number} on: {error}")


def column_values(table: pa.Table | pa.RecordBatch, column: str) -> list[Any]:
    """A column's cells, with the names of classes in place of their numbers."""
    cells, names = table.column(column).to_pylist(), _class_names(table.schema, column)

    def named(cell: Any) -> str | None:
        if isinstance(cell, list):
            return ", ".join(filter(None, map(named, cell)))
        return names[cell] if cell in range(len(names)) else None  # -1 stands for no label

    return list(map(named, cells)) if names else cells


def _class_names(schema: pa.Schema, column: str) -> list[str]:
    """The names of a `datasets.ClassLabel` column, or of a column of lists of them. Empty for any other."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        feature = parse_json(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return list(map(str, feature["names"]))
    return []


def _parquet_batches(
    file: IO[bytes], choose: Callable[[pa.Schema], list[str]], rows: set[int] | None
) -> Iterator[tuple[int, pa.RecordBatch]]:
    parquet = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    columns = choose(parquet.schema_arrow)
    sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
    for group, (size, first) in enumerate(zip(sizes, accumulate(sizes, initial=0), strict=False)):
        if rows is None or not rows.isdisjoint(range(first, first + size)):
            is_large = parquet.metadata.row_group(group).total_byte_size > size * _LARGE_ROW_BYTES
            for batch in parquet.iter_batches(1 if is_large else _ROWS_IN_A_BATCH, [group], columns, use_threads=False):
                yield first, batch.select(columns)
                first += batch.num_rows


def _arrow_batches(
    file: IO[bytes], choose: Callable[[pa.Schema], list[str]], _rows: set[int] | None
) -> Iterator[tuple[int, pa.RecordBatch]]:
    reader = pa.ipc.open_stream(file)
    columns, first = choose(reader.schema), 0
    for batch in reader:
        for start in range(0, batch.num_rows, _ROWS_IN_A_BATCH):
            yield first + start, batch.select(columns).slice(start, _ROWS_IN_A_BATCH)
        first += batch.num_rows


def _choose_columns(schema: pa.Schema, at: Location, source: SourceConfig, usual: tuple[str, ...]) -> list[str]:
    """The images' column, then the captions' if there is one, then the references'."""
    references = dict.fromkeys(_reference_columns(schema, source).values())
    others = [name for name in schema.names if name not in references]
    typed = [name for name in others if _holds_images(schema.field(name).type)]
    images = find_column(others, source.image_column, (*usual, *(typed if len(typed) == 1 else ())))
    classes = [name for name in schema.names if _class_names(schema, name) and source.caption is None]
    captions = find_column(
        schema.names, source.caption_column, (*CAPTION_COLUMNS, *(classes if len(classes) == 1 else ()))
    )

    def refuse(wanted: str, key: str) -> UsageError:
        found = name_some([f"`{name}`" for name in schema.names], 12)
        return UsageError(f"{at} has no column `{wanted}`, only {found}. Name the right one in the source's `{key}`.")

    if images is None:
        raise refuse(source.image_column or usual[0], "image_column")
    if captions is None and (source.caption_column or source.caption is None):
        raise refuse(source.caption_column or "text", "caption_column")
    if captions and pa.types.is_integer(schema.field(captions).type) and not _class_names(schema, captions):
        raise UsageError(
            f"The column `{captions}` of {at} holds numbers, and the file has no class names for them. "
            "Name a column of text in the source's `caption_column`, or set its `caption`."
        )
    return [images, *filter(None, [captions]), *references]


def _reference_columns(schema: pa.Schema, source: SourceConfig) -> dict[str, str]:
    found = {entry: find_column(schema.names, entry, ()) for entry in bare_entries(source)}
    return {entry: column for entry, column in found.items() if column}


def _reference_parts(member: str, cell: Any, table: Location) -> list[ImagePart]:
    if isinstance(cell, list):
        return [_image_part(f"{member}.{position}", image, table) for position, image in enumerate(cell)]
    return [] if cell is None else [_image_part(member, cell, table)]


def _holds_images(kind: pa.DataType) -> bool:
    is_feature = pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0
    return is_feature or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _image_part(member: str, cell: Any, table: Location) -> ImagePart:
    value = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
    if isinstance(value, bytes):
        return ImagePart(member, partial(bytes, value))
    if not isinstance(value, str):
        return bad_part(member, "the row holds no image")
    # `to_parquet` writes paths in place of images that were loaded from files. Only a local table is trusted with them.
    if "://" in value or not isinstance(table, LocalLocation):
        return bad_part(member, "the row holds a link or a path, not the image itself")
    file = LocalLocation(table.path.parent) / value
    return ImagePart(member, partial(_read_file, file), is_covered=False, file=file)


def _read_file(image: Location) -> bytes:
    if (info := image.info()) is None:
        raise FileNotFoundError(f"{image} does not exist")
    check_file_size(info.size)
    return image.read()
