"""Arrow tables, as Parquet bytes and as rows. Rows go a block at a time, so that millions never exist at once."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from trainer.base import activity
from trainer.base.concurrency import batched

BLOCK_ROWS = 1 << 13
"""The most rows that exist as Python objects at once."""
ROW_GROUP_ROWS = 1 << 17


def tables_to_bytes(tables: Iterable[pa.Table]) -> bytes:
    """One Parquet file with the rows of all the tables, of which there must be at least one."""
    tables = iter(tables)
    first = next(tables)
    sink = io.BytesIO()
    with pq.ParquetWriter(sink, first.schema, compression="zstd", write_page_checksum=True) as writer:
        for table in chain([first], tables):
            writer.write_table(table, row_group_size=ROW_GROUP_ROWS)
            activity.note_transfer()
    return sink.getvalue()


def table_from_bytes(data: bytes) -> pa.Table:
    file = open_parquet(data)
    table = file.read(use_threads=False)
    if table.num_rows != file.metadata.num_rows:
        raise ValueError("rows are missing")
    return table


def open_parquet(data: bytes) -> pq.ParquetFile:
    return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)


def blocks_of_rows(rows: Iterable[Sequence[object]], schema: pa.Schema) -> Iterator[pa.Table]:
    """The rows as tables of up to `BLOCK_ROWS` each. A row has its values in the order of the schema."""
    for block in batched(rows, BLOCK_ROWS):
        columns = []
        for number, field in enumerate(schema):
            columns.append(pa.array([row[number] for row in block], field.type))
        yield pa.table(columns, schema=schema)
        activity.note_transfer()


def table_of_rows(rows: Iterable[Sequence[object]], schema: pa.Schema) -> pa.Table:
    blocks = list(blocks_of_rows(rows, schema))
    return pa.concat_tables(blocks) if blocks else schema.empty_table()


def rows_of_blocks(blocks: Iterable[pa.RecordBatch]) -> Iterator[tuple]:
    for block in blocks:
        columns = [column.to_pylist() for column in block.columns]
        yield from zip(*columns, strict=True)
        activity.note_transfer()


def rows_of_table(table: pa.Table) -> Iterator[tuple]:
    return rows_of_blocks(table.to_batches(BLOCK_ROWS))


def take_in_blocks(table: pa.Table, rows: NDArray[np.intp]) -> Iterator[pa.Table]:
    """These rows of the table, in their order, one Parquet row group at a time. That spares a copy of the whole."""
    for start in range(0, len(rows), ROW_GROUP_ROWS):
        yield table.take(rows[start : start + ROW_GROUP_ROWS])
