"""A shard folder: Arrow files of token ids, the vocabulary, and a manifest that lists them."""

import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from gabctl.errors import InputError, check_version
from gabctl.files import write_whole
from gabctl.tokenizer import Vocabulary, read_vocabulary

FORMAT, VERSION = "gabctl-shards", 1
MANIFEST, VOCABULARY = "manifest.json", "vocab.json"
_REMAKE = "Make the folder again with gabctl shard --force."


class ShardFile(msgspec.Struct):
    name: str
    rows: int
    tokens: int
    scored_tokens: int
    text_bytes: int
    crc32: int  # of its ids


class SourceFile(msgspec.Struct):
    path: str
    bytes: int | None


class _Header(msgspec.Struct):
    format: str
    version: int


class Manifest(_Header):
    chat: bool
    vocabulary: str  # its fingerprint
    vocabulary_size: int
    documents: int
    skipped: int
    duplicates: int
    val_fraction: float | None
    sources: list[SourceFile]
    val_sources: list[SourceFile]
    train: list[ShardFile]
    val: list[ShardFile]

    def counts(self) -> dict[str, int]:
        """`documents`, `tokens` and `scored_tokens` cover both splits."""
        train, val = (sum(file.tokens for file in files) for files in (self.train, self.val))
        counts = {"documents": self.documents, "tokens": train + val, "train_tokens": train, "val_tokens": val}
        if self.chat:
            counts["scored_tokens"] = sum(file.scored_tokens for file in self.train + self.val)
        return counts | {"skipped": self.skipped}


class Document(NamedTuple):
    """A document's or a conversation's ids. `scored` marks those that count in the loss; None means all."""

    ids: np.ndarray
    scored: np.ndarray | None


class Continuation(Document):
    """More of the document before it."""


