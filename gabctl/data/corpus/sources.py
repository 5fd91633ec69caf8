"""From INPUT arguments to files, and from a file to its bytes."""

import glob
import io
import logging
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from gabctl.data.corpus.readers import SUFFIXES, format_of
from gabctl.data.shards.folder import is_shard_folder
from gabctl.errors import InputError

log = logging.getLogger(__name__)

BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_CODECS = {"gzip": re.compile(rb"\x1f\x8b"), "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")}
_HEAD_BYTES = 4096


class Unreadable(Exception):
    """The cause, as a sentence, of a file that cannot be read any further."""


@dataclass(frozen=True)
class Source:
    name: str
    path: Path | None  # None is stdin
    size: int | None = None  # None for a pipe, which can be read only once
    modified: int = 0
    named: bool = True  # given by its own name, not found in a folder or by a pattern


def _file(path: Path, *, named: bool) -> Source:
    status = path.stat()
    name = os.fsencode(path).decode(errors="replace")
    return Source(name, path, status.st_size if stat.S_ISREG(status.st_mode) else None, status.st_mtime_ns, named)


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path | None]:
    """The corpus files under a folder in the order of their names, and a None for each entry that is left out."""
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            yield None
        elif not entry.is_dir():
            yield entry if format_of(entry.name) else None
        elif entry.resolve() in above or is_shard_folder(entry):
            yield None
        else:
            yield from _walk(entry, above | {entry.resolve()})


def _folder(folder: Path) -> list[Path]:
    if is_shard_folder(folder):
        raise InputError(f"{folder} holds shards, not text. Give the files that they were made from.")
    entries = list(_walk(folder, frozenset([folder.resolve()])))
    if left_out := entries.count(None):
        log.info(f"{folder}: left out {left_out:,} hidden or of an unknown kind, of {len(entries):,} entries.")
    return [entry for entry in entries if entry]


def find_sources(inputs: Sequence[str | Path]) -> list[Source]:
    """The files that files, folders, patterns and `-` stand for."""
    sources = []
    for given in map(str, inputs):
        path = Path(given)
        if not given:  # as from an unset variable; to `Path` it is the current folder
            raise InputError("an input's name is empty. Name a file or folder, or . for this one.")
        if given == "-":
            sources.append(Source("stdin", None))
        elif path.is_dir() or (glob.has_magic(given) and not path.exists()):
            matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(given, recursive=True)))  # noqa: PTH207
            files = dict.fromkeys(file for match in matches for file in (_folder(match) if match.is_dir() else [match]))
            if not files:
                raise InputError(
                    f"{given} has no corpus files. They end in {', '.join(SUFFIXES)}, then maybe .gz or .zst."
                )
            sources += [_file(file, named=False) for file in files]
        else:
            sources.append(_file(path, named=True))
    return sources


class _Rewound(io.RawIOBase):
    """A stream whose first bytes were read to see what it holds, and are given back."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.head = self._unread = stream.read(_HEAD_BYTES)
        self.position = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        data, self._unread = self._unread[:size], self._unread[size:]
        data += self._stream.read(size - len(data))
        self.position += len(data)
        return data


class Stream:
    """A source's content, decompressed."""

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self.source = source
        self._file = file
        self._stored = self._content = _Rewound(file)
        self._codec = next((name for name, magic in _CODECS.items() if magic.match(self._stored.head)), None)
        if self._codec:
            import pyarrow as pa

            with self._decompressing():
                self._content = _Rewound(pa.CompressedInputStream(pa.PythonFile(self._stored, "r"), self._codec))
        self.head = self._content.head
        self.is_blank = len(self.head) < _HEAD_BYTES and not self.head.removeprefix(BYTE_ORDER_MARK).strip()

    @contextmanager
    def _decompressing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._codec or error.errno:
                raise
            raise Unreadable(f"the {self._codec} archive is cut off or damaged ({error}). Fetch it again") from None

    @property
    def position(self) -> int:
        """How many of the stored bytes have been read."""
        return self._stored.position

    def read(self, size: int) -> bytes:
        """Exactly `size` bytes, unless the content ends first."""
        with self._decompressing():
            return self._content.read(size)

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """The content as a file on disk, which a pipe or an archive is first copied to."""
        if self.source.size is not None and not self._codec:
            yield self._file
            return
        with tempfile.TemporaryFile() as copy:
            copy.writelines(iter(lambda: self.read(1 << 20), b""))
            copy.flush()
            yield copy


@contextmanager
def open_source(source: Source) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        yield stack.enter_context(source.path.open("rb")) if source.path else sys.stdin.buffer


@contextmanager
def rereadable(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """The same sources, with each pipe copied to a temporary file."""
    with tempfile.TemporaryDirectory() as folder:
        copies = list(sources)
        for index, source in enumerate(sources):
            if source.size is None:
                path = Path(folder, str(index))
                with open_source(source) as pipe, path.open("wb") as copy:
                    shutil.copyfileobj(pipe, copy)
                copies[index] = Source(source.name, path, path.stat().st_size)
        yield copies
