"""Parquet and Arrow files with an image in each row, as Hugging Face `datasets` writes them."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import IO, Any

import pyarrow as pa

from trainer.base.errors import UsageError
from trainer.base.text import name_some
from trainer.config.schema import SourceConfig
from trainer.data.captions import CaptionReader
from trainer.data.images import check_file_size
from trainer.data.sources.arrow import arrow_batches, class_names, column_values, parquet_batches
from trainer.data.sources.base import CAPTION_COLUMNS, CaptionPart, ImagePart, Part, bad_part, extension, find_column
from trainer.data.sources.endings import bare_entries
from trainer.data.sources.expansion import ExpandsTooFar, ExpansionLimit
from trainer.storage import LocalLocation, Location

_IMAGE_COLUMNS = ("image", "img", "jpg", "png", "webp", "image_bytes", "photo", "picture")
_VIDEO_COLUMNS = ("video", "mp4", "video_bytes", "clip")
_ROWS_IN_A_BATCH = 16


def read_table(
    file: IO[bytes],
    at: Location,
    limit: ExpansionLimit,
    source: SourceConfig,
    reader: CaptionReader,
    only: Collection[str] | None,
    *,
    takes_clips: bool,
) -> Iterator[Part]:
    """A table's images and captions. With `only`, just those images, skipping row groups that hold none of them."""
    rows = None if only is None else {int(member.removeprefix("row-").partition(".")[0]) for member in only}
    choose = partial(_choose_columns, at=at, source=source, usual=_VIDEO_COLUMNS * takes_clips + _IMAGE_COLUMNS)
    number = 0
    try:
        if extension(str(at)) == "parquet":
            batches = parquet_batches(file, limit, choose, _ROWS_IN_A_BATCH, rows)
        else:
            batches = arrow_batches(file, limit, choose, _ROWS_IN_A_BATCH)
        for number, batch in batches:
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
    except ExpandsTooFar as error:
        yield bad_part("", str(error))
    except (OSError, UnicodeError, pa.ArrowException) as error:
        if getattr(error, "errno", None):  # an I/O error, which may be transient
            raise
        yield bad_part("", f"the file is damaged or cut short from row {number} on: {error}")


def _choose_columns(schema: pa.Schema, at: Location, source: SourceConfig, usual: tuple[str, ...]) -> list[str]:
    """The images' column, then the captions' if there is one, then the references'."""
    references = dict.fromkeys(_reference_columns(schema, source).values())
    others = [name for name in schema.names if name not in references]
    typed = [name for name in others if _holds_images(schema.field(name).type)]
    images = find_column(others, source.image_column, (*usual, *(typed if len(typed) == 1 else ())))
    classes = [name for name in schema.names if class_names(schema, name) and source.caption is None]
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
    if captions and pa.types.is_integer(schema.field(captions).type) and not class_names(schema, captions):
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
