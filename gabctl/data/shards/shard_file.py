"""One Arrow file of a shard folder: writing it, and reading parts of it that are known to be intact.

The manifest holds a checksum for each page of the file, and every read checks the pages that it touches. So a run
starts at once however large its corpus is, and no change to the file, at any time, gets past it. Nothing is mapped
into memory, where a file that was cut short would end the process.
"""

import os
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest
lazy import pyarrow as pa

from gabctl.errors import InputError
from gabctl.files import write_whole

REMAKE = "Make the folder again with gabctl shard --force."
_PAGE_BYTES = 64 << 10


class ShardFile(msgspec.Struct):
    name: str
    rows: int
    tokens: int
    scored_tokens: int
    text_bytes: int
    crc32: int  # of its ids


class ShardIndex(msgspec.Struct):
    """Where a file's columns start, in bytes, and a checksum of each of its pages."""

    size: int
    offsets_at: int
    ids_at: int
    scored_at: int | None
    checksums: bytes = b""


def _checksums(content: memoryview, listed: ShardFile, index: ShardIndex) -> bytes:
    """Seeded with what the manifest says of the file, so that they vouch for that too."""
    seed = xxh3_64_intdigest(msgspec.json.encode((listed, index.size, index.offsets_at, index.ids_at, index.scored_at)))
    pages = (content[begin : begin + _PAGE_BYTES] for begin in range(0, len(content), _PAGE_BYTES))
    return b"".join(xxh3_64_intdigest(page, seed).to_bytes(8, "little")[:4] for page in pages)


def _index(content: Any, listed: ShardFile, dtype: np.dtype) -> ShardIndex:
    """`content` is the whole file as an Arrow buffer."""
    batch = pa.ipc.open_file(content).get_batch(0)
    batch.validate(full=True)
    ids = batch.column("input_ids")
    if (len(ids), len(ids.values), ids.values.type) != (listed.rows, listed.tokens, pa.from_numpy_dtype(dtype)):
        raise ValueError("it does not hold what the manifest lists")
    offsets_at, ids_at = (buffer.address - content.address for buffer in ids.buffers()[1::2])
    scored_at = batch.column("scored").buffers()[3].address - content.address if batch.num_columns > 1 else None
    index = ShardIndex(content.size, offsets_at, ids_at, scored_at)
    index.checksums = _checksums(memoryview(content), listed, index)
    return index


def write_shard(
    path: Path, ids: np.ndarray, offsets: np.ndarray, scored: np.ndarray | None, text_bytes: int
) -> tuple[ShardFile, ShardIndex]:
    """Write rows as one record batch, so that a file's ids lie back to back."""

    def column(kind: pa.DataType, values: np.ndarray) -> pa.Array:
        # pa.array would import pandas, where there is one, which takes longer than writing the file.
        items = pa.Array.from_buffers(kind, len(ids), [None, pa.py_buffer(values)])
        bounds = pa.py_buffer(offsets.astype(np.int32))
        return pa.Array.from_buffers(pa.list_(kind), len(offsets) - 1, [None, bounds], children=[items])

    columns = {"input_ids": column(pa.from_numpy_dtype(ids.dtype), ids)}
    if scored is not None:
        columns["scored"] = column(pa.bool_(), np.packbits(scored, bitorder="little"))
    batch = pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
    with write_whole(path) as file, pa.ipc.new_file(file, batch.schema) as writer:
        writer.write_batch(batch)
    scored_tokens = len(ids) if scored is None else int(np.count_nonzero(scored))
    listed = ShardFile(path.name, len(offsets) - 1, len(ids), scored_tokens, text_bytes, zlib.crc32(ids.data))
    with pa.memory_map(os.fsencode(path)) as written:  # still in a hidden folder, which is locked
        return listed, _index(written.read_buffer(), listed, ids.dtype)


class ShardReader:
    def __init__(self, folder: Path, listed: ShardFile, index: ShardIndex | None, dtype: np.dtype) -> None:
        self.path, self.listed, self._listed_index, self._dtype = folder / listed.name, listed, index, dtype

    def refuse(self, cause: object) -> NoReturn:
        raise InputError(f"{self.path} is damaged or was replaced: {str(cause).rstrip('.')}. {REMAKE}") from None

    @cached_property
    def index(self) -> ShardIndex:
        """A manifest without indexes has one CRC for a file's ids, so such a file is first read and checked whole."""
        if self._listed_index:
            return self._listed_index
        listed = self.listed
        try:
            content = self.path.read_bytes()
            index = _index(pa.py_buffer(content), listed, self._dtype)
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            self.refuse(error)
        if zlib.crc32(np.frombuffer(content, self._dtype, listed.tokens, index.ids_at).data) != listed.crc32:
            self.refuse("its ids do not have the CRC that the manifest lists")
        offsets = np.frombuffer(content, np.int32, listed.rows + 1, index.offsets_at)
        intact = (offsets[0], offsets[-1]) == (0, listed.tokens)
        if index.scored_at is not None:
            bits = np.frombuffer(content, np.uint8, -(-listed.tokens // 8), index.scored_at)
            intact &= bool(np.diff(offsets).all() and np.bitwise_count(bits).sum() == listed.scored_tokens)
        if not intact:
            self.refuse("its rows or scored tokens are not those that the manifest counts")
        return index

    def _read(self, begin: int, end: int) -> memoryview:
        index, first, last = self.index, begin // _PAGE_BYTES, -(-end // _PAGE_BYTES)
        start, stop = first * _PAGE_BYTES, min(last * _PAGE_BYTES, index.size)
        try:
            with self.path.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                pages = memoryview(os.pread(file.fileno(), stop - start, start))
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}. {REMAKE}") from None
        if size != index.size:
            self.refuse(f"it has {size:,} bytes, not {index.size:,}")
        if _checksums(pages, self.listed, index) != index.checksums[4 * first : 4 * last]:
            self.refuse("it does not have the checksum that the manifest lists")
        return pages[begin - start : end - start]

    def check(self) -> None:
        for begin in range(0, self.index.size, 16 * _PAGE_BYTES):
            self._read(begin, begin + 16 * _PAGE_BYTES)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The bounds of the rows, in ids."""
        at = self.index.offsets_at
        return np.frombuffer(self._read(at, at + 4 * (self.listed.rows + 1)), np.int32).copy()

    def ids(self, begin: int, end: int) -> np.ndarray:
        at, width = self.index.ids_at, self._dtype.itemsize
        return np.frombuffer(self._read(at + begin * width, at + min(end, self.listed.tokens) * width), self._dtype)

    def scored(self, begin: int, end: int) -> np.ndarray | None:
        if (at := self.index.scored_at) is None:
            return None
        bits = np.frombuffer(self._read(at + begin // 8, at + -(-end // 8)), np.uint8)
        return np.unpackbits(bits, bitorder="little")[begin % 8 :][: end - begin].view(bool)
