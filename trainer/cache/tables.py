"""Arrow tables, as Parquet bytes and as rows. Rows go a block at a time, so that millions never exist at once."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.base import activity
from trainer.base.concurrency import batched

BLOCK_ROWS = 1 << 13
ROW_GROUP_ROWS = 1 << 17


def tables_to_bytes(tables: Iterable[pa.Table]) -> bytes:
    """One Parquet file with the rows of all the tables, of which there must be at least one."""
    tables, sink = iter(tables), io.BytesIO()
    first = next(tables)
    with pq.ParquetWriter(sink, first.schema, compression="zstd", write_page_checksum=True) as writer:
        for table in chain([first], tables):
            writer.write_table(table, row_group_size=ROW_GROUP_ROWS)
            activity.note_transfer()
    return sink.getvalue()


def table_from_bytes(data: bytes) -> pa.Table:
    file = open_parquet(data)
    if (table := file.read(use_threads=False)).num_rows != file.metadata.num_rows:
        raise ValueError("rows are missing")
    return table


def open_parquet(data: bytes) -> pq.ParquetFile:
    return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)


def blocks_of_rows(rows: Iterable[Sequence[object]], schema: pa.Schema) -> Iterator[pa.Table]:
    for block in batched(rows, BLOCK_ROWS):
        yield pa.table(
            [pa.array([row[i] for row in block], field.type) for i, field in enumerate(schema)], schema=schema
        )
        activity.note_transfer()


def table_of_rows(rows: Iterable[Sequence[object]], schema: pa.Schema) -> pa.Table:
    return pa.concat_tables(list(blocks_of_rows(rows, schema)) or [schema.empty_table()])


def rows_of_blocks(blocks: Iterable[pa.RecordBatch]) -> Iterator[tuple]:
    for block in blocks:
        yield from zip(*(column.to_pylist() for column in block.columns), strict=True)
        activity.note_transfer()


def rows_of_table(table: pa.Table) -> Iterator[tuple]:
    return rows_of_blocks(table.to_batches(BLOCK_ROWS))
