"""Reading Parquet and Arrow files, a block at a time."""

import mmap
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
lazy import pyarrow.parquet as pq

from gabctl.data.corpus.blocks import BLOCK_BYTES, Block, Parsed
from gabctl.data.corpus.readers.arrow_types import row_restorer
from gabctl.data.corpus.records import BadRecord, Layout, Reading, find_layout
from gabctl.data.corpus.sources import Stream, Unreadable
from gabctl.mapped import MappedFile

# A file does not say how large its rows are once decoded, so few are decoded at a time.
_MOST_ROWS = 512
_Batches = Iterator[tuple[pa.RecordBatch, Layout, int]]  # and how many stored bytes have been read


def _parse_rows(name: str, first: int, batch: pa.RecordBatch, layout: Layout, parsed: Parsed) -> None:
    try:
        records = batch.to_pylist()
    except UnicodeDecodeError:
        if len(batch) == 1:
            parsed.reject(f"{name}, row {first}", "the text is not valid UTF-8. Remove the row")
            return
        for index in range(len(batch)):
            _parse_rows(name, first + index, batch.slice(index, 1), layout, parsed)
        return
    parsed.add_records(f"{name}, row", enumerate(records, first), layout, row_restorer(batch.schema))


def _layout(schema: pa.Schema, reading: Reading) -> Layout:
    try:
        return find_layout(tuple(schema.names), reading)
    except BadRecord as error:
        raise Unreadable(error) from None


def _parquet_batches(file: IO[bytes], reading: Reading) -> _Batches:
    table = pq.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)
    layout = _layout(table.schema_arrow, reading)
    size, done = os.fstat(file.fileno()).st_size, 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = min(max(BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), _MOST_ROWS)
        for batch in table.iter_batches(rows, [index], layout.columns, use_threads=False):
            done += len(batch)
            yield batch, layout, size * done // table.metadata.num_rows


def _stored_batches(source: Any, is_stream: bool) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if is_stream:
        return (stream := pa.ipc.open_stream(source)).schema, stream
    table = pa.ipc.open_file(source)
    return table.schema, map(table.get_batch, range(table.num_record_batches))


def _arrow_batches(file: IO[bytes], reading: Reading) -> _Batches:
    """The file is mapped, since a stored batch may be gigabytes long. Only checked copies of its rows are passed on."""
    mapped = MappedFile(Path(file.name))
    is_stream = mapped[:6] != b"ARROW1"
    schema, batches = _stored_batches(pa.py_buffer(mapped), is_stream)
    layout = _layout(schema, reading)
    if re.search("dictionary<|_view", " ".join(str(schema.field(name).type) for name in layout.columns)):
        file.seek(0)  # a copy of such rows would still point into the map
        _, batches = _stored_batches(file, is_stream)
    done = 0
    for stored in batches:
        batch = stored.select(layout.columns)
        batch.validate()
        size = batch.get_total_buffer_size()
        rows = max(BLOCK_BYTES * len(batch) // max(size, 1), 1)
        for first in range(0, len(batch), rows):
            mapped.check()
            part = pa.concat_batches([batch.slice(first, rows)])
            mapped.check()
            done += stored.get_total_buffer_size() * len(part) // len(batch)
            yield part, layout, min(done, len(mapped))
            mapped.madvise(mmap.MADV_DONTNEED)  # or every page read so far would count as this process's memory


def _table_blocks(kind: str, batches: Callable, stream: Stream, reading: Reading, _: object) -> Iterator[Block]:
    row = 1
    with stream.seekable() as file:
        try:
            for batch, layout, stored in batches(file, reading):
                yield Block(partial(_parse_rows, stream.source.name, row, batch, layout), batch.nbytes, stored)
                row += len(batch)
        except (pa.ArrowException, OSError) as error:
            cause = str(error).strip().splitlines()[0].rstrip(".")
            raise Unreadable(f"the file is cut off, damaged or not {kind} ({cause}). Fetch it again") from None


read_parquet = partial(_table_blocks, "Parquet", _parquet_batches)
read_arrow = partial(_table_blocks, "Arrow", _arrow_batches)