class _Columns(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray
    scored_bits: np.ndarray | None


def write_shard(path: Path, ids: np.ndarray, offsets: np.ndarray, scored: np.ndarray | None) -> None:
    """Write rows as one record batch, so that a file's ids lie back to back."""
    import pyarrow as pa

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


def _map_shard(path: Path, listed: ShardFile, dtype: np.dtype, chat: bool) -> _Columns:
    import pyarrow as pa

    try:
        with pa.memory_map(os.fsencode(path)) as file:
            batch = pa.ipc.open_file(file).get_batch(0)
        batch.validate()
        ids = batch.column("input_ids")
        if (len(ids), len(ids.values), ids.values.type) != (listed.rows, listed.tokens, pa.from_numpy_dtype(dtype)):
            raise ValueError("it does not hold what the manifest lists")
        return _Columns(
            np.frombuffer(ids.buffers()[3], dtype, listed.tokens),
            np.frombuffer(ids.buffers()[1], np.int32, listed.rows + 1),
            np.frombuffer(batch.column("scored").buffers()[3], np.uint8) if chat else None,
        )
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is damaged: {error}. {_REMAKE}") from None


class Split:
    """The training or the held-out rows of a folder, mapped from disk when first read.

    A row is a conversation, a document, or a section of a long document. Back to back, they are the token stream.
    """

    def __init__(self, folder: Path, files: list[ShardFile], vocabulary: Vocabulary, chat: bool) -> None:
        self._folder, self._files, self._vocabulary, self._chat = folder, files, vocabulary, chat
        self._first_tokens = [0, *accumulate(file.tokens for file in files)]
        self._first_rows = [0, *accumulate(file.rows for file in files)]
        self._mapped: dict[int, _Columns] = {}
        self.tokens = self._first_tokens[-1]
        self.scored_tokens = sum(file.scored_tokens for file in files)
        self.text_bytes = sum(file.text_bytes for file in files)

    def _columns(self, index: int) -> _Columns:
        if index not in self._mapped:
            listed = self._files[index]
            self._mapped[index] = _map_shard(self._folder / listed.name, listed, self._vocabulary.dtype, self._chat)
        return self._mapped[index]

    def _ids(self, index: int, begin: int, end: int) -> np.ndarray:
        ids = self._columns(index).ids[begin:end]
        # Nothing checks an id after this, and one past the embedding would read other memory.
        if ids.max(initial=0) >= self._vocabulary.size:
            path = self._folder / self._files[index].name
            raise InputError(f"{path} is damaged: the id {ids.max()} is not in its vocabulary. {_REMAKE}")
        return ids.astype(np.int32)

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` ids of the stream from position `start`, as int32; fewer where the stream ends first."""
        parts = [np.empty(0, np.int32)]
        end = min(start + count, self.tokens)
        while start < end:
            index = bisect_right(self._first_tokens, start) - 1
            first = self._first_tokens[index]
            parts.append(self._ids(index, start - first, end - first))
            start += len(parts[-1])
        return np.concatenate(parts)

    def __len__(self) -> int:
        return self._first_rows[-1]

    def __getitem__(self, row: int) -> Document:
        row = range(len(self))[row]
        index = bisect_right(self._first_rows, row) - 1
        _, offsets, bits = self._columns(index)
        begin, end = offsets[row - self._first_rows[index] :][:2].tolist()
        ids = self._ids(index, begin, end)
        if bits is None:
            return Document(ids, None)
        scored = np.unpackbits(bits[begin // 8 : end // 8 + 1], bitorder="little")
        return Document(ids, scored[begin % 8 :][: len(ids)].view(bool))

    def __iter__(self) -> Iterator[Document]:
        return map(self.__getitem__, range(len(self)))

    def lengths(self) -> np.ndarray:
        """The number of ids in every row."""
        lengths = [np.diff(self._columns(index).offsets) for index in range(len(self._files))]
        return np.concatenate([np.empty(0, np.int32), *lengths])


@dataclass(frozen=True)
class Shards:
    path: Path
    manifest: Manifest
    vocabulary: Vocabulary
    train: Split
    val: Split

    @property
    def chat(self) -> bool:
        return self.manifest.chat

    @property
    def fingerprint(self) -> str:
        """Equal for folders that hold the same tokens, wherever they lie and whatever they were read from."""
        content = self.manifest.vocabulary, self.manifest.train, self.manifest.val
        return hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:16]

    def require_vocabulary(self, vocabulary: Vocabulary, owner: object) -> None:
        """Refuse to be used with a vocabulary other than the one that made the ids."""
        if vocabulary.fingerprint != self.vocabulary.fingerprint:
            raise InputError(
                f"{self.path} was made with the vocabulary {self.vocabulary.fingerprint} "
                f"({self.vocabulary.size:,} ids), but {owner} has {vocabulary.fingerprint} ({vocabulary.size:,} ids). "
                f"Shard the data again with -v {owner}."
            )


def staging_folder(folder: Path) -> Path:
    """Where the files of `folder` are written until all are done: hidden, and on the same file system."""
    folder = folder.resolve()
    return folder / ".shards.partial" if folder.is_dir() else folder.with_name(f".{folder.name}.partial")


def _header(folder: Path) -> _Header | None:
    try:
        header = msgspec.json.decode((folder / MANIFEST).read_text("utf-8-sig"), type=_Header)
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None
    return header if header.format == FORMAT else None


def is_shard_folder(path: Path | str) -> bool:
    return _header(Path(path)) is not None


def read_manifest(folder: Path) -> Manifest:
    header = _header(folder)
    if header is None:
        if staging_folder(folder).exists():
            raise InputError(f"{folder} is unfinished. Run the same gabctl shard command again to complete it.")
        cause = f"is not a shard folder: it has no readable {MANIFEST}" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}. Make shards with: gabctl shard INPUT -v VOCAB -o DIR")
    check_version(folder, header.version, VERSION)
    try:
        return msgspec.json.decode((folder / MANIFEST).read_text("utf-8-sig"), type=Manifest)
    except msgspec.ValidationError as error:
        raise InputError(f"{folder / MANIFEST} is damaged: {error}. {_REMAKE}") from None


def open_shards(folder: Path | str) -> Shards:
    folder = Path(folder)
    manifest = read_manifest(folder)
    for name in (VOCABULARY, *(file.name for file in manifest.train + manifest.val)):
        if not (folder / name).is_file():
            raise InputError(f"{folder / name} is missing. {_REMAKE}")
    vocabulary = read_vocabulary(folder / VOCABULARY)
    if vocabulary.fingerprint != manifest.vocabulary:
        raise InputError(f"{folder / VOCABULARY} is not the vocabulary that the shards were made with. {_REMAKE}")
    train, val = (Split(folder, files, vocabulary, manifest.chat) for files in (manifest.train, manifest.val))
    return Shards(folder, manifest, vocabulary, train, val)
