"""Reading Parquet and Arrow files in batches, within a limit on what they expand to.

Both formats compress their data, and both can store a value once for any number of rows. So sizes are taken from the
headers before anything is decompressed, and from the Arrow arrays before any Python object is made.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainer.base.text import parse_json
from trainer.data.sources.expansion import ROW_BYTES, VALUE_BYTES, ExpansionLimit

_BUFFER_BYTES = 1 << 20  # without it, a whole row group is held in memory
_LARGE_ROW_BYTES = 4 << 20  # as videos are, which are read one at a time
_COPIES_OF_A_BATCH = 4  # as its buffers grow, and as Python objects
_FRAME_MARKS = (0xFD2FB528, 0x184D2204)  # with which Zstandard's and LZ4's compressed data begin
_LARGEST_BUFFER_BYTES = 1 << 40

ChooseColumns = Callable[[pa.Schema], list[str]]
Batches = Iterator[tuple[int, pa.RecordBatch]]
"""Each batch, with the number of its first row."""


def parquet_batches(
    file: IO[bytes], limit: ExpansionLimit, choose: ChooseColumns, batch_rows: int, rows: set[int] | None = None
) -> Batches:
    """The chosen columns. With `rows`, the row groups that hold none of them are skipped."""
    parquet = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    columns = choose(parquet.schema_arrow)
    groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
    chunks = [_chunks_of(group, columns) for group in groups]
    declared = sum(chunk.total_uncompressed_size + chunk.num_values * VALUE_BYTES for own in chunks for chunk in own)
    limit.check(declared + parquet.metadata.num_rows * ROW_BYTES)

    def batches() -> Batches:
        end = 0
        for number, group in enumerate(groups):
            first = end
            end += group.num_rows
            if rows is not None and not any(first <= row < end for row in rows):
                continue
            _check_lists(file, parquet, number, chunks[number], limit)
            size = _rows_at_once(group.num_rows, chunks[number], batch_rows, limit)
            for batch in parquet.iter_batches(size, [number], columns, use_threads=False):
                yield first, batch.select(columns)
                first += batch.num_rows

    return _within(limit, batches())


def arrow_batches(file: IO[bytes], limit: ExpansionLimit, choose: ChooseColumns, batch_rows: int) -> Batches:
    """The chosen columns of an Arrow stream."""
    reader = pa.ipc.open_stream(_ArrowStream(file, limit))
    columns = choose(reader.schema)

    def batches() -> Batches:
        first = 0
        for batch in reader:
            limit.check((first + batch.num_rows) * ROW_BYTES)
            chosen = batch.select(columns)
            chosen.validate(full=True)  # Arrow trusts the offsets in a stream, and would read past its buffers
            for start in range(0, batch.num_rows, batch_rows):
                yield first + start, chosen.slice(start, batch_rows)
            first += batch.num_rows

    return _within(limit, batches())


def column_values(batch: pa.RecordBatch, column: str) -> list[Any]:
    """A column's cells, with the names of classes in place of their numbers."""
    cells, names = batch.column(column).to_pylist(), class_names(batch.schema, column)

    def named(cell: Any) -> str | None:
        if isinstance(cell, list):
            return ", ".join(filter(None, map(named, cell)))
        return names[cell] if cell in range(len(names)) else None  # -1 stands for no label

    return list(map(named, cells)) if names else cells


