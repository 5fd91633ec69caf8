"""A shard folder: Arrow files of token ids, the vocabulary, and a manifest that lists them."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gabctl.data.shards.manifest import VOCABULARY, Manifest, read_manifest
from gabctl.data.shards.shard_file import REMAKE, ShardFile, ShardReader
from gabctl.errors import InputError
from gabctl.tokenizer import Vocabulary, read_vocabulary

# A split up to this size is checked whole before its first use, so that damage shows before the work and not amid it.
_CHECKED_AT_ONCE_TOKENS = 1 << 26
_ROWS_AT_ONCE = 256


class Document(NamedTuple):
    """A document's or a conversation's ids. `scored` marks those that count in the loss; None means all."""

    ids: np.ndarray
    scored: np.ndarray | None


class Continuation(Document):
    """More of the document before it."""


class Split:
    """The training or the held-out rows of a folder. They are read from disk, and checked, when they are asked for.

    A row is a conversation, a document, or a section of a long document. Back to back, they are the token stream.
    """

    def __init__(self, files: list[ShardReader], vocabulary_size: int) -> None:
        self._unchecked, self._vocabulary_size = files, vocabulary_size
        self._first_tokens = [0, *accumulate(file.listed.tokens for file in files)]
        self._first_rows = [0, *accumulate(file.listed.rows for file in files)]
        self.tokens = self._first_tokens[-1]
        self.scored_tokens = sum(file.listed.scored_tokens for file in files)
        self.text_bytes = sum(file.listed.text_bytes for file in files)

    def check(self) -> None:
        for file in self._unchecked:
            file.check()

    @cached_property
    def _files(self) -> list[ShardReader]:
        if self.tokens <= _CHECKED_AT_ONCE_TOKENS:
            self.check()
        return self._unchecked

    def _document(self, file: ShardReader, begin: int, end: int, *, masked: bool = True) -> Document:
        ids = file.ids(begin, end)
        # Nothing checks an id after this, and one past the embedding would read other memory.
        if ids.max(initial=0) >= self._vocabulary_size:
            file.refuse(f"the id {ids.max()} is not in its vocabulary")
        return Document(ids.astype(np.int32), file.scored(begin, end) if masked else None)

    def read(self, start: int, count: int) -> np.ndarray:
        """`count` ids of the stream from position `start`, as int32; fewer where the stream ends first."""
        parts = [np.empty(0, np.int32)]
        end = min(start + count, self.tokens)
        while start < end:
            index = bisect_right(self._first_tokens, start) - 1
            first = self._first_tokens[index]
            parts.append(self._document(self._files[index], start - first, end - first, masked=False).ids)
            start += len(parts[-1])
        return np.concatenate(parts)

    def __len__(self) -> int:
        return self._first_rows[-1]

    def __getitem__(self, row: int) -> Document:
        row = range(len(self))[row]
        index = bisect_right(self._first_rows, row) - 1
        file = self._files[index]
        return self._document(file, *file.offsets[row - self._first_rows[index] :][:2].tolist())

    def __iter__(self) -> Iterator[Document]:
        for file in self._files:
            for first in range(0, file.listed.rows, _ROWS_AT_ONCE):
                offsets = file.offsets[first : first + _ROWS_AT_ONCE + 1]
                ids, scored = self._document(file, *offsets[[0, -1]].tolist())
                for begin, end in pairwise((offsets - offsets[0]).tolist()):
                    yield Document(ids[begin:end], None if scored is None else scored[begin:end])

    def lengths(self) -> np.ndarray:
        """The number of ids in every row."""
        return np.concatenate([np.empty(0, np.int32), *(np.diff(file.offsets) for file in self._files)])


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
        return self.manifest.fingerprint

    def require_vocabulary(self, vocabulary: Vocabulary, owner: object) -> None:
        """Refuse to be used with a vocabulary or a chat template other than the one that made the ids."""
        if vocabulary.fingerprint != self.vocabulary.fingerprint:
            raise InputError(
                f"{self.path} was made with the vocabulary {self.vocabulary.fingerprint} "
                f"({self.vocabulary.size:,} ids), but {owner} has {vocabulary.fingerprint} ({vocabulary.size:,} ids). "
                f"Shard the data again with -v {owner}."
            )
        if self.chat and vocabulary.template.fingerprint != self.vocabulary.template.fingerprint:
            raise InputError(
                f"{self.path} was made with the chat template {self.vocabulary.template.fingerprint}, but {owner} has "
                f"{vocabulary.template.fingerprint}. Shard the conversations again with -v {owner}."
            )


def open_shards(folder: Path | str) -> Shards:
    folder = Path(folder)
    manifest = read_manifest(folder)
    for name in (VOCABULARY, *(file.name for file in manifest.train + manifest.val)):
        if not (folder / name).is_file():
            raise InputError(f"{folder / name} is missing. {REMAKE}")
    vocabulary = read_vocabulary(folder / VOCABULARY)
    if vocabulary.fingerprint != manifest.vocabulary:
        raise InputError(f"{folder / VOCABULARY} is not the vocabulary that the shards were made with. {REMAKE}")

    def split(files: list[ShardFile]) -> Split:
        readers = [ShardReader(folder, file, manifest.indexes.get(file.name), vocabulary.dtype) for file in files]
        return Split(readers, vocabulary.size)

    return Shards(folder, manifest, vocabulary, split(manifest.train), split(manifest.val))
