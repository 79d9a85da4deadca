"""Parquet files as bytes."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq


def table_to_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True, row_group_size=1 << 17)
    return bytes(sink.getvalue())


def table_from_bytes(data: bytes) -> pa.Table:
    file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
    if (table := file.read(use_threads=False)).num_rows != file.metadata.num_rows:
        raise ValueError("rows are missing")
    return table


def table_of_rows(rows: Sequence[Sequence[object]], schema: pa.Schema) -> pa.Table:
    return pa.table([pa.array([row[i] for row in rows], field.type) for i, field in enumerate(schema)], schema=schema)


def rows_of_table(table: pa.Table) -> list[tuple]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))