def class_names(schema: pa.Schema, column: str) -> list[str]:
    """The names of a `datasets.ClassLabel` column, or of a column of lists of them. Empty for any other."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        feature = parse_json(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return list(map(str, feature["names"]))
    return []


def _within(limit: ExpansionLimit, batches: Batches) -> Batches:
    """Pass the batches on, until their cells would take more than the limit as Python objects."""
    expanded = 0
    longest_class: dict[str, int] = {}
    for first, batch in batches:
        for name, column in zip(batch.column_names, batch.columns, strict=True):
            if name not in longest_class:
                longest_class[name] = max(map(len, class_names(batch.schema, name)), default=0)
            expanded += _expanded_bytes(column, VALUE_BYTES + longest_class[name])
        limit.check(expanded)
        yield first, batch


def _expanded_bytes(array: pa.Array, value_bytes: int) -> int:
    """The array's size with every shared value written out, and `value_bytes` more for each value."""
    kind, overhead = array.type, len(array) * value_bytes
    if isinstance(array, pa.ExtensionArray):
        return _expanded_bytes(array.storage, value_bytes)
    if pa.types.is_struct(kind):
        return overhead + sum(_expanded_bytes(field, value_bytes) for field in array.flatten())
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray) and not pa.types.is_map(kind):
        return overhead + _expanded_bytes(array.flatten(), value_bytes)
    if pa.types.is_dictionary(kind) and (lengths := _lengths(array.dictionary)) is not None:
        return overhead + (pc.sum(lengths.take(array.indices)).as_py() or 0)
    if (lengths := _lengths(array)) is not None:
        return overhead + (pc.sum(lengths).as_py() or 0)
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return overhead
    if pa.types.is_map(kind):
        return overhead + _expanded_bytes(array.view(pa.list_(array.values.type)).flatten(), value_bytes)
    return overhead + len(array) * array.get_total_buffer_size()  # in a rarer layout, each value may be all of it


def _lengths(array: pa.Array) -> pa.Array | None:
    """The bytes of each value. None unless the values are text or bytes."""
    if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * (array.offset + len(array))).reshape(-1, 4)
        return pa.array(views[array.offset :, 0].clip(0))  # a view begins with its length
    with suppress(pa.ArrowNotImplementedError):
        return None if pa.types.is_dictionary(array.type) else pc.binary_length(array)
    return None


def _chunks_of(group: pq.RowGroupMetaData, columns: list[str]) -> list[pq.ColumnChunkMetaData]:
    """The stored parts of these columns. A nested column has one for each of its fields."""
    prefixes = tuple(f"{column}." for column in columns)
    chunks = map(group.column, range(group.num_columns))
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]


def _rows_at_once(rows: int, chunks: list[pq.ColumnChunkMetaData], most: int, limit: ExpansionLimit) -> int:
    """A batch size that stays within the limit even if every row repeats one value that fills its chunk."""
    stored = max(sum(chunk.total_uncompressed_size for chunk in chunks), 1)
    if stored > rows * _LARGE_ROW_BYTES:
        return 1
    return min(max(limit.most_bytes // (_COPIES_OF_A_BATCH * stored), 1), most)


def _check_lists(
    file: IO[bytes], parquet: pq.ParquetFile, group: int, chunks: list[pq.ColumnChunkMetaData], limit: ExpansionLimit
) -> None:
    """Measure the lists of text or bytes without expanding them, since even one row can repeat a value at will."""
    in_lists = {
        leaf.path for leaf in parquet.schema if leaf.max_repetition_level and leaf.physical_type == "BYTE_ARRAY"
    }
    for chunk in chunks:
        is_small = chunk.num_values * chunk.total_uncompressed_size <= limit.most_bytes
        if chunk.path_in_schema in in_lists and chunk.has_dictionary_page and not is_small:
            path = [chunk.path_in_schema]
            unexpanded = pq.ParquetFile(file, metadata=parquet.metadata, read_dictionary=path, pre_buffer=False)
            (column,) = unexpanded.read_row_group(group, path, use_threads=False).columns
            limit.check(sum(_expanded_bytes(part, VALUE_BYTES) for part in column.chunks))


class _ArrowStream(io.RawIOBase):
    """An Arrow stream's bytes, checked for what they will be decompressed to. pyarrow has no way to ask that.

    pyarrow reads the body of a batch in one call. In it, each compressed buffer begins at a multiple of 8 bytes, with
    its uncompressed length as an int64, and then the codec's mark.
    """

    def __init__(self, file: IO[bytes], limit: ExpansionLimit) -> None:
        self._file = file
        self._limit = limit
        self._declared_bytes = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        words = np.frombuffer(data, "<i8", len(data) // 8)
        first_halves = words.view("<u4")[2::2]
        lengths = words[:-1][(first_halves == _FRAME_MARKS[0]) | (first_halves == _FRAME_MARKS[1])]
        # An image's own bytes may hold a mark by chance, but hardly after a plausible length.
        self._declared_bytes += int(lengths[(lengths > 0) & (lengths < _LARGEST_BUFFER_BYTES)].sum())
        self._limit.check(self._declared_bytes)
        return data
